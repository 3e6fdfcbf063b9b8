//! Conformance with vectors that other projects published.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::{
    Checkpoint, Digest, Note, NoteError, VerifierKey, canonical, dsse,
    merkle::{self, LeafHash, NodeHash, Tree, TreeHead},
};
use serde_json::Value;

#[path = "../../tests/support/parts.rs"]
mod parts;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

#[test]
fn canonical_json() {
    let Some(folder) = parts::shared("data/vectors/jcs") else { return };
    let inputs = files_below(&folder.join("input"));
    assert_eq!(inputs.len(), 6);
    for path in inputs {
        let input = read(&path);
        let expected = read(folder.join("output").join(path.file_name().unwrap()));
        assert_eq!(canonical::respell(&input).unwrap(), expected);
        assert!(canonical::is_canonical(&expected), "{path:?}");
        assert!(!canonical::is_canonical(&input), "{path:?}");
    }
}

#[test]
fn dsse_encoding() {
    let Some(folder) = parts::shared("data/vectors/dsse") else { return };
    let envelope: Value = serde_json::from_str(&read(folder.join("envelope.json"))).unwrap();
    let payload = BASE64_STANDARD.decode(envelope["payload"].as_str().unwrap()).unwrap();
    let encoded = dsse::pae(envelope["payloadType"].as_str().unwrap(), &payload);
    assert_eq!(encoded, fs::read(folder.join("pae.bin")).unwrap());
}

#[test]
fn signed_notes() {
    let Some(folder) = parts::shared("data/vectors/signed-note") else { return };
    let key = |name| read(folder.join(format!("{name}.vkey"))).trim().parse::<VerifierKey>().unwrap();
    for (name, other) in [("c2sp-example", "go-example"), ("go-example", "c2sp-example")] {
        let text = read(folder.join(format!("{name}.note")));
        let note: Note = text.parse().unwrap();
        assert!(text.starts_with(note.verify(&key(name)).unwrap()));
        assert_eq!(note.to_string(), text);
        assert_eq!(note.verify(&key(other)), Err(NoteError::Unsigned));
        let edited: Note = format!("x{text}").parse().unwrap();
        assert_eq!(edited.verify(&key(name)), Err(NoteError::BadSignature));
    }
}

fn bytes(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).unwrap()
}

/// A node of the wrong length has no value of our types, yet one valid vector has 12-byte roots.
/// Such a node stands in as its own SHA-256, which keeps equal ones equal.
fn hash(value: &Value) -> [u8; 32] {
    bytes(value).try_into().unwrap_or_else(|odd| *Digest::of(odd).as_bytes())
}

fn head(case: &Value, size: &str, root: &str) -> TreeHead {
    TreeHead { size: case[size].as_u64().unwrap(), root: hash(&case[root]).into() }
}

fn check_proofs(folder: &str, verifies: impl Fn(&Value, &[NodeHash]) -> bool) {
    let Some(folder) = parts::shared(folder) else { return };
    let cases = files_below(&folder);
    assert!(cases.len() > 90, "only {} vectors", cases.len());
    for path in cases {
        let case: Value = serde_json::from_str(&read(&path)).unwrap();
        let proof = case["proof"].as_array().into_iter().flatten().map(|node| hash(node).into());
        assert_eq!(!verifies(&case, &proof.collect::<Vec<_>>()), case["wantErr"], "{path:?}");
    }
}

#[test]
fn inclusion_proofs() {
    check_proofs("data/vectors/rfc6962/inclusion", |case, proof| {
        let Ok(leaf) = <[u8; 32]>::try_from(bytes(&case["leafHash"])) else { return false };
        let index = case["leafIdx"].as_u64().unwrap();
        merkle::verify_inclusion(leaf.into(), index, &head(case, "treeSize", "root"), proof).is_ok()
    });
}

#[test]
fn consistency_proofs() {
    check_proofs("data/vectors/rfc6962/consistency", |case, proof| {
        let old = head(case, "size1", "root1");
        let new = head(case, "size2", "root2");
        merkle::verify_consistency(&old, &new, proof).is_ok()
    });
}

#[test]
fn every_checkpoint_of_a_tessera_log() {
    let Some(folder) = parts::shared("data/vectors/tessera-log") else { return };
    let key: VerifierKey = read(folder.join("log.vkey")).trim().parse().unwrap();
    let signed_head = |size: u64| {
        let note = read(folder.join(format!("log/checkpoint.{size}"))).parse().unwrap();
        Checkpoint::open(&note, &key).unwrap().head
    };

    let mut tree = Tree::default();
    assert_eq!(signed_head(0), tree.head());
    let bundle = fs::read(folder.join("log/tile/entries/000.p/15")).unwrap();
    let mut rest = bundle.as_slice();
    while let Some((length, tail)) = rest.split_first_chunk() {
        let (entry, tail) = tail.split_at(u16::from_be_bytes(*length).into());
        tree.push(LeafHash::of(entry));
        assert_eq!(signed_head(tree.size()), tree.head());
        rest = tail;
    }
    assert_eq!(tree.size(), 15);
}
