//! Hashing and copying one file.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use ledger_schema::{Hasher, ObjectRef, ObjectType};

use crate::{
    error::{Doing as _, Result},
    os::signals,
};

thread_local! {
    /// Small enough to stay in the processor's cache between the read and the hash.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 128 << 10]);
}

/// Copies `from` to `to`, and names what went through.
pub(super) fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<ObjectRef> {
    BUFFER.with_borrow_mut(|buffer| {
        let (mut hasher, mut size) = (Hasher::default(), 0);
        loop {
            let chunk = match from.read(buffer) {
                Ok(0) => return Ok(ObjectRef { r#type: ObjectType::File, digest: hasher.finish(), size }),
                Ok(length) => &buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            hasher.update(chunk);
            to.write_all(chunk)?;
            size += chunk.len() as u64;
        }
    })
}

/// A reader whose reads fail once we are asked to stop: hashing a terabyte must not outlast Ctrl-C.
struct Interruptible<R>(R);

impl<R: Read> Read for Interruptible<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        signals::check().map_err(|stop| io::Error::other(stop.message))?;
        self.0.read(buffer)
    }
}

pub fn hash_stream(reader: impl Read) -> io::Result<ObjectRef> {
    pump(Interruptible(reader), io::sink())
}

pub fn hash_file(path: &Path) -> Result<ObjectRef> {
    File::open(path).and_then(hash_stream).doing("read", path)
}

/// Makes `to` a reflink or a copy of `from`, and says whether the result is `expected`.
pub(super) fn copy_checked(from: &Path, to: &Path, expected: &ObjectRef) -> Result<bool> {
    /// Below this, trying for a reflink costs more than it could save.
    const REFLINK_BYTES: u64 = 1 << 20;

    if expected.size >= REFLINK_BYTES && reflink_copy::reflink(from, to).is_ok() {
        return Ok(hash_file(to)? == *expected);
    }
    let source = Interruptible(File::open(from).doing("read", from)?);
    Ok(File::create_new(to).and_then(|copy| pump(source, copy)).doing("write", to)? == *expected)
}
