//! Opens the formats whose tables have typed cells.

pub mod arrow;
mod columnar;
pub mod parquet;
mod parquet_depth;
pub mod sqlite;
pub mod xlsx;
