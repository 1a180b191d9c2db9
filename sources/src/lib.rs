//! Connectors and formats: bytes in, change batches out.
