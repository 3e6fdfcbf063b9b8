//! Writes dicts of tensors as `torch.save` would, for `torch.load(weights_only=True)`.
//!
//! Invariant: the bytes depend on the names and the tensors alone. PyTorch's own files hold the file's name and
//! the device, and those that libtorch writes do not load as a dict.
//!
//! The file is a zip with no compression. It holds a pickle of protocol 2, and a member for each tensor's bytes.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufWriter, Write as _},
    path::Path,
};

use safetensors::Dtype;
use zip::{CompressionMethod, DateTime, System, ZipWriter, write::SimpleFileOptions};

use super::{pickle_opcodes as op, tensors::Tensor};
use crate::base::error::{Doing as _, ErrorKind, Fact, Result};

/// Members are aligned so that `torch.load(mmap=True)` can use the bytes where they lie.
const ALIGNMENT: u16 = 64;
const PICKLE_PROTOCOL: u8 = 2;

#[derive(Debug, thiserror::Error)]
pub enum PtError {
    #[error("a .pt file cannot hold {dtype}")]
    UnsupportedDtype { dtype: Dtype },
}

impl Fact for PtError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

pub type Dict<'a> = BTreeMap<&'a str, Item<'a>>;

/// A value in a [`Dict`].
pub enum Item<'a> {
    Tensor(&'a Tensor),
    Dict(Dict<'a>),
}

pub fn write(dict: &Dict<'_>, path: &Path) -> Result<()> {
    let mut pickle = PickleWriter { bytes: vec![op::PROTO, PICKLE_PROTOCOL], storages: Vec::new() };
    pickle.dict(dict)?;
    pickle.bytes.push(op::STOP);
    write_zip(&pickle, path).doing("write", path)
}

fn write_zip(pickle: &PickleWriter<'_>, path: &Path) -> io::Result<()> {
    let mut zip = ZipWriter::new(BufWriter::new(File::create(path)?));
    add_member(&mut zip, "data.pkl", &pickle.bytes)?;
    add_member(&mut zip, "byteorder", b"little")?;
    add_member(&mut zip, "version", b"3\n")?;
    for (key, bytes) in pickle.storages.iter().enumerate() {
        add_member(&mut zip, &format!("data/{key}"), bytes)?;
    }
    zip.finish()?.flush()
}

fn add_member(zip: &mut ZipWriter<BufWriter<File>>, name: &str, bytes: &[u8]) -> io::Result<()> {
    // The time and the system are fixed, so that the bytes are the same on every host.
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .last_modified_time(DateTime::default())
        .system(System::Unix)
        .with_alignment(ALIGNMENT)
        .large_file(bytes.len() >= u32::MAX as usize);
    zip.start_file(format!("archive/{name}"), options)?;
    zip.write_all(bytes)
}

struct PickleWriter<'a> {
    bytes: Vec<u8>,
    /// The bytes of each tensor written so far. The pickle refers to them by their position here.
    storages: Vec<&'a [u8]>,
}

impl<'a> PickleWriter<'a> {
    fn dict(&mut self, dict: &Dict<'a>) -> Result<()> {
        self.bytes.push(op::EMPTY_DICT);
        for (name, item) in dict {
            self.text(name);
            match item {
                Item::Tensor(tensor) => self.tensor(tensor).map_err(|error| error.at(name))?,
                Item::Dict(inner) => self.dict(inner)?,
            }
            self.bytes.push(op::SETITEM);
        }
        Ok(())
    }

    /// Writes the call `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)`.
    fn tensor(&mut self, tensor: &'a Tensor) -> Result<()> {
        let shape = tensor.shape();
        let strides: Vec<usize> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();

        self.global("torch._utils", "_rebuild_tensor_v2");
        self.bytes.push(op::MARK);
        self.storage(tensor)?;
        self.integer(0);
        self.tuple_of_integers(shape);
        self.tuple_of_integers(&strides);
        self.bytes.push(op::NEWFALSE);
        self.global("collections", "OrderedDict");
        self.bytes.extend([op::EMPTY_TUPLE, op::REDUCE]);
        self.bytes.extend([op::TUPLE, op::REDUCE]);
        Ok(())
    }

    /// Writes the reference `("storage", class, key, device, length)` to a tensor's bytes.
    fn storage(&mut self, tensor: &'a Tensor) -> Result<()> {
        let key = self.storages.len().to_string();
        self.storages.push(tensor.bytes());

        self.bytes.push(op::MARK);
        self.text("storage");
        self.global("torch", storage_class(tensor.dtype())?);
        self.text(&key);
        self.text("cpu");
        self.integer(tensor.shape().iter().product());
        self.bytes.extend([op::TUPLE, op::BINPERSID]);
        Ok(())
    }

    fn tuple_of_integers(&mut self, numbers: &[usize]) {
        self.bytes.push(op::MARK);
        for &number in numbers {
            self.integer(number);
        }
        self.bytes.push(op::TUPLE);
    }

    fn global(&mut self, module: &str, name: &str) {
        self.bytes.push(op::GLOBAL);
        self.bytes.extend(format!("{module}\n{name}\n").bytes());
    }

    fn text(&mut self, text: &str) {
        self.bytes.push(op::BINUNICODE);
        self.bytes.extend((text.len() as u32).to_le_bytes());
        self.bytes.extend(text.bytes());
    }

    fn integer(&mut self, number: usize) {
        self.bytes.extend([op::LONG1, 8]);
        self.bytes.extend((number as u64).to_le_bytes());
    }
}

fn storage_class(dtype: Dtype) -> Result<&'static str, PtError> {
    match dtype {
        Dtype::F64 => Ok("DoubleStorage"),
        Dtype::F32 => Ok("FloatStorage"),
        Dtype::F16 => Ok("HalfStorage"),
        Dtype::BF16 => Ok("BFloat16Storage"),
        Dtype::I64 => Ok("LongStorage"),
        Dtype::I32 => Ok("IntStorage"),
        Dtype::I16 => Ok("ShortStorage"),
        Dtype::I8 => Ok("CharStorage"),
        Dtype::U8 => Ok("ByteStorage"),
        Dtype::BOOL => Ok("BoolStorage"),
        _ => Err(PtError::UnsupportedDtype { dtype }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::{
        diff::{self, Side},
        tensors::TensorFile,
    };

    #[test]
    fn a_written_file_has_the_content_of_the_same_tensors_in_safetensors() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.pt");
        let tensor = Tensor::integers(&[2, 3], 0..6);
        write(&Dict::from([("w", Item::Tensor(&tensor))]), &path).unwrap();
        let mut file = TensorFile::default();
        file.insert("w", tensor);

        let digest = |side: Side| {
            diff::content_digest(&side, "a", diff::Terms::new(ledger_schema::body::Contract::Content))
                .unwrap()
        };
        assert_eq!(digest(Side::named(&path)), digest(Side::of(file.to_bytes())));
    }

    #[test]
    fn a_type_with_no_storage_class_is_refused_before_the_file_is_made() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.pt");
        let tensor = Tensor::cast(Dtype::U16, &[1], [1.0]);
        let error = write(&Dict::from([("w", Item::Tensor(&tensor))]), &path).unwrap_err();
        assert_eq!(error.to_string(), "w: a .pt file cannot hold U16");
        assert!(!path.exists());
    }
}
