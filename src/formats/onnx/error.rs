//! Why an engine cannot be built from an ONNX file.

use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum OnnxFileError {
    #[error("it is not a whole ONNX model: it is a Git LFS pointer")]
    LfsPointer,
    #[error("it is not a whole ONNX model: it is cut short, or in another format")]
    Undecodable,
    #[error("it is not a whole ONNX model: it lacks its graph or its operator sets")]
    Incomplete,
    #[error("it is not a whole ONNX model: its weights at {file} lie outside its folder")]
    WeightsOutside { file: String },
    #[error("{port} is not a tensor of numbers with a known rank")]
    NotNumeric { port: String },
}

impl Fact for OnnxFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}
