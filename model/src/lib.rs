//! The words that all parts of Tidewell share.
