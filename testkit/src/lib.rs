//! Tools for testing Tidewell. Nothing here ships in the product.

pub mod delta;
pub mod faults;
pub mod kafka;
pub mod s3;
pub mod sqlserver;
pub mod workload;
