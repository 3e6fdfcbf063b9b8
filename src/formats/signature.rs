//! The names, types and shapes of a model's inputs and outputs.

use std::fmt;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::tensors::{Tensor, TensorFile};

/// Stands for the length of an axis that may have any length.
pub const ANY: i64 = -1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// One input or output of a model.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub dtype: Dtype,
    pub dims: Vec<i64>,
}

impl Signature {
    /// Returns the signature of one run of a model, in which every length is fixed.
    pub fn of(inputs: &TensorFile, outputs: &TensorFile) -> Self {
        Self { inputs: ports_of(inputs), outputs: ports_of(outputs) }
    }

    /// Takes the lengths from two runs. Only the batch, and the axes in which the runs differ, stay open.
    pub fn span(&mut self, one: &Self, other: &Self, is_batched: bool) {
        span_ports(&mut self.inputs, &one.inputs, &other.inputs, is_batched);
        span_ports(&mut self.outputs, &one.outputs, &other.outputs, is_batched);
    }
}

fn ports_of(file: &TensorFile) -> Vec<Port> {
    file.iter().map(|(name, tensor)| Port::of(name, tensor)).collect()
}

fn span_ports(ports: &mut [Port], one_run: &[Port], other_run: &[Port], is_batched: bool) {
    for port in ports {
        let Some(one) = Port::find(one_run, &port.name) else { continue };
        let Some(other) = Port::find(other_run, &port.name) else { continue };
        port.dims.clear();
        for (axis, (&length, &other_length)) in one.dims.iter().zip(&other.dims).enumerate() {
            let is_open = length != other_length || (is_batched && axis == 0);
            port.dims.push(if is_open { ANY } else { length });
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

    /// Whether one tensor could suit both ports.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn port(dims: &[i64]) -> Port {
        Port { name: "x".to_owned(), dtype: Dtype::F32, dims: dims.to_vec() }
    }

    #[test]
    fn a_span_leaves_open_the_batch_and_the_axes_that_vary() {
        let run = |dims: &[i64]| Signature { inputs: vec![port(dims)], outputs: Vec::new() };
        let mut signature = run(&[ANY, ANY, ANY]);
        signature.span(&run(&[1, 3, 8]), &run(&[1, 3, 16]), true);
        assert_eq!(signature.inputs[0].dims, [ANY, 3, ANY]);
    }

    #[test]
    fn an_open_axis_fits_any_length_but_no_other_rank() {
        assert!(port(&[ANY, 3]).fits(&port(&[8, 3])));
        assert!(!port(&[ANY, 3]).fits(&port(&[8, 4])));
        assert!(!port(&[ANY]).fits(&port(&[8, 3])));
    }
}
