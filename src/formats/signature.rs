//! The names, types and shapes of a model's inputs and outputs.

use std::fmt;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::tensors::{Tensor, TensorFile};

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

impl Signature {
    pub fn of(inputs: &TensorFile, outputs: &TensorFile) -> Self {
        let [inputs, outputs] =
            [inputs, outputs].map(|file| file.iter().map(|(name, tensor)| Port::of(name, tensor)).collect());
        Self { inputs, outputs }
    }

    /// Leaves open only the batch, and the axes in which two runs differ.
    pub fn span(&mut self, one: &Self, other: &Self, is_batched: bool) {
        for (ports, one, other) in [
            (&mut self.inputs, &one.inputs, &other.inputs),
            (&mut self.outputs, &one.outputs, &other.outputs),
        ] {
            for port in ports {
                let Some((one, other)) = Port::find(one, &port.name).zip(Port::find(other, &port.name))
                else {
                    continue;
                };
                let length = |(axis, (&a, &b))| if a != b || (is_batched && axis == 0) { ANY } else { a };
                port.dims = one.dims.iter().zip(&other.dims).enumerate().map(length).collect();
            }
        }
    }
}

impl Port {
    pub fn find<'a>(ports: &'a [Self], name: &str) -> Option<&'a Self> {
        ports.iter().find(|port| port.name == name)
    }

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
