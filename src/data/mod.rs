//! What the built-in stages read and write.

pub mod evidence;
pub mod layout;
pub mod pt;
pub mod sheet;
pub mod signature;
pub mod source;
pub mod table;
pub mod tensors;
