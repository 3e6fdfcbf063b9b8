//! References to stored bytes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, StagePath, text::is_default};

/// What an object's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ObjectType {
    /// A file's content.
    File,
    /// The manifest of a folder.
    Tree,
}

/// Names an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ObjectRef {
    /// What the bytes are.
    pub r#type: ObjectType,
    /// Their SHA-256.
    pub digest: Digest,
    /// Their length. For a tree, that is the length of its manifest.
    pub size: u64,
}

impl ObjectRef {
    /// Names `bytes` as an object of the given type.
    pub fn of(r#type: ObjectType, bytes: &[u8]) -> Self {
        Self { r#type, digest: Digest::of(bytes), size: bytes.len() as u64 }
    }
}

/// Names the rules by which an output's content is read: which formats are opened, and what counts as packaging.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct ContentVersion(pub u32);

/// A record that names no version has the first.
impl Default for ContentVersion {
    fn default() -> Self {
        Self(1)
    }
}

/// An input or output of a stage: a path, and what was there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Artifact {
    /// Where it was.
    pub path: StagePath,
    /// A file or a folder.
    pub r#type: ObjectType,
    /// The SHA-256 of the file, or of the folder's manifest.
    pub digest: Digest,
    /// The length of those bytes.
    pub size: u64,
    /// Whether the file's owner may execute it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub executable: bool,
    /// The link's text, if the path is a symbolic link. The other fields describe its target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
    /// For an output that is compared by content or within a tolerance: the digest of what it holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Digest>,
    /// The version by which the content of such an output is read, even if it has no digest. It is 1 if it is absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub content_version: ContentVersion,
}

impl Artifact {
    /// Says that `object` was at `path`.
    pub fn new(path: StagePath, object: ObjectRef) -> Self {
        let ObjectRef { r#type, digest, size } = object;
        let content_version = ContentVersion::default();
        Self { path, r#type, digest, size, executable: false, link: None, content: None, content_version }
    }

    /// The object that holds the content.
    pub fn object(&self) -> ObjectRef {
        ObjectRef { r#type: self.r#type, digest: self.digest, size: self.size }
    }

    /// Whether a stage would find the same thing at both, however it got there.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.object() == other.object() && self.executable == other.executable
    }

    /// Whether both have one content digest. Digests of two versions say nothing about each other.
    pub fn has_content_digest_of(&self, other: &Self) -> bool {
        self.content.is_some()
            && self.content == other.content
            && self.content_version == other.content_version
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_artifacts_are_the_same_by_their_bytes_and_their_executable_bit() {
        let file =
            |path: &str, bytes| Artifact::new(path.parse().unwrap(), ObjectRef::of(ObjectType::File, bytes));
        assert!(file("a", b"1").is_same_as(&file("b", b"1")));
        assert!(!file("a", b"1").is_same_as(&file("a", b"2")));
        assert!(!file("a", b"1").is_same_as(&Artifact { executable: true, ..file("a", b"1") }));
    }
}
