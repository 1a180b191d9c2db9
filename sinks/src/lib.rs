//! The lake: Parquet files, Delta logs, commits and upkeep.
