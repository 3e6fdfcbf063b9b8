//! Reads ONNX files. It needs no runtime, and never loads a model's weights.
//!
//! [`OnnxModel`] says what a model takes, gives and needs, for building an engine. The comparison of files
//! (`diff/readers/onnx`) reads the whole graph. Both are built from the same parts:
//!
//! - [`wire`] decodes protocol buffers.
//! - [`schema`] has the numbers of the fields and of the element types.
//! - [`tensor`] decodes a tensor, and says in which file its values are.
//!
//! Each has its own walk through the graph, because the two must accept different files. [`OnnxModel`] refuses what
//! a runtime would refuse, and may become stricter with the runtimes. The comparison's walk decides content digests,
//! which are signed, so neither what it accepts nor where it goes may ever change.

mod error;
mod model;
pub(super) mod schema;
pub(super) mod tensor;
pub(super) mod wire;

pub use self::{error::OnnxFileError, model::OnnxModel};
