//! Writes dicts of tensors as `torch.save` would, for `torch.load(weights_only=True)`.
//!
//! Invariant: the bytes depend on the names and the tensors alone. PyTorch's own hold the file's name and the
//! device, and those that libtorch writes do not load as a dict.
//!
//! The file is a zip with no compression. It holds a pickle of protocol 2, and a member for each tensor's bytes.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufWriter, Write as _},
    path::Path,
};

use safetensors::Dtype;
use zip::{CompressionMethod, DateTime, System, ZipWriter, write::SimpleFileOptions};

use super::tensors::Tensor;
use crate::base::error::{Doing as _, Error, Result};

/// So that `torch.load(mmap=True)` can use the bytes where they lie.
const ALIGNMENT: u16 = 64;

pub type Dict<'a> = BTreeMap<&'a str, Item<'a>>;

pub enum Item<'a> {
    Tensor(&'a Tensor),
    Dict(Dict<'a>),
}

pub fn write(dict: &Dict<'_>, path: &Path) -> Result<()> {
    let mut pickle = Pickle { bytes: PROTOCOL_2.into(), storages: Vec::new() };
    pickle.dict(dict)?;
    pickle.bytes.push(STOP);

    let fixed = [("data.pkl", pickle.bytes.as_slice()), ("byteorder", b"little"), ("version", b"3\n")];
    let storages = pickle.storages.iter().enumerate().map(|(key, &bytes)| (format!("data/{key}"), bytes));
    let members = fixed.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).chain(storages);
    let pack = || {
        let mut zip = ZipWriter::new(BufWriter::new(File::create(path)?));
        for (name, bytes) in members {
            let options = SimpleFileOptions::default()
                .compression_method(CompressionMethod::Stored)
                .last_modified_time(DateTime::default())
                .system(System::Unix)
                .with_alignment(ALIGNMENT)
                .large_file(bytes.len() >= u32::MAX as usize);
            zip.start_file(format!("archive/{name}"), options)?;
            zip.write_all(bytes)?;
        }
        zip.finish()?.flush()
    };
    pack().doing("write", path)
}

// The opcodes, as Python's `pickletools` names them.
const PROTOCOL_2: &[u8] = b"\x80\x02";
const BINPERSID: u8 = b'Q';
const BINUNICODE: u8 = b'X';
const EMPTY_DICT: u8 = b'}';
const EMPTY_TUPLE: u8 = b')';
const GLOBAL: u8 = b'c';
const LONG1: u8 = 0x8a;
const MARK: u8 = b'(';
const NEWFALSE: u8 = 0x89;
const REDUCE: u8 = b'R';
const SETITEM: u8 = b's';
const STOP: u8 = b'.';
const TUPLE: u8 = b't';

struct Pickle<'a> {
    bytes: Vec<u8>,
    storages: Vec<&'a [u8]>,
}

impl<'a> Pickle<'a> {
    fn dict(&mut self, dict: &Dict<'a>) -> Result<()> {
        self.bytes.push(EMPTY_DICT);
        for (name, item) in dict {
            self.text(name);
            match item {
                Item::Tensor(tensor) => self.tensor(tensor).map_err(|error| error.at(name))?,
                Item::Dict(inner) => self.dict(inner)?,
            }
            self.bytes.push(SETITEM);
        }
        Ok(())
    }

    /// `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)`.
    fn tensor(&mut self, tensor: &'a Tensor) -> Result<()> {
        let (shape, class) = (tensor.shape(), storage_class(tensor.dtype())?);
        self.global("torch._utils", "_rebuild_tensor_v2");
        self.tuple(|pickle| {
            pickle.tuple(|pickle| {
                pickle.text("storage");
                pickle.global("torch", class);
                pickle.text(&pickle.storages.len().to_string());
                pickle.text("cpu");
                pickle.integer(shape.iter().product());
            });
            pickle.bytes.push(BINPERSID);
            pickle.integer(0);
            pickle.tuple(|pickle| shape.iter().for_each(|&length| pickle.integer(length)));
            pickle.tuple(|pickle| {
                (1..=shape.len()).for_each(|axis| pickle.integer(shape[axis..].iter().product()))
            });
            pickle.bytes.push(NEWFALSE);
            pickle.global("collections", "OrderedDict");
            pickle.bytes.extend([EMPTY_TUPLE, REDUCE]);
        });
        self.bytes.push(REDUCE);
        self.storages.push(tensor.bytes());
        Ok(())
    }

    fn tuple(&mut self, items: impl FnOnce(&mut Self)) {
        self.bytes.push(MARK);
        items(self);
        self.bytes.push(TUPLE);
    }

    fn global(&mut self, module: &str, name: &str) {
        self.bytes.push(GLOBAL);
        self.bytes.extend(format!("{module}\n{name}\n").bytes());
    }

    fn text(&mut self, text: &str) {
        self.bytes.push(BINUNICODE);
        self.bytes.extend((text.len() as u32).to_le_bytes());
        self.bytes.extend(text.bytes());
    }

    fn integer(&mut self, number: usize) {
        self.bytes.extend([LONG1, 8]);
        self.bytes.extend((number as u64).to_le_bytes());
    }
}

fn storage_class(dtype: Dtype) -> Result<&'static str> {
    Ok(match dtype {
        Dtype::F64 => "DoubleStorage",
        Dtype::F32 => "FloatStorage",
        Dtype::F16 => "HalfStorage",
        Dtype::BF16 => "BFloat16Storage",
        Dtype::I64 => "LongStorage",
        Dtype::I32 => "IntStorage",
        Dtype::I16 => "ShortStorage",
        Dtype::I8 => "CharStorage",
        Dtype::U8 => "ByteStorage",
        Dtype::BOOL => "BoolStorage",
        other => {
            return Err(Error::bad_input(format!("a .pt file cannot hold {other}"))
                .old_hint("save it as another type"));
        }
    })
}
