//! What every other layer shares: errors, files, quantities and progress.

pub mod error;
pub mod exact_sum;
pub mod hashing;
pub mod json;
pub mod names;
pub mod notice;
pub mod os;
pub mod project;
pub mod quantity;
pub mod settings;
pub mod text;
