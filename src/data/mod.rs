//! What the built-in stages read and write.

pub mod pt;
pub mod signature;
pub mod source;
pub mod table;
pub mod tensors;
