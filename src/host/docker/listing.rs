//! Describes an image by its files and settings. An image's id covers times, so two builds never share one, and
//! must be compared in this way.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use bollard::{errors::Error as BollardError, models::ContainerCreateBody};
use futures_util::{Stream, StreamExt as _};
use ledger_schema::{Digest, body::OciDigest, manifest::RawName};

use super::{Engine, orphans};
use crate::base::{
    error::{Doing as _, Result},
    hashing,
};

/// Maps each path of an image to its mode, owner and content, and each of the image's settings to a digest.
pub type Listing = BTreeMap<String, String>;

impl Engine {
    pub fn list_files(&self, image: OciDigest) -> Result<Listing> {
        // Only a container can be exported with its layers merged. It is never started.
        let container = self.create_container(ContainerCreateBody {
            image: Some(image.to_string()),
            entrypoint: Some(vec!["none".to_owned()]),
            labels: Some(orphans::labels()),
            ..Default::default()
        })?;
        let tar = self.reader_of(self.docker.export_container(&container.id));
        let mut listing = list_tar(tar).doing("export", image.to_string())?;
        listing.extend(self.list_settings(image)?);
        Ok(listing)
    }

    /// Turns the body of one of the engine's answers into a reader that blocks.
    pub(super) fn reader_of<B: Into<Vec<u8>>>(
        &self,
        body: impl Stream<Item = Result<B, BollardError>>,
    ) -> impl Read {
        let mut body = Box::pin(body);
        let chunks = std::iter::from_fn(move || match self.runtime.block_on(body.next())? {
            Ok(chunk) => Some(Ok(chunk.into())),
            Err(error) => Some(Err(io::Error::other(error))),
        });
        ChunkReader { chunks, current: io::Cursor::default() }
    }

    fn list_settings(&self, image: OciDigest) -> Result<Listing> {
        let config = self.inspect(&image.to_string())?.and_then(|image| image.config).unwrap_or_default();
        let mut config = serde_json::to_value(config).expect("it came as JSON");
        // The engine lists ports and volumes in no fixed order.
        config.sort_all_objects();
        let mut listing = Listing::new();
        for (name, value) in config.as_object().into_iter().flatten() {
            // Only a digest is kept, because a variable may hold a token.
            listing.insert(format!("the setting {name}"), Digest::of(value.to_string()).to_string());
        }
        Ok(listing)
    }
}

fn list_tar(tar: impl Read) -> io::Result<Listing> {
    let mut listing = Listing::new();
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let content = match entry.link_name_bytes() {
            Some(target) => RawName::from(&*target).to_string(),
            None => hashing::hash_stream(&mut entry)?.digest.to_string(),
        };
        let header = entry.header();
        let kind = char::from(header.entry_type().as_byte());
        let mode = header.mode()? & 0o7777;
        let path = format!("/{}", RawName::from(&*entry.path_bytes()));
        listing.insert(path, format!("{kind} {mode:04o} {}:{} {content}", header.uid()?, header.gid()?));
    }
    Ok(listing)
}

/// Reads chunks one after another, as one stream.
struct ChunkReader<I> {
    chunks: I,
    current: io::Cursor<Vec<u8>>,
}

impl<I: Iterator<Item = io::Result<Vec<u8>>>> Read for ChunkReader<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // An empty chunk is skipped, or the reader would take it for the end.
        while self.current.position() == self.current.get_ref().len() as u64 {
            let Some(chunk) = self.chunks.next() else { break };
            self.current = io::Cursor::new(chunk?);
        }
        self.current.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_has_mode_owner_and_content_but_no_time() {
        let mut header = tar::Header::new_gnu();
        header.set_size(2);
        header.set_mode(0o100_644);
        header.set_uid(1);
        header.set_gid(2);
        header.set_mtime(12345);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, "etc/motd", &b"hi"[..]).unwrap();
        let listing = list_tar(tar.into_inner().unwrap().as_slice()).unwrap();
        assert_eq!(listing["/etc/motd"], format!("0 0644 1:2 {}", Digest::of("hi")));
    }

    #[test]
    fn an_empty_chunk_is_not_the_end() {
        let chunks = ["a", "", "b"].into_iter().map(|chunk| Ok(Vec::from(chunk)));
        let reader = ChunkReader { chunks, current: io::Cursor::default() };
        assert_eq!(io::read_to_string(reader).unwrap(), "ab");
    }
}
