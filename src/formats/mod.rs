//! Readers and writers of file formats, and the comparison of files. Nothing here knows of a ledger.

pub mod bench;
pub mod diff;
pub mod layout;
pub mod loaded_file;
pub mod onnx;
pub mod profile;
pub mod pt;
pub mod sheet;
pub mod signature;
pub mod table;
pub mod tensors;
