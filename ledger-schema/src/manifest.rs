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
            for byte in chunk.invalid() {
                write!(f, "%{byte:02X}")?;
            }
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
struct ManifestFile<E> {
    entries: Vec<E>,
    version: u32,
}

#[derive(Deserialize)]
struct ParsedEntry {
    path: RawName,
    #[serde(flatten)]
    node: Node,
}

/// An entry as it is written. Canonical order puts the path among the node's fields, which no derive can do.
struct WrittenEntry<'a> {
    path: &'a RawName,
    node: &'a Node,
}

impl Serialize for WrittenEntry<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(None)?;
        match self.node {
            Node::File { digest, size, executable } => {
                fields.serialize_entry("digest", digest)?;
                if *executable {
                    fields.serialize_entry("executable", executable)?;
                }
                fields.serialize_entry("path", self.path)?;
                fields.serialize_entry("size", size)?;
                fields.serialize_entry("type", "file")?;
            }
            Node::Link { target } => {
                fields.serialize_entry("path", self.path)?;
                fields.serialize_entry("target", target)?;
                fields.serialize_entry("type", "link")?;
            }
            Node::Folder => {
                fields.serialize_entry("path", self.path)?;
                fields.serialize_entry("type", "folder")?;
            }
        }
        fields.end()
    }
}

/// Returns the one encoding that a manifest has. Its SHA-256 is the folder's digest.
pub fn encode(manifest: &Manifest) -> Vec<u8> {
    let entries = manifest.iter().map(|(path, node)| WrittenEntry { path, node }).collect();
    serde_json::to_vec(&ManifestFile { entries, version: VERSION }).expect("a manifest is plain JSON")
}

/// Reads a manifest, and refuses one that is not safe to unpack.
pub fn decode(bytes: &[u8]) -> Result<Manifest, ManifestError> {
    let listing: ManifestFile<ParsedEntry> = serde_json::from_slice(bytes)?;
    if listing.version != VERSION {
        return Err(ManifestError::Newer(listing.version));
    }
    let mut manifest = Manifest::new();
    for ParsedEntry { path, node } in listing.entries {
        if !may_follow(&manifest, &path) {
            return Err(ManifestError::Misplaced(path));
        }
        manifest.insert(path, node);
    }
    Ok(manifest)
}

/// Whether it is safe for `path` to be the next entry after those in `earlier`.
fn may_follow(earlier: &Manifest, path: &RawName) -> bool {
    let mut parts = path.0.rsplitn(2, |&byte| byte == b'/');
    let name = parts.next().unwrap_or_default();
    if matches!(name, b"" | b"." | b"..") || name.contains(&0) {
        return false;
    }
    // The parent must be a listed folder. If it could be a link, a write below it might land anywhere.
    if let Some(parent) = parts.next()
        && earlier.get(&parent.into()) != Some(&Node::Folder)
    {
        return false;
    }
    // Strict order also rules out a second entry for one path.
    match earlier.last_key_value() {
        Some((last, _)) => last < path,
        None => true,
    }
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
