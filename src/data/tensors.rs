//! Safetensors files.
//!
//! Invariant: the bytes that we write depend on the tensors and their description alone. So the
//! header is written here, in canonical JSON, and not by a library that may reorder it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read as _, Write as _},
    os::unix::fs::FileExt as _,
    path::Path,
};

use ledger_schema::{Digest, body::TensorDigest, canonical};
use safetensors::{Dtype, tensor::Metadata};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::error::{Doing as _, Error, Result};

/// The format's own limit.
const LONGEST_HEADER_BYTES: u64 = 100_000_000;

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

    /// Writes the tensors in the order of their names.
    pub fn write(&self, path: &Path) -> Result<()> {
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
        File::create(path)
            .and_then(|mut file| parts.try_for_each(|part| file.write_all(part)))
            .doing("write", path)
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
        read().map_err(|error: io::Error| {
            Error::bad_input(format!("it is not a readable safetensors file: {error}"))
        })
    }
}
