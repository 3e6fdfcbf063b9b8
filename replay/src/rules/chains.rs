//! The rule that each event follows from the one before it in its chain.
//!
//! This is what catches an event that was dropped, repeated or moved by someone who cannot sign.

use ledger_schema::{Digest, Event};

use super::Violation;
use crate::{Logged, Store, store::Space};

/// What is kept of a chain between its events.
///
/// The store has one of these for every process that ever appended, so it is packed by hand and not as JSON.
struct ChainState<'a> {
    /// How many events the chain has.
    length: u64,
    /// The size of the checkpoint that the chain's first event names as seen.
    seen_size: u64,
    /// The [`link`] that the next event must give.
    link: &'a [u8],
}

impl<'a> ChainState<'a> {
    fn unpack(bytes: &'a [u8]) -> Option<Self> {
        let (length, rest) = bytes.split_first_chunk()?;
        let (seen_size, link) = rest.split_first_chunk()?;
        Some(Self { length: u64::from_be_bytes(*length), seen_size: u64::from_be_bytes(*seen_size), link })
    }

    fn pack(&self) -> Vec<u8> {
        [&self.length.to_be_bytes(), &self.seen_size.to_be_bytes(), self.link].concat()
    }
}

/// Joins an event's digest with the key and the run, which no event of a chain may change.
fn link(digest: Digest, event: &Event) -> Vec<u8> {
    [digest.as_bytes().as_slice(), event.keyid.as_bytes(), event.run.as_bytes()].concat()
}

/// Checks that the event is the next of its chain, and notes it as the last.
///
/// Returns the size of the checkpoint that the chain's first event names as seen.
pub(super) fn extend(store: &mut impl Store, logged: &Logged) -> Result<u64, Violation> {
    let event = logged.event();
    let key = Space::Chains.key(&[event.chain.as_bytes()]);
    let stored = store.get(&key)?;
    let seen_size = match stored.as_deref().and_then(ChainState::unpack) {
        None => check_first(event)?,
        Some(chain) => check_next(event, &chain)?,
    };

    let link = link(logged.entry().event_digest(), event);
    let extended = ChainState { length: event.seq + 1, seen_size, link: &link };
    store.set(key, Some(extended.pack()));
    Ok(seen_size)
}

fn check_first(event: &Event) -> Result<u64, Violation> {
    if event.seq != 0 {
        return Err(Violation::OutOfSequence { expected: 0, found: event.seq });
    }
    if event.prev.is_some() {
        return Err(Violation::BrokenChain);
    }
    match event.seen {
        Some(head) => Ok(head.size),
        None => Err(Violation::MisplacedCheckpoint),
    }
}

fn check_next(event: &Event, chain: &ChainState<'_>) -> Result<u64, Violation> {
    if event.seq != chain.length {
        return Err(Violation::OutOfSequence { expected: chain.length, found: event.seq });
    }
    let Some(prev) = event.prev else { return Err(Violation::BrokenChain) };
    if link(prev, event) != chain.link {
        return Err(Violation::BrokenChain);
    }
    if event.seen.is_some() {
        return Err(Violation::MisplacedCheckpoint);
    }
    Ok(chain.seen_size)
}
