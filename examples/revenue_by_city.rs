//! Joins orders to their customers, and keeps the revenue of each city as a table in the same lake.
//!
//! ```sh
//! cargo run --release --example revenue_by_city -- pipeline.toml
//! ```
//! The pipeline needs `orders` (`customer_id`, and `amount` as a `decimal(12,2)`) and `customers` (`id`, `city`).

use std::sync::Arc;

use tidewell::{Datum, Error, Options, Plan, Result, Tables};

pub fn revenue_by_city(tables: &mut Tables) -> Result<()> {
    let pair = |row: Vec<Datum>| (row[0].clone(), row[1].clone());
    let orders = tables.current("orders", &["customer_id", "amount"])?.map(pair);
    let customers = tables.current("customers", &["id", "city"])?.map(pair);
    let revenue = orders
        .join_map(customers, |_, amount, city| (city.clone(), amount.clone()))
        // Amounts move into the difference, where they add up without the orders being kept.
        .explode(|(city, amount)| {
            Some((city, (1, if let Datum::Decimal(cents) = amount { cents as isize } else { 0 })))
        })
        .count()
        .map(|(city, (orders, cents)): (_, (isize, isize))| {
            vec![city, Datum::Int(orders as i64), Datum::Decimal(cents as i128)]
        });
    tables.commit(
        "revenue_by_city",
        &[("city", "string"), ("orders", "int64"), ("revenue", "decimal(18,2)")],
        1,
        revenue,
    )
}

pub fn main() -> Result<()> {
    let config = std::env::args().nth(1).ok_or_else(|| Error::usage("usage: revenue_by_city CONFIG"))?;
    let options = Options { program: Some(Arc::new(revenue_by_city)), ..Options::default() };
    tidewell::run(&Plan::load(config.as_ref())?, &options, &Arc::default()).map(drop)
}
