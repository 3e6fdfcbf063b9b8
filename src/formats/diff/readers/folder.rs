//! Opens folders, and has what archives have in common with them.

use std::time::{Duration, UNIX_EPOCH};

use ledger_schema::{
    ObjectRef, ObjectType,
    manifest::{self, Manifest, RawName},
};

use super::onnx;
use crate::formats::{
    diff::{
        document::{self, ContentBody, ContentDocument, ContentFields, ContentNode, MemberFile},
        lazy_blob::LazyBlob,
        packaging::Packaging,
    },
    fault::{ReadLimit, ReadResult},
};

const MOST_MEMBERS: usize = 1_000_000;
const EMPTY_FOLDER: &str = "an empty folder";

/// Opens the folder that has this manifest. `source` says where the bytes of each file are.
pub fn open(
    manifest: &Manifest,
    source: impl Fn(&RawName, ObjectRef) -> LazyBlob,
) -> ReadResult<ContentDocument> {
    let mut members = MemberList::default();
    for (name, node) in manifest {
        let node = match *node {
            manifest::Node::File { digest, size, executable } => {
                let source = source(name, ObjectRef { r#type: ObjectType::File, digest, size });
                MemberFile { digest: Some(digest), ..MemberFile::new(source, executable) }.into()
            }
            manifest::Node::Folder => empty_folder(),
            manifest::Node::Link { ref target } => link(target.as_bytes()),
        };
        members.nodes.insert(name.to_string(), node);
    }
    members.finish("folder")
}

/// Returns a file of an archive. Of its mode, only the owner's executable bit is content.
pub fn file(source: LazyBlob, mode: u32) -> ContentNode {
    MemberFile::new(source, mode & 0o100 != 0).into()
}

pub fn empty_folder() -> ContentNode {
    ContentNode::Atom(EMPTY_FOLDER.to_owned())
}

fn is_folder(node: &ContentNode) -> bool {
    node.as_atom() == Some(EMPTY_FOLDER)
}

pub fn link(target: &[u8]) -> ContentNode {
    ContentNode::Atom(format!("a link to {}", RawName::from(target)))
}

/// Returns the name of a member, in which `./a/` and `a` are the same.
pub fn member_name(raw: &[u8]) -> String {
    RawName::from(raw).to_string().trim_start_matches("./").trim_end_matches('/').to_owned()
}

pub fn spell_mode(mode: u32) -> String {
    format!("{:o}", mode & 0o7777)
}

/// Spells a Unix time as a date, or as the bare number if RFC 3339 has no such year.
pub fn spell_time(seconds: u64) -> String {
    const YEAR_10000: u64 = 253_402_300_800;

    if seconds >= YEAR_10000 {
        return seconds.to_string();
    }
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

/// The members of a folder or an archive that is being opened.
#[derive(Default)]
pub struct MemberList {
    pub nodes: ContentFields,
    pub packaging: Packaging,
}

impl MemberList {
    /// Adds the next member of an archive.
    pub fn add(&mut self, name: String, node: ContentNode) -> ReadResult<()> {
        if self.packaging.order.len() == MOST_MEMBERS {
            return Err(ReadLimit::Members { most: MOST_MEMBERS }.into());
        }
        self.packaging.order.push(name.clone());
        // To list the archive's own top, or a folder for the second time, adds nothing.
        if is_folder(&node) {
            let is_top = name.is_empty() || name == ".";
            if is_top || self.nodes.get(&name).is_some_and(is_folder) {
                return Ok(());
            }
        }
        document::insert(&mut self.nodes, name, node);
        Ok(())
    }

    pub fn finish(mut self, format: &'static str) -> ReadResult<ContentDocument> {
        // An archive may or may not list a folder that has something in it, so only empty folders are content.
        let mut implied = Vec::new();
        for (name, node) in &self.nodes {
            if is_folder(node) && self.has_members_in(name) {
                implied.push(name.clone());
            }
        }
        for name in implied {
            self.nodes.remove(&name);
        }
        onnx::describe_weights(&mut self.nodes)?;
        Ok(ContentDocument::new(format, ContentBody::Members(self.nodes), self.packaging))
    }

    /// Returns the folder, with its slash, that holds all members.
    pub fn only_folder(&self) -> Option<String> {
        let (folder, _) = self.nodes.keys().next()?.split_once('/')?;
        let top = format!("{folder}/");
        self.nodes.keys().all(|name| name.starts_with(&top)).then_some(top)
    }

    fn has_members_in(&self, folder: &str) -> bool {
        let prefix = format!("{folder}/");
        let next = self.nodes.range(prefix.clone()..).next();
        next.is_some_and(|(name, _)| name.starts_with(&prefix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_with_nothing_in_them_are_content() {
        let mut members = MemberList::default();
        for name in ["./", "./a/", "./a-b/", "a-b"] {
            members.add(member_name(name.as_bytes()), empty_folder()).unwrap();
        }
        members.add("a/l".to_owned(), link(b"x")).unwrap();

        let ContentBody::Members(nodes) = members.finish("tar").unwrap().body else {
            panic!("it has members")
        };
        assert_eq!(nodes.keys().collect::<Vec<_>>(), ["a-b", "a/l"]);
        assert!(is_folder(&nodes["a-b"]));
    }
}
