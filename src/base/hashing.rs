//! Hashes one file, or copies it and hashes it on the way.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Read, Write},
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
};

use ledger_schema::{Hasher, ObjectRef, ObjectType};
use rustix::fs::{Advice, fadvise};

use crate::base::{
    error::{Doing as _, Result},
    os::{Buffer, signals},
};

/// A large file is copied in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;
/// The copying of a large file may be this many pieces ahead of the hashing.
const PIECES_IN_FLIGHT: usize = 8;
/// The kernel is asked to start writing a large copy to disk each time that it has grown by this much.
const WRITEBACK_BYTES: u64 = 16 << 20;
/// For a file below this size, trying for a reflink costs more than it could save.
const REFLINK_BYTES: u64 = 1 << 20;

thread_local! {
    /// This buffer is small enough to stay in the processor's cache between the read and the hash.
    static BUFFER: RefCell<Buffer> = RefCell::new(Buffer::new(128 << 10));
}

/// Copies `from` to `to`, and returns the digest and the size of what went through.
pub fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<ObjectRef> {
    BUFFER.with_borrow_mut(|buffer| {
        let mut hasher = Hasher::default();
        let mut size = 0;
        loop {
            let chunk = match from.read(buffer) {
                Ok(0) => break,
                Ok(length) => &buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            hasher.update(chunk);
            to.write_all(chunk)?;
            size += chunk.len() as u64;
        }
        Ok(ObjectRef { r#type: ObjectType::File, digest: hasher.finish(), size })
    })
}

/// A reader whose reads fail once we are asked to stop: hashing a terabyte must not outlast Ctrl-C.
struct Interruptible<R>(R);

impl<R: Read> Read for Interruptible<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        signals::check().map_err(io::Error::other)?;
        self.0.read(buffer)
    }
}

pub fn hash_stream(reader: impl Read) -> io::Result<ObjectRef> {
    pump(Interruptible(reader), io::sink())
}

pub fn hash_file(path: &Path) -> Result<ObjectRef> {
    let file = File::open(path).doing("read", path)?;
    hash_stream(file).doing("read", path)
}

/// Makes `to` a reflink or a copy of `from`, and says whether the result is the `expected` object.
pub fn copy_checked(from: &Path, to: &Path, expected: &ObjectRef) -> Result<bool> {
    if expected.size >= REFLINK_BYTES && reflink_copy::reflink(from, to).is_ok() {
        return Ok(hash_file(to)? == *expected);
    }
    let source = File::open(from).doing("read", from)?;
    let copy = File::create_new(to).doing("write", to)?;
    let copied = pump(Interruptible(source), copy).doing("write", to)?;
    Ok(copied == *expected)
}

/// Makes `to` a reflink or a copy of a large file, and returns the digest and the size of what `to` holds.
///
/// SHA-256 is the slowest part, so one core does nothing else, while another reads and writes. The caller is about to
/// sync the copy, so the disk starts at once.
pub fn copy_large(from: &Path, to: &Path) -> Result<ObjectRef> {
    if reflink_copy::reflink(from, to).is_ok() {
        return hash_file(to);
    }
    // The same few buffers go round: full ones to the hashing thread, and empty ones back.
    let (full_sender, full_receiver) = mpsc::channel();
    let (empty_sender, empty_receiver) = mpsc::channel();
    for _ in 0..PIECES_IN_FLIGHT {
        empty_sender.send(Buffer::new(PIECE_BYTES)).expect("the receiver is held here");
    }

    std::thread::scope(|scope| {
        let hasher = scope.spawn(|| hash_pieces(full_receiver, empty_sender));
        copy_pieces(from, to, empty_receiver, full_sender)?;
        Ok(hasher.join().expect("hashing does not panic"))
    })
}

/// A part of a large file that has been copied, on its way to the thread that hashes it.
struct FilePiece {
    buffer: Buffer,
    length: usize,
}

/// Copies a file through the empty buffers, and passes each on.
fn copy_pieces(from: &Path, to: &Path, empty: Receiver<Buffer>, full: Sender<FilePiece>) -> Result<()> {
    let mut source = Interruptible(File::open(from).doing("read", from)?);
    let mut copy = File::create_new(to).doing("write", to)?;
    let mut written = 0;
    loop {
        let mut buffer = empty.recv().expect("the hashing thread outlives the copying");
        let length = source.read(&mut buffer).doing("read", from)?;
        if length == 0 {
            return Ok(());
        }
        copy.write_all(&buffer[..length]).doing("write", to)?;
        full.send(FilePiece { buffer, length }).expect("the hashing thread outlives the copying");
        written += length as u64;
        if written % WRITEBACK_BYTES == 0 {
            // On this advice, Linux starts writing the pages that are dirty, and frees the others for the next
            // pieces. The copy is right without it, so a failure is ignored.
            let recent_start = written.saturating_sub(32 * WRITEBACK_BYTES);
            let _ = fadvise(&copy, recent_start, None, Advice::DontNeed);
        }
    }
}

/// Hashes each piece and hands its buffer back, until the copying is over.
fn hash_pieces(full: Receiver<FilePiece>, empty: Sender<Buffer>) -> ObjectRef {
    let mut hasher = Hasher::default();
    let mut size = 0;
    for piece in full {
        hasher.update(&piece.buffer[..piece.length]);
        size += piece.length as u64;
        // Nobody takes the buffer back once the copying is over.
        let _ = empty.send(piece.buffer);
    }
    ObjectRef { r#type: ObjectType::File, digest: hasher.finish(), size }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_large_copy_is_whole_when_its_buffers_go_round_again() {
        let folder = tempfile::tempdir().unwrap();
        let from = folder.path().join("from");
        let to = folder.path().join("to");
        // The pattern's length is prime, so no two pieces are alike.
        let pattern: Vec<u8> = (0..251).collect();
        let bytes = pattern.repeat((PIECES_IN_FLIGHT + 2) * PIECE_BYTES / pattern.len());
        fs::write(&from, &bytes).unwrap();

        assert_eq!(copy_large(&from, &to).unwrap(), ObjectRef::of(ObjectType::File, &bytes));
        assert!(fs::read(&to).unwrap() == bytes);
    }

    #[test]
    fn a_checked_copy_notices_other_content_and_overwrites_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::write(path("from"), "one").unwrap();
        let one = ObjectRef::of(ObjectType::File, b"one");
        let two = ObjectRef::of(ObjectType::File, b"two");

        assert!(copy_checked(&path("from"), &path("same"), &one).unwrap());
        assert!(!copy_checked(&path("from"), &path("other"), &two).unwrap());
        assert!(copy_checked(&path("from"), &path("same"), &one).is_err());
    }
}
