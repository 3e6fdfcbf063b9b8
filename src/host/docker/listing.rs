//! Describes an image by its files. Its id covers times, so two builds never share one.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    pin::pin,
};

use bollard::models::ContainerCreateBody;
use futures_util::StreamExt as _;
use ledger_schema::{Digest, body::OciDigest, manifest::RawName};

use super::{Container, Engine, orphans, refused};
use crate::base::{
    error::{Doing as _, Result},
    hashing,
};

/// For each path: its mode, owner and content. For each of the image's settings: a digest.
pub type Listing = BTreeMap<String, String>;

impl Engine {
    pub fn list_files(&self, image: OciDigest) -> Result<Listing> {
        // Only a container can be exported with its layers merged. It is never started.
        let configuration = ContainerCreateBody {
            image: Some(image.to_string()),
            entrypoint: Some(vec!["none".to_owned()]),
            labels: Some(orphans::labels()),
            ..Default::default()
        };
        let created =
            self.runtime.block_on(self.docker.create_container(None, configuration)).map_err(refused)?;
        let container = Container { engine: self, id: created.id };
        let mut export = pin!(self.docker.export_container(&container.id));
        let chunks = std::iter::from_fn(|| self.runtime.block_on(export.next()));
        let chunks = chunks.map(|chunk| chunk.map(Vec::from).map_err(io::Error::other));
        let mut listing =
            list(Joined { chunks, current: io::Cursor::default() }).doing("export", image.to_string())?;

        let set = self.inspect(&image.to_string())?.and_then(|image| image.config).unwrap_or_default();
        let set = serde_json::to_value(set).expect("it came as JSON");
        // A variable may hold a token. The engine lists ports and volumes in no fixed order.
        for (name, mut value) in
            set.as_object().into_iter().flatten().map(|(name, value)| (name, value.clone()))
        {
            value.sort_all_objects();
            listing.insert(format!("the setting {name}"), Digest::of(value.to_string()).to_string());
        }
        Ok(listing)
    }
}

fn list(tar: impl Read) -> io::Result<Listing> {
    let describe = |entry: io::Result<tar::Entry<'_, _>>| {
        let mut entry = entry?;
        let header = entry.header().clone();
        let content = match entry.link_name_bytes() {
            Some(target) => RawName::from(&*target).to_string(),
            None => hashing::hash_stream(&mut entry)?.digest.to_string(),
        };
        let (kind, mode) = (char::from(header.entry_type().as_byte()), header.mode()? & 0o7777);
        let path = format!("/{}", RawName::from(&*entry.path_bytes()));
        Ok((path, format!("{kind} {mode:04o} {}:{} {content}", header.uid()?, header.gid()?)))
    };
    tar::Archive::new(tar).entries()?.map(describe).collect()
}

/// Reads chunks one after another.
struct Joined<I> {
    chunks: I,
    current: io::Cursor<Vec<u8>>,
}

impl<I: Iterator<Item = io::Result<Vec<u8>>>> Read for Joined<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 {
            let Some(chunk) = self.chunks.next() else { break };
            self.current = io::Cursor::new(chunk?);
        }
        self.current.read(buffer)
    }
}
