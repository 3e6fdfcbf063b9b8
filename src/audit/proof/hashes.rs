//! The text that a proof and a request to a witness share: a number, hashes, a blank line and a checkpoint.

use std::fmt;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::merkle::NodeHash;

use crate::store::ledger::SignedCheckpoint;

const MOST_HASHES: usize = 63;

/// `word` stands before the number.
pub fn parse(word: &str, text: &str) -> Option<(u64, Vec<NodeHash>, SignedCheckpoint)> {
    let (head, checkpoint) = text.split_once("\n\n")?;
    let mut lines = head.split('\n');
    let digits = lines.next()?.strip_prefix(word)?.strip_prefix(' ')?;
    let number = digits.parse().ok().filter(|number: &u64| number.to_string() == digits)?;
    let hash = |line| Some(NodeHash::from(<[u8; 32]>::try_from(BASE64_STANDARD.decode(line).ok()?).ok()?));
    let hashes = lines.map(hash).collect::<Option<Vec<_>>>().filter(|hashes| hashes.len() <= MOST_HASHES)?;
    Some((number, hashes, SignedCheckpoint::parse(checkpoint.as_bytes()).ok()?))
}

pub fn write(
    f: &mut fmt::Formatter<'_>,
    word: &str,
    number: u64,
    hashes: &[NodeHash],
    checkpoint: &SignedCheckpoint,
) -> fmt::Result {
    writeln!(f, "{word} {number}")?;
    hashes.iter().try_for_each(|hash| writeln!(f, "{}", BASE64_STANDARD.encode(hash.as_bytes())))?;
    write!(f, "\n{}", checkpoint.note)
}
