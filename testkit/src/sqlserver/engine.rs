//! Opens SQLite, with the functions and the collation that translated statements call.

use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rusqlite::Connection;
use rusqlite::functions::{Context, FunctionFlags};

use super::error::{Result, error, unsupported};
use super::state::Lsn;
use super::types::Type;
use super::value::{self, Value};

type Function = fn(&Context) -> Result<Value>;

const FUNCTIONS: [(&str, Function); 13] = [
    ("convert", |call| value::convert(call.get(0)?, type_at(call, 1)?, type_at(call, 2)?)),
    ("assign", |call| value::assign(call.get(0)?, type_at(call, 1)?, type_at(call, 2)?)),
    ("float_from_bits", |call| Ok(f64::from_bits(call.get::<i64>(0)? as u64).into())),
    ("lsn", |call| Ok(Lsn(call.get(0)?).into())),
    ("next_lsn", |call| with_bytes(call, |lsn| Ok(next_lsn(lsn)))),
    ("tzoffset", |call| with_bytes(call, |stored| Ok(value::unzoned(stored).1.into()))),
    ("base64", |call| with_bytes(call, |bytes| Ok(BASE64_STANDARD.encode(bytes).into()))),
    ("base_type", |call| with_bytes(call, |stored| Ok(value::unvariant(stored).ty.kind.name().to_owned().into()))),
    ("update_mask", |call| Ok(update_mask(&call.get::<String>(0)?))),
    ("decimal_arithmetic", decimal_arithmetic),
    ("point_as_binary", |call| call.get::<Option<String>>(0)?.map_or(Ok(Value::Null), |text| point_as_binary(&text))),
    ("require_arguments", |call| match call.get(0)? {
        Some(true) => Ok(Value::Integer(1)),
        _ => Err(error(313, "An insufficient number of arguments were supplied for the procedure or function.")),
    }),
    ("replicate", |call| {
        let count = call.get::<Option<u32>>(1).ok().flatten();
        Ok(call.get::<Option<String>>(0)?.zip(count).map(|(text, count)| text.repeat(count as usize)).into())
    }),
];

pub fn open(path: &Path) -> Result<Connection> {
    let engine = Connection::open(path)?;
    engine.busy_timeout(Duration::from_secs(600))?;
    engine.execute_batch("PRAGMA synchronous = OFF")?;
    engine.create_collation("padded_nocase", |a, b| folded(a).cmp(folded(b)))?;
    for (name, function) in FUNCTIONS {
        engine.create_scalar_function(name, -1, FunctionFlags::SQLITE_DETERMINISTIC, move |call| {
            function(call).map_err(|cause| rusqlite::Error::UserFunctionError(cause.into()))
        })?;
    }
    Ok(engine)
}

fn folded(text: &str) -> impl Iterator<Item = char> {
    text.trim_end_matches(' ').chars().flat_map(char::to_lowercase)
}

fn type_at(call: &Context, index: usize) -> Result<Type> {
    Ok(Type::from_code(call.get(index)?))
}

fn with_bytes(call: &Context, function: fn(&[u8]) -> Result<Value>) -> Result<Value> {
    call.get::<Option<Vec<u8>>>(0)?.map_or(Ok(Value::Null), |bytes| function(&bytes))
}

fn next_lsn(lsn: &[u8]) -> Value {
    let next = (u128::from_be_bytes(value::array(lsn)) >> 48) + 1;
    Value::Blob(next.to_be_bytes()[6..].into())
}

/// Packs one `0` or `1` for each column. The first column is the lowest bit of the last byte.
fn update_mask(changed: &str) -> Value {
    let pack = |flags: &[u8]| flags.iter().rev().fold(0, |byte, &flag| byte << 1 | u8::from(flag == b'1'));
    Value::Blob(changed.as_bytes().chunks(8).map(pack).rev().collect())
}

/// Takes an operator and two decimals. The caller has worked out the scales.
fn decimal_arithmetic(call: &Context) -> Result<Value> {
    let operand = |index| Ok::<_, rusqlite::Error>(call.get::<Option<Vec<u8>>>(index)?.map(|n| value::unscaled(&n)));
    let Some((left, right)) = operand(1)?.zip(operand(2)?) else { return Ok(Value::Null) };
    let result = match call.get::<String>(0)?.as_str() {
        "+" => left.checked_add(right),
        "-" => left.checked_sub(right),
        "*" => left.checked_mul(right),
        operator => return Err(unsupported(format!("{operator} on decimals"))),
    };
    result.map(value::decimal).ok_or_else(value::overflow)
}

/// Turns `POINT (x y)` into well-known binary.
fn point_as_binary(text: &str) -> Result<Value> {
    let inside = text.strip_prefix("POINT").unwrap_or_default().trim_matches([' ', '(', ')']);
    let coordinates = inside.split_once(' ').and_then(|(x, y)| x.parse::<f64>().ok().zip(y.parse::<f64>().ok()));
    let (x, y) = coordinates.ok_or_else(|| unsupported("shapes other than POINT (x y)"))?;
    Ok(Value::Blob([&[1, 1, 0, 0, 0][..], &x.to_le_bytes(), &y.to_le_bytes()].concat()))
}
