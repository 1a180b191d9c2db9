//! From a config to a running pipeline.
