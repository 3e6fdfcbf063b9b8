//! The text format that a proof and a request to a witness share: a word with a number, one hash on each further
//! line, a blank line, and a checkpoint.

use std::fmt;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::merkle::NodeHash;

use crate::store::ledger::SignedCheckpoint;

/// c2sp.org/tlog-witness allows no more hashes in a proof.
const MOST_HASHES: usize = 63;

/// The parts of the text. None of them has been checked against another.
pub struct ProofText {
    /// The index of an event, or the size of an older log.
    pub number: u64,
    pub hashes: Vec<NodeHash>,
    pub checkpoint: SignedCheckpoint,
}

/// Reads a text in which `word` stands before the number.
pub fn parse(word: &str, text: &str) -> Option<ProofText> {
    let (proof, checkpoint) = text.split_once("\n\n")?;
    let mut lines = proof.split('\n');
    let digits = lines.next()?.strip_prefix(word)?.strip_prefix(' ')?;
    let number: u64 = digits.parse().ok()?;
    // A number has one spelling, with no sign and no leading zero.
    if number.to_string() != digits {
        return None;
    }
    let hashes = lines.map(parse_hash).collect::<Option<Vec<_>>>()?;
    if hashes.len() > MOST_HASHES {
        return None;
    }
    let checkpoint = SignedCheckpoint::parse(checkpoint.as_bytes()).ok()?;
    Some(ProofText { number, hashes, checkpoint })
}

fn parse_hash(line: &str) -> Option<NodeHash> {
    let bytes: [u8; 32] = BASE64_STANDARD.decode(line).ok()?.try_into().ok()?;
    Some(NodeHash::from(bytes))
}

/// Writes what [`parse`] reads.
pub fn write(
    f: &mut fmt::Formatter<'_>,
    word: &str,
    number: u64,
    hashes: &[NodeHash],
    checkpoint: &SignedCheckpoint,
) -> fmt::Result {
    writeln!(f, "{word} {number}")?;
    for hash in hashes {
        writeln!(f, "{}", BASE64_STANDARD.encode(hash.as_bytes()))?;
    }
    write!(f, "\n{}", checkpoint.note)
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Checkpoint, PrivateKey, merkle::Tree};

    use super::*;

    fn parse_with(first_line: &str, hash: &[u8], hashes: usize) -> Option<ProofText> {
        let note = Checkpoint { origin: "test".to_owned(), head: Tree::default().head() }.note(0).unwrap();
        let note = note.sign("test", &PrivateKey::from_seed([1; 32])).unwrap();
        let hashes = format!("{}\n", BASE64_STANDARD.encode(hash)).repeat(hashes);
        parse("old", &format!("{first_line}\n{hashes}\n{note}"))
    }

    #[test]
    fn the_word_and_the_number_have_one_spelling() {
        assert_eq!(parse_with("old 7", &[], 0).unwrap().number, 7);
        for line in ["old 07", "old +7", "old  7", "old", "index 7"] {
            assert!(parse_with(line, &[], 0).is_none(), "{line}");
        }
    }

    #[test]
    fn there_are_at_most_63_hashes_of_32_bytes() {
        assert_eq!(parse_with("old 7", &[0; 32], 63).unwrap().hashes.len(), 63);
        assert!(parse_with("old 7", &[0; 32], 64).is_none());
        assert!(parse_with("old 7", &[0; 31], 1).is_none());
    }
}
