//! The manifest of a folder: the object that a `tree` reference names.
//!
//! Invariant: a parsed manifest cannot lead a write out of the folder it is unpacked into. No
//! path has a `..`, and every entry's parent is an entry that is a folder, so never a link.
//!
//! Checked by `a_manifest_that_could_escape_is_refused`.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize, ser::SerializeMap as _};

use crate::{
    Digest,
    text::{InvalidText, is_default, string_value},
};

const VERSION: u32 = 1;

/// A name as the file system has it. Its text spells `%`, and bytes that are not UTF-8, as `%XX`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RawName(Vec<u8>);

impl RawName {
    /// The name's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for RawName {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl fmt::Display for RawName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            f.write_str(&chunk.valid().replace('%', "%25"))?;
            chunk.invalid().iter().try_for_each(|byte| write!(f, "%{byte:02X}"))?;
        }
        Ok(())
    }
}

impl FromStr for RawName {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let mut pieces = text.split('%');
        let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
        for piece in pieces {
            let escaped = piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
            bytes.push(escaped.ok_or_else(|| InvalidText::new(text, "a percent-encoded name"))?);
            bytes.extend(&piece.as_bytes()[2..]);
        }
        Ok(Self(bytes))
    }
}

string_value!(RawName, { "minLength": 1 });

/// What stands at one path of a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Node {
    /// A regular file.
    File {
        /// The SHA-256 of its content.
        digest: Digest,
        /// Its length in bytes.
        size: u64,
        /// Whether its owner may execute it.
        #[serde(default, skip_serializing_if = "is_default")]
        executable: bool,
    },
    /// A folder, empty or not.
    Folder,
    /// A symbolic link, which is never followed.
    Link {
        /// The link's text.
        target: RawName,
    },
}

/// Everything below a folder, by path, in the order of the paths' bytes.
pub type Manifest = BTreeMap<RawName, Node>;

/// Bytes that are not a manifest.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ManifestError {
    /// They do not have a manifest's shape.
    #[error("not a tree manifest: {0}")]
    Malformed(#[from] serde_json::Error),
    /// They were written by a later release.
    #[error("the tree manifest has version {0}, and this build reads version {VERSION}")]
    Newer(u32),
    /// An entry is repeated, out of order, or not below a listed folder.
    #[error("the tree manifest has a misplaced entry, {0}")]
    Misplaced(RawName),
}

// The fields stand in canonical order, so that serde_json writes canonical text.
#[derive(Serialize, Deserialize)]
struct Listing<E> {
    entries: Vec<E>,
    version: u32,
}

#[derive(Deserialize)]
struct Listed {
    path: RawName,
    #[serde(flatten)]
    node: Node,
}

/// An entry with its path among the node's fields.
struct InOrder<'a>(&'a RawName, &'a Node);

impl Serialize for InOrder<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Self(path, node), mut fields) = (self, serializer.serialize_map(None)?);
        if let Node::File { digest, executable, .. } = node {
            fields.serialize_entry("digest", digest)?;
            executable.then(|| fields.serialize_entry("executable", executable)).transpose()?;
        }
        fields.serialize_entry("path", path)?;
        let r#type = match node {
            Node::File { size, .. } => fields.serialize_entry("size", size).map(|()| "file")?,
            Node::Link { target } => fields.serialize_entry("target", target).map(|()| "link")?,
            Node::Folder => "folder",
        };
        fields.serialize_entry("type", r#type).and_then(|()| fields.end())
    }
}

/// The manifest's one encoding, whose SHA-256 is the folder's digest.
pub fn encode(manifest: &Manifest) -> Vec<u8> {
    let entries = manifest.iter().map(|(path, node)| InOrder(path, node)).collect();
    serde_json::to_vec(&Listing { entries, version: VERSION }).expect("a manifest is plain JSON")
}

/// Reads a manifest, and refuses one that is not safe to unpack.
pub fn decode(bytes: &[u8]) -> Result<Manifest, ManifestError> {
    let listing: Listing<Listed> = serde_json::from_slice(bytes)?;
    if listing.version != VERSION {
        return Err(ManifestError::Newer(listing.version));
    }
    let mut manifest = Manifest::new();
    for Listed { path, node } in listing.entries {
        let mut parts = path.0.rsplitn(2, |&byte| byte == b'/');
        let (name, parent) = (parts.next().unwrap_or_default(), parts.next());
        let plain = !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        let housed = parent.is_none_or(|parent| manifest.get(&parent.into()) == Some(&Node::Folder));
        let in_order = manifest.last_key_value().is_none_or(|(last, _)| *last < path);
        if !(plain && housed && in_order) {
            return Err(ManifestError::Misplaced(path));
        }
        manifest.insert(path, node);
    }
    Ok(manifest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_canonical_for_every_byte_of_a_name() {
        let name = RawName([Vec::from_iter(0..=255), "é\u{2028}\u{1f602}".into()].concat());
        let file = |executable| Node::File { digest: Digest::of(""), size: 1 << 53, executable };
        for node in [file(false), file(true), Node::Folder, Node::Link { target: name.clone() }] {
            let mut entry = serde_json::json!(node);
            entry["path"] = name.to_string().into();
            let expected =
                crate::canonical::to_string(&serde_json::json!({ "version": 1, "entries": [entry] }));
            assert_eq!(encode(&[(name.clone(), node)].into()), expected.as_bytes());
        }
    }

    fn name(bytes: &[u8]) -> RawName {
        bytes.into()
    }

    #[test]
    fn raw_names_survive_in_fixed_bytes() {
        let manifest = Manifest::from([
            (name(b"a"), Node::Folder),
            (name(b"a/100%\xff\xc3\xa9"), Node::Link { target: name(b"../x") }),
        ]);
        let bytes = encode(&manifest);
        assert_eq!(
            str::from_utf8(&bytes).unwrap(),
            r#"{"entries":[{"path":"a","type":"folder"},{"path":"a/100%25%FFé","target":"../x","type":"link"}],"version":1}"#
        );
        assert_eq!(decode(&bytes).unwrap(), manifest);
    }

    #[test]
    fn a_manifest_that_could_escape_is_refused() {
        let link = r#"{"path":"a","type":"link","target":"/etc"}"#;
        for path in ["..", "/etc", "a/b", "b/c", "a", "", "b%00", "%2E%2E", "A"] {
            let entry = format!(r#"{{"path":"{path}","type":"folder"}}"#);
            let text = format!(r#"{{"version":1,"entries":[{link},{entry}]}}"#);
            assert!(matches!(decode(text.as_bytes()), Err(ManifestError::Misplaced(_))), "{path}");
        }
    }
}
