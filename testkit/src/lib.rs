//! Tools for testing Tidewell. Nothing here ships in the product.

pub mod delta;
pub mod kafka;
pub mod sqlserver;
pub mod workload;
