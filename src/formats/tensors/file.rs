//! Reads and writes safetensors files.
//!
//! Invariant: the bytes that we write depend on the tensors and their description alone. So the
//! header is written here, in canonical JSON, and not by a library that may reorder it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Read as _, Write},
    os::unix::fs::FileExt as _,
    path::Path,
};

use ledger_schema::{Digest, body::TensorDigest, canonical};
use safetensors::{Dtype, SafeTensors, tensor::Metadata};
use serde::{Serialize, de::DeserializeOwned};

use super::{LENGTH_BYTES, LONGEST_HEADER_BYTES, Tensor, TensorFileError};
use crate::base::error::{Doing as _, Result};

#[derive(Default)]
pub struct TensorFile {
    tensors: BTreeMap<String, Tensor>,
    /// The file's description. Each value is JSON text.
    metadata: BTreeMap<String, String>,
}

/// A value in the JSON object that is a file's header.
#[derive(Serialize)]
#[serde(untagged)]
enum TensorHeaderValue<'a> {
    Metadata(&'a BTreeMap<String, String>),
    Tensor { data_offsets: [usize; 2], dtype: Dtype, shape: &'a [usize] },
}

impl TensorFile {
    pub fn insert(&mut self, name: &str, tensor: Tensor) {
        self.tensors.insert(name.to_owned(), tensor);
    }

    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| TensorFileError::NoTensor { name: name.to_owned() }.into())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Adds a value to the file's description.
    pub fn describe(&mut self, key: &str, value: &impl Serialize) {
        self.metadata.insert(key.to_owned(), canonical::to_string(value));
    }

    /// Returns a value of the file's description, or `None` if it is absent or is no `T`.
    pub fn description<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.metadata.get(key)?).ok()
    }

    pub fn digests(&self) -> BTreeMap<String, TensorDigest> {
        self.tensors.iter().map(|(name, tensor)| (name.clone(), digest_of(tensor))).collect()
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        File::create(path).and_then(|file| self.write_to(file)).doing("write", path)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write_to(&mut bytes).expect("memory does not fail");
        bytes
    }

    /// Writes the header, and then the tensors in the order of their names.
    fn write_to(&self, mut to: impl Write) -> io::Result<()> {
        let header = self.header();
        to.write_all(&(header.len() as u64).to_le_bytes())?;
        to.write_all(&header)?;
        for tensor in self.tensors.values() {
            to.write_all(&tensor.bytes)?;
        }
        Ok(())
    }

    fn header(&self) -> Vec<u8> {
        let mut values = BTreeMap::from([("__metadata__", TensorHeaderValue::Metadata(&self.metadata))]);
        let mut start = 0;
        for (name, Tensor { dtype, shape, bytes }) in &self.tensors {
            let end = start + bytes.len();
            values
                .insert(name, TensorHeaderValue::Tensor { data_offsets: [start, end], dtype: *dtype, shape });
            start = end;
        }
        let mut header = canonical::to_string(&values).into_bytes();
        // Spaces pad the header, so that the data is aligned.
        header.resize(header.len().next_multiple_of(8), b' ');
        header
    }

    /// Reads all tensors, without the description.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let views = SafeTensors::deserialize(bytes).map_err(TensorFileError::Invalid)?;
        let mut file = Self::default();
        for (name, view) in views.iter() {
            let tensor =
                Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() };
            file.insert(name, tensor);
        }
        Ok(file)
    }

    /// Reads all tensors of the file at `path`, without the description.
    pub fn read_all(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(TensorFileError::Unreadable)?;
        Self::from_bytes(&bytes)
    }

    /// Reads the description, and those of the named tensors that are there. The others may be huge.
    pub fn read(path: &Path, names: &[&str]) -> Result<Self> {
        Ok(Self::read_named(path, names)?)
    }

    fn read_named(path: &Path, names: &[&str]) -> Result<Self, TensorFileError> {
        let mut file = File::open(path)?;
        let mut length = [0; LENGTH_BYTES as usize];
        file.read_exact(&mut length)?;
        let header_bytes = u64::from_le_bytes(length);
        let header_reader = BufReader::new((&file).take(header_bytes.min(LONGEST_HEADER_BYTES)));
        let header: Metadata = serde_json::from_reader(header_reader).map_err(io::Error::from)?;

        let promised_bytes = header_bytes.checked_add(LENGTH_BYTES + header.data_len() as u64);
        if promised_bytes != Some(file.metadata()?.len()) {
            return Err(TensorFileError::WrongLength);
        }

        let mut found = Self::default();
        if let Some(metadata) = header.metadata() {
            found.metadata.extend(metadata.clone());
        }
        for name in names {
            let Some(info) = header.info(name) else { continue };
            let (start, end) = info.data_offsets;
            let mut bytes = vec![0; end - start];
            file.read_exact_at(&mut bytes, LENGTH_BYTES + header_bytes + start as u64)?;
            found.insert(name, Tensor { dtype: info.dtype, shape: info.shape.clone(), bytes });
        }
        Ok(found)
    }
}

fn digest_of(tensor: &Tensor) -> TensorDigest {
    let shape = tensor.shape.iter().map(|&length| length as u64).collect();
    TensorDigest::builder()
        .dtype(tensor.dtype.to_string())
        .shape(shape)
        .sha256(Digest::of(&tensor.bytes))
        .build()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> TensorFile {
        let mut file = TensorFile::default();
        file.insert("b", Tensor::integers(&[1], [7]));
        file.insert("A", Tensor::floats(&[2], [1.0, 2.0]));
        file.describe("rate", &5);
        file
    }

    #[test]
    fn the_header_is_canonical_json_padded_with_spaces() {
        let expected = concat!(
            r#"{"A":{"data_offsets":[0,16],"dtype":"F64","shape":[2]},"__metadata__":{"rate":"5"},"#,
            r#""b":{"data_offsets":[16,24],"dtype":"I64","shape":[1]}}"#,
        );
        let header = String::from_utf8(sample().header()).unwrap();
        assert_eq!(header.trim_end(), expected);
        assert_eq!(header.len() % 8, 0);
    }

    #[test]
    fn only_the_named_tensors_are_read_and_a_cut_file_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("t");
        let bytes = sample().to_bytes();
        fs::write(&path, &bytes).unwrap();
        let file = TensorFile::read(&path, &["b", "absent"]).unwrap();
        assert_eq!(file.get("b").unwrap().to_integers().unwrap(), [7]);
        assert!(file.get("A").is_err());
        assert_eq!(file.description("rate"), Some(5));

        fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
        assert!(matches!(TensorFile::read_named(&path, &[]), Err(TensorFileError::WrongLength)));
    }
}
