//! What the built-in stages read, compute with and write.

pub mod exact;
pub mod signature;
pub mod source;
pub mod table;
pub mod tensors;
