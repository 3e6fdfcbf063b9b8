//! The names, types and shapes of a model's inputs and outputs.

use std::fmt;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::tensors::Tensor;

/// The length of an axis that may have any.
pub const ANY: i64 = -1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub dtype: Dtype,
    pub dims: Vec<i64>,
}

impl Port {
    pub fn of(name: &str, tensor: &Tensor) -> Self {
        Self {
            name: name.to_owned(),
            dtype: tensor.dtype(),
            dims: tensor.shape().iter().map(|&length| length as i64).collect(),
        }
    }

    /// Whether one tensor could be both.
    pub fn fits(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.dims.len() == other.dims.len()
            && self.dims.iter().zip(&other.dims).all(|(&a, &b)| a == b || a == ANY || b == ANY)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.dims)
    }
}
