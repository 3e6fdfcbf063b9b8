//! Hashing and copying one file.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Read, Write},
    path::Path,
    sync::mpsc,
};

use ledger_schema::{Hasher, ObjectRef, ObjectType};
use rustix::fs::{Advice, fadvise};

use crate::base::{
    error::{Doing as _, Result},
    os::{Buffer, signals},
};

thread_local! {
    /// Small enough to stay in the processor's cache between the read and the hash.
    static BUFFER: RefCell<Buffer> = RefCell::new(Buffer::new(128 << 10));
}

/// Copies `from` to `to`, and names what went through.
pub fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<ObjectRef> {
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

/// Makes `to` a reflink or a copy of a large file that is about to be synced, and names what it holds. One core hashes
/// while another writes, and the disk starts at once.
pub fn copy_large(from: &Path, to: &Path) -> Result<ObjectRef> {
    const PIECE_BYTES: usize = 1 << 20;
    const WRITEBACK_BYTES: u64 = 16 << 20;

    if reflink_copy::reflink(from, to).is_ok() {
        return hash_file(to);
    }
    let mut source = Interruptible(File::open(from).doing("read", from)?);
    let mut copy = File::create_new(to).doing("write", to)?;
    let ((full, to_write), (empty, to_fill)) = (mpsc::channel::<(Buffer, usize)>(), mpsc::channel());
    (0..8).for_each(|_| _ = empty.send(Buffer::new(PIECE_BYTES)));
    let write = move || {
        let mut written = 0;
        for (piece, length) in to_write {
            copy.write_all(&piece[..length])?;
            written += length as u64;
            // Linux starts writing the pages that are dirty, and frees the others for the next pieces.
            if written % WRITEBACK_BYTES == 0 {
                let _only_advice =
                    fadvise(&copy, written.saturating_sub(32 * WRITEBACK_BYTES), None, Advice::DontNeed);
            }
            let _reading_is_over = empty.send(piece);
        }
        Ok::<_, io::Error>(())
    };
    std::thread::scope(move |scope| {
        let (writer, mut hasher, mut size) = (scope.spawn(write), Hasher::default(), 0);
        for mut piece in to_fill {
            let length = source.read(&mut piece).doing("read", from)?;
            hasher.update(&piece[..length]);
            size += length as u64;
            if length == 0 || full.send((piece, length)).is_err() {
                break;
            }
        }
        drop(full);
        writer.join().expect("writing does not panic").doing("write", to)?;
        Ok(ObjectRef { r#type: ObjectType::File, digest: hasher.finish(), size })
    })
}

/// Makes `to` a reflink or a copy of `from`, and says whether the result is `expected`.
pub fn copy_checked(from: &Path, to: &Path, expected: &ObjectRef) -> Result<bool> {
    /// Below this, trying for a reflink costs more than it could save.
    const REFLINK_BYTES: u64 = 1 << 20;

    if expected.size >= REFLINK_BYTES && reflink_copy::reflink(from, to).is_ok() {
        return Ok(hash_file(to)? == *expected);
    }
    let source = Interruptible(File::open(from).doing("read", from)?);
    Ok(File::create_new(to).and_then(|copy| pump(source, copy)).doing("write", to)? == *expected)
}
