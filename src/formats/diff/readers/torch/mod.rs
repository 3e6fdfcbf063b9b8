//! Opens PyTorch's files: the zip, and the older form that is a row of pickles.
//!
//! Tensors and all other pickled values are content. Devices, strides, shared storage and the order of
//! keys are packaging, but for the order of a module's layers.

mod arrays;
mod numpy;
mod script;
mod storage;
pub mod tree;

use std::collections::BTreeMap;

use ledger_schema::ContentVersion;

use self::storage::StorageRef;
use super::{
    folder::MemberList,
    pickle::{Pickle, PickleSource},
};
use crate::formats::{
    blob::Blob,
    diff::{
        document::{ContentBody, ContentDocument, ContentFields, ContentNode},
        element::ElementType,
        lazy_blob::LazyBlob,
        packaging::Packaging,
        version::V2,
    },
    fault::{Malformed, ReadResult, ensure},
    pickle_opcodes as op,
};

/// The pickled number that starts a file of the older form.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const SERIALIZATION_ID: &str = ".data/serialization_id";
/// The members of the zip that say how it was written.
const BOOKKEEPING: [&str; 6] =
    ["byteorder", "version", ".data/version", SERIALIZATION_ID, ".format_version", ".storage_alignment"];

/// Returns the folder, with its slash, that holds all members of a zip, if the zip is PyTorch's.
pub fn top_folder(members: &MemberList) -> Option<String> {
    let top = members.only_folder()?;
    let has = |name| members.nodes.contains_key(&format!("{top}{name}"));
    let is_torch = has("data.pkl") && (has("version") || has(".data/version"));
    is_torch.then_some(top)
}

/// Returns the members of a zip by their names inside `top`, without those that say how the zip was written.
pub fn files_in(top: &str, members: MemberList, packaging: &mut Packaging) -> ReadResult<ContentFields> {
    packaging.note("archive name", "", top.trim_end_matches('/'));
    let mut files = ContentFields::new();
    for (name, node) in members.nodes {
        files.insert(name[top.len()..].to_owned(), node);
    }
    take_bookkeeping(&mut files, packaging)?;
    Ok(files)
}

/// Opens the members of a zip whose [`top_folder`] is `top`.
pub fn open(top: &str, members: MemberList, version: ContentVersion) -> ReadResult<ContentDocument> {
    let mut packaging = Packaging::default();
    let mut files = files_in(top, members, &mut packaging)?;
    let pickled = take_file(&mut files, "data.pkl").ok_or(Malformed::NoPickle)?.open()?;

    let data = take_tree(&pickled, "data/", &mut files, version, &mut packaging)?;
    if version >= V2 {
        script::sort_constants(&mut files)?;
        // A traced module keeps the tensors that its code uses in a second pickle.
        if let Some(constants) = take_file(&mut files, "constants.pkl") {
            let tree =
                take_tree(&constants.open()?, "constants/", &mut files, version, &mut Packaging::default())?;
            files.insert("constants.pkl".to_owned(), tree);
        }
    }

    // Any files that are left, such as the code of a TorchScript module, are content too.
    let root = if files.is_empty() {
        data
    } else {
        ContentNode::Map(ContentFields::from([
            ("data.pkl".to_owned(), data),
            ("files".to_owned(), ContentNode::Map(files)),
        ]))
    };
    Ok(ContentDocument::new("PyTorch", ContentBody::Tensors(root), packaging))
}

/// Builds the tree of a pickle whose storages lie in `folder`, and takes those that it uses out of `files`.
fn take_tree(
    pickled: &Blob,
    folder: &str,
    files: &mut ContentFields,
    version: ContentVersion,
    packaging: &mut Packaging,
) -> ReadResult<ContentNode> {
    let mut storages = BTreeMap::new();
    for (name, node) in &*files {
        if let (Some(key), ContentNode::File(member)) = (name.strip_prefix(folder), node) {
            storages.insert(key.to_owned(), member.source.clone());
        }
    }
    let pickle = Pickle::read(&mut PickleSource::of(pickled, version))?;
    let tree = tree::build(&pickle, pickled, storages, packaging)?;
    for key in tree.used_storages {
        files.remove(&format!("{folder}{key}"));
    }
    Ok(tree.root)
}

fn take_file(files: &mut ContentFields, name: &str) -> Option<LazyBlob> {
    match files.remove(name)? {
        ContentNode::File(member) => Some(member.source),
        _ => None,
    }
}

/// Moves the members that say how the zip was written from `files` to the packaging.
fn take_bookkeeping(files: &mut ContentFields, packaging: &mut Packaging) -> ReadResult<()> {
    for name in BOOKKEEPING {
        let Some(source) = take_file(files, name) else { continue };
        let value = source.head(64)?;
        ensure(value != b"big", Malformed::BigEndian)?;
        // The id is a hash of all the rest, so it would be reported beside every other difference.
        if name != SERIALIZATION_ID {
            packaging.note("bookkeeping", name, value.trim_ascii().escape_ascii());
        }
    }
    Ok(())
}

pub fn may_start_legacy(head: &[u8]) -> bool {
    let has_magic_at = |offset: usize| head.get(offset..).is_some_and(|rest| rest.starts_with(LEGACY_MAGIC));
    // The protocol takes two bytes. From protocol 4, a frame takes nine more.
    head.first() == Some(&op::PROTO) && (has_magic_at(2) || has_magic_at(11))
}

pub fn open_legacy(blob: &Blob, version: ContentVersion) -> ReadResult<ContentDocument> {
    let (pickle, storages) = read_legacy(blob, version)?;
    let mut packaging = Packaging::default();
    let tree = tree::build(&pickle, blob, storages, &mut packaging)?;
    Ok(ContentDocument::new("PyTorch before 1.6", ContentBody::Tensors(tree.root), packaging))
}

/// Reads the older form. It has five pickles, and then the bytes of each storage.
fn read_legacy(blob: &Blob, version: ContentVersion) -> ReadResult<(Pickle, BTreeMap<String, LazyBlob>)> {
    let mut source = PickleSource::of(blob, version);
    // The magic number, a version and facts of the host are only skipped, so a fault in them is let pass.
    for _ in 0..3 {
        let _ = Pickle::read(&mut source);
    }
    let pickle = Pickle::read(&mut source)?;
    let keys = Pickle::read(&mut source)?;
    let storages = legacy_storages(blob, source.position(), &pickle, &keys)?;
    Ok((pickle, storages))
}

/// Reads a storage that `pickle.dump` has written. That is a whole file of the older form, whose key for the storage
/// is an address in memory. Returns the type of its elements, and its bytes.
fn embedded_storage(blob: &Blob, version: ContentVersion) -> ReadResult<(ElementType, LazyBlob)> {
    blob.charge(blob.len())?;
    let (pickle, mut storages) = read_legacy(blob, version)?;
    let storage = StorageRef::of(&pickle, pickle.root).ok_or(Malformed::UnknownStorage)?;
    let element_type =
        storage::element_type(storage.class).unwrap_or_else(|| ElementType::opaque(storage.class, 1));
    Ok((element_type, storages.remove(storage.key).ok_or(Malformed::MissingStorage)?))
}

/// Finds the storages that lie from `offset` to the end of the file, in the order that `keys` lists them.
fn legacy_storages(
    blob: &Blob,
    mut offset: u64,
    pickle: &Pickle,
    keys: &Pickle,
) -> ReadResult<BTreeMap<String, LazyBlob>> {
    // A storage starts with the number of its elements, and only the pickle says how large each is.
    let mut element_bytes = BTreeMap::new();
    for id in 0..pickle.items.len() {
        if let Some(storage) = StorageRef::of(pickle, id) {
            element_bytes.insert(storage.key, storage.element_bytes());
        }
    }
    let mut storages = BTreeMap::new();
    for &id in keys.sequence(keys.root).unwrap_or_default() {
        let key = keys.text(id).ok_or(Malformed::UnknownStorage)?;
        let size = *element_bytes.get(key).ok_or(Malformed::UnknownStorage)?;
        let mut elements = [0; 8];
        blob.read_at(offset, &mut elements)?;
        let data = blob.slice(offset + 8, u64::from_le_bytes(elements).saturating_mul(size))?;
        offset += 8 + data.len();
        storages.insert(key.to_owned(), LazyBlob::Slice(data));
    }
    ensure(offset == blob.len(), Malformed::TrailingBytes)?;
    Ok(storages)
}
