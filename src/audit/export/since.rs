//! The audit of what an export has gained since a checkpoint that the auditor kept.
//!
//! Invariant: a revocation cannot be hidden from it. The kept checkpoint names the last key event before it, each
//! of those names the one before, and every later event is read.

use std::collections::HashMap;

use ledger_schema::{
    Body, ChainId, Digest, KeyId, PublicKey, RunId,
    merkle::{Frontier, LeafHash, TreeHead},
};
use rayon::prelude::*;
use stagelog_replay::{Logged, rules::Violation};

use super::{Export, audit::audited, tiles::Tiles};
use crate::{
    audit::verify::{Audit, Checks, Problem, anchors},
    base::{
        error::{Error, Result},
        text::count,
    },
    store::{
        ledger,
        ledger::{Keyring, SignedCheckpoint, damage, window},
    },
};

impl Export {
    /// `checks` must have `kept` as its earlier checkpoint.
    pub fn verify_since(&self, kept: &SignedCheckpoint, checks: &Checks) -> Result<Audit> {
        audited(|audit| {
            let claim = self.claim()?;
            let (head, tiles) = (claim.head, Tiles::of(&self.site, claim.head));
            let mut keyring = tiles.keyring(&claim)?;
            (audit.events, audit.checkpoint) = (head.size, Some(claim));
            anchors::check(audit, &keyring, checks, |old| tiles.extends(old))?;
            if audit.problems.is_empty() {
                let mut back = 0;
                loop {
                    match self.check_from(
                        kept.head.size.saturating_sub(back),
                        kept,
                        &tiles,
                        &mut keyring,
                        head,
                    )? {
                        Reading::TooShort => back = (4 * back).max(64),
                        Reading::Done(problem) => break audit.problems.extend(problem),
                    }
                }
            }
            let [old, new] = [kept.head.size, head.size.saturating_sub(kept.head.size)]
                .map(|events| count(events, "event"));
            audit
                .checked
                .insert(0, format!("the hash, signature and chain of the {new} since your checkpoint"));
            audit.unchecked.push(format!(
                "the {old} before it, and the rules on stages, engines and locks; pass --full"
            ));
            audit.unchecked.push("the stored objects; pass --objects to rehash them".into());
            audit.keyring = Some(keyring);
            Ok(())
        })
    }

    fn check_from(
        &self,
        start: u64,
        kept: &SignedCheckpoint,
        tiles: &Tiles<'_>,
        keyring: &mut Keyring,
        head: TreeHead,
    ) -> Result<Reading> {
        let (mut frontier, mut lines) = (Frontier::load(tiles, start)?, tiles.lines(start));
        let mut rules = NewEvents {
            tiles,
            key_events: keyring.rules.key_events(&keyring.store)?,
            keyring,
            is_whole: start == 0,
            chains: HashMap::new(),
        };
        while let window @ [_, ..] = window::next_window(&mut lines)?.as_slice() {
            let first = frontier.size();
            let read = |(at, line): (usize, &ledger::Line)| {
                ledger::read(first + at as u64, &line.bytes, &self.objects)
            };
            let (events, mut signed) =
                (window.par_iter().enumerate().map(read).collect::<Vec<_>>(), Vec::new());
            for (line, logged) in window.iter().zip(&events) {
                if start > 0
                    && frontier.size() >= kept.head.size
                    && logged.as_ref().is_ok_and(|new| rules.may_predate(new, start))
                {
                    return Ok(Reading::TooShort);
                }
                match logged
                    .as_ref()
                    .map_err(Error::clone)
                    .and_then(|logged| Ok((logged.entry(), rules.check(logged)?)))
                {
                    Ok(entry) => signed.push(entry),
                    Err(error) => {
                        return Ok(Reading::Done(Some(Problem::at(frontier.size(), &line.place, error))));
                    }
                }
                frontier.push(LeafHash::of(&line.bytes), |_, _| {});
            }
            if let Some(at) = window::find_forgery(&signed) {
                let index = first + at as u64;
                return Ok(Reading::Done(Some(Problem::at(index, &window[at].place, damage::forged(index)))));
            }
        }
        if frontier.head() == head {
            Ok(Reading::Done(None))
        } else {
            Err(Error::damaged("the new events are not those that the checkpoint signs"))
        }
    }
}

enum Reading {
    Done(Option<Problem>),
    /// A new event's chain may have begun before what was read, so the event could be a copy of an old one.
    TooShort,
}

/// The rules that need no more of the past than its keys and its tree.
struct NewEvents<'a> {
    tiles: &'a Tiles<'a>,
    keyring: &'a mut Keyring,
    key_events: Vec<u64>,
    /// The log is read from event 0 on.
    is_whole: bool,
    /// What the next event of each chain must have. A chain that began earlier is taken up where it is met.
    chains: HashMap<ChainId, (u64, Option<Digest>, KeyId, RunId)>,
}

impl NewEvents<'_> {
    fn may_predate(&self, logged: &Logged, start: u64) -> bool {
        let event = logged.event();
        !self.chains.contains_key(&event.chain) && event.seen.is_none_or(|seen| seen.size < start)
    }

    fn check(&mut self, logged: &Logged) -> Result<PublicKey> {
        let (event, index) = (logged.event(), logged.index());
        let next = (event.seq.saturating_add(1), Some(logged.entry().event_digest()), event.keyid, event.run);
        let first = self.is_whole.then_some((0, None, event.keyid, event.run));
        let expected = self.chains.insert(event.chain, next).or(first);
        let is_key_event = index == 0 || self.key_events.binary_search(&index).is_ok();
        let violation = match (logged.witnessed(), event.seen) {
            _ if expected
                .is_some_and(|expected| expected != (event.seq, event.prev, event.keyid, event.run)) =>
            {
                Violation::BrokenChain
            }
            (_, seen) if seen.is_some() != (event.seq == 0) => Violation::MisplacedCheckpoint,
            (_, Some(seen)) if seen.size > index || !self.tiles.extends(&seen)? => {
                Violation::UnknownCheckpoint(seen.size)
            }
            // The keyring was made of these.
            _ if is_key_event => match self.keyring.member(event.keyid) {
                Some(signer) => return Ok(signer.key),
                None => Violation::NotAdmitted(event.keyid),
            },
            (Some(body), _) if body.previous_key_event().is_some() => {
                Violation::BadKeyChange("changes the keys, which the checkpoint hides")
            }
            (Some(Body::LedgerCreated(_)), _) => Violation::SecondFounding,
            _ if event.critical && event.asserted => Violation::AssertedCritical,
            (None, _) if event.critical => Violation::UnknownCritical(event.kind.clone()),
            _ => return self.keyring.signer(logged),
        };
        Err(damage::broken_rule(index, violation))
    }
}
