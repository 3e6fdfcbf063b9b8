//! What can be wrong with a tensor, or with a safetensors file.

use std::io;

use safetensors::{Dtype, SafeTensorError};

use crate::base::error::{ErrorKind, Fact};

#[derive(Debug, thiserror::Error)]
pub enum TensorFileError {
    #[error("{bytes} bytes are no tensor of {dtype}{shape:?}")]
    WrongSize { bytes: usize, dtype: Dtype, shape: Vec<usize> },
    #[error("a tensor is {dtype} where I64, I32, U8 or BOOL is needed")]
    NotIntegers { dtype: Dtype },
    #[error("it has no tensor {name}")]
    NoTensor { name: String },
    #[error("it is not a readable safetensors file: {0}")]
    Unreadable(#[from] io::Error),
    #[error("it is not a readable safetensors file: {0}")]
    Invalid(#[from] SafeTensorError),
    #[error("it is not a readable safetensors file: its length is not what its header says")]
    WrongLength,
}

impl Fact for TensorFileError {
    fn kind(&self) -> ErrorKind {
        match self {
            // Such bytes come from a runtime, and not from the user.
            Self::WrongSize { .. } => ErrorKind::Failed,
            Self::NotIntegers { .. }
            | Self::NoTensor { .. }
            | Self::Unreadable(_)
            | Self::Invalid(_)
            | Self::WrongLength => ErrorKind::BadInput,
        }
    }
}
