//! Readers and writers of file formats, and the comparison of files. Nothing here knows of a ledger.

pub mod bench;
mod blob;
pub mod diff;
pub mod fault;
pub mod layout;
pub mod loaded_file;
pub mod metrics;
pub mod onnx;
mod pickle_opcodes;
pub mod profile;
pub mod pt;
mod separator;
pub mod sheet;
pub mod shell;
pub mod shell_quoting;
pub mod signature;
pub mod table;
pub mod tensors;
pub mod values;
pub mod yaml;
