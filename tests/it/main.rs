//! Tests through the real binary. They are one program, which keeps the build quick.

mod demo;
mod sqlserver;
#[allow(dead_code)]
mod support;
