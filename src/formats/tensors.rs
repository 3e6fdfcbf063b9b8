//! Safetensors files.
//!
//! Invariant: the bytes that we write depend on the tensors and their description alone. So the
//! header is written here, in canonical JSON, and not by a library that may reorder it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read as _, Write},
    os::unix::fs::FileExt as _,
    path::Path,
};

use half::{bf16, f16};
use ledger_schema::{Digest, body::TensorDigest, canonical};
use safetensors::{Dtype, SafeTensors, tensor::Metadata};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::base::error::{Doing as _, Error, Result};

/// The format's own limit.
const LONGEST_HEADER_BYTES: u64 = 100_000_000;

#[derive(Clone)]
pub struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    /// Row-major and little-endian.
    bytes: Vec<u8>,
}

impl Tensor {
    pub fn floats(shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        Self {
            dtype: Dtype::F64,
            shape: shape.to_vec(),
            bytes: values.into_iter().flat_map(f64::to_le_bytes).collect(),
        }
    }

    pub fn integers(shape: &[usize], values: impl IntoIterator<Item = i64>) -> Self {
        Self {
            dtype: Dtype::I64,
            shape: shape.to_vec(),
            bytes: values.into_iter().flat_map(i64::to_le_bytes).collect(),
        }
    }

    pub fn from_bytes(dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &length| bits.checked_mul(length));
        if bits != Some(bytes.len() * 8) {
            return Err(Error::failed(format!("{} bytes are no tensor of {dtype}{shape:?}", bytes.len())));
        }
        Ok(Self { dtype, shape: shape.to_vec(), bytes })
    }

    /// Rounds each value to one of the types that a model may take.
    pub fn cast(dtype: Dtype, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let mut bytes = Vec::new();
        for value in values {
            match dtype {
                Dtype::F64 => bytes.extend(value.to_le_bytes()),
                Dtype::F32 => bytes.extend((value as f32).to_le_bytes()),
                Dtype::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
                Dtype::BF16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
                Dtype::BOOL => bytes.push((value != 0.0).into()),
                _ => bytes.extend(&(value as i64).to_le_bytes()[..dtype.bitsize() / 8]),
            }
        }
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    /// The elements whose indices lie within a shape that is nowhere larger.
    pub fn corner(&self, shape: &[usize]) -> Self {
        let is_within = |&(mut position, _): &(usize, &[u8])| {
            self.shape.iter().zip(shape).rev().all(|(&length, &kept)| {
                let index = position % length;
                position /= length;
                index < kept
            })
        };
        let elements = self.bytes.chunks(self.dtype.bitsize().div_ceil(8)).enumerate().filter(is_within);
        Self {
            dtype: self.dtype,
            shape: shape.to_vec(),
            bytes: elements.flat_map(|(_, bytes)| bytes).copied().collect(),
        }
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Each element as the nearest `f64`, and exactly.
    pub fn values(&self) -> impl Iterator<Item = (f64, &[u8])> {
        let number = |bytes: &[u8]| {
            let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let unused = 64 - 8 * bytes.len();
            match self.dtype {
                Dtype::F64 => f64::from_bits(bits),
                Dtype::F32 => f32::from_bits(bits as u32).into(),
                Dtype::F16 => f16::from_bits(bits as u16).into(),
                Dtype::BF16 => bf16::from_bits(bits as u16).into(),
                Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => {
                    ((bits << unused).cast_signed() >> unused) as f64
                }
                _ => bits as f64,
            }
        };
        self.bytes.chunks(self.dtype.bitsize().div_ceil(8)).map(move |bytes| (number(bytes), bytes))
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn to_integers(&self) -> Result<Vec<i64>> {
        Ok(match self.dtype {
            Dtype::I64 => self.bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
            Dtype::I32 => {
                self.bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect()
            }
            Dtype::U8 | Dtype::BOOL => self.bytes.iter().map(|&byte| byte.into()).collect(),
            other => {
                return Err(Error::bad_input(format!(
                    "a tensor is {other} where I64, I32, U8 or BOOL is needed"
                )));
            }
        })
    }
}

pub fn is_float(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16)
}

#[derive(Default)]
pub struct TensorFile {
    tensors: BTreeMap<String, Tensor>,
    /// Each value is JSON text.
    metadata: BTreeMap<String, String>,
}

impl TensorFile {
    pub fn insert(&mut self, name: &str, tensor: Tensor) {
        self.tensors.insert(name.to_owned(), tensor);
    }

    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| Error::bad_input(format!("it has no tensor {name}")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn describe(&mut self, key: &str, value: &impl Serialize) {
        self.metadata.insert(key.to_owned(), canonical::to_string(value));
    }

    pub fn description<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.metadata.get(key)?).ok()
    }

    pub fn digests(&self) -> BTreeMap<String, TensorDigest> {
        let digest = |tensor: &Tensor| {
            let shape = tensor.shape.iter().map(|&length| length as u64).collect();
            TensorDigest::builder()
                .dtype(tensor.dtype.to_string())
                .shape(shape)
                .sha256(Digest::of(&tensor.bytes))
                .build()
        };
        self.tensors.iter().map(|(name, tensor)| (name.clone(), digest(tensor))).collect()
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        File::create(path).and_then(|file| self.write_to(file)).doing("write", path)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write_to(&mut bytes).expect("memory does not fail");
        bytes
    }

    /// Writes the tensors in the order of their names.
    fn write_to(&self, mut to: impl Write) -> io::Result<()> {
        let (mut header, mut start) = (json!({ "__metadata__": self.metadata }), 0);
        for (name, Tensor { dtype, shape, bytes }) in &self.tensors {
            header[name] =
                json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, start + bytes.len()] });
            start += bytes.len();
        }
        let mut header = canonical::to_string(&header).into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let length = (header.len() as u64).to_le_bytes();

        let mut parts = [&length[..], &header]
            .into_iter()
            .chain(self.tensors.values().map(|tensor| tensor.bytes.as_slice()));
        parts.try_for_each(|part| to.write_all(part))
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut file = Self::default();
        for (name, view) in SafeTensors::deserialize(bytes).map_err(unreadable)?.iter() {
            file.insert(
                name,
                Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() },
            );
        }
        Ok(file)
    }

    pub fn read_all(path: &Path) -> Result<Self> {
        Self::from_bytes(&std::fs::read(path).map_err(unreadable)?)
    }

    /// Reads the description, and those of the named tensors that are there. Others may be huge.
    pub fn read(path: &Path, names: &[&str]) -> Result<Self> {
        let read = || {
            let mut file = File::open(path)?;
            let mut length = [0; 8];
            file.read_exact(&mut length)?;
            let length = u64::from_le_bytes(length);
            let header: Metadata =
                serde_json::from_reader(io::BufReader::new((&file).take(length.min(LONGEST_HEADER_BYTES))))?;
            if length.checked_add(8 + header.data_len() as u64) != Some(file.metadata()?.len()) {
                return Err(io::Error::other("its length is not what its header says"));
            }
            let mut found = Self {
                metadata: header.metadata().clone().into_iter().flatten().collect(),
                ..Self::default()
            };
            for (name, info) in names.iter().filter_map(|name| Some((name, header.info(name)?))) {
                let mut bytes = vec![0; info.data_offsets.1 - info.data_offsets.0];
                file.read_exact_at(&mut bytes, 8 + length + info.data_offsets.0 as u64)?;
                found.insert(name, Tensor { dtype: info.dtype, shape: info.shape.clone(), bytes });
            }
            Ok(found)
        };
        read().map_err(unreadable)
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::bad_input(format!("it is not a readable safetensors file: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_corner_keeps_the_start_of_each_axis() {
        let tensor = Tensor::integers(&[2, 2, 3], 0..12);
        assert_eq!(tensor.corner(&[2, 1, 2]).to_integers().unwrap(), [0, 1, 6, 7]);
    }
}
