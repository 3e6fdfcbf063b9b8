//! The audit of what an export has gained since a checkpoint that the auditor kept.
//!
//! Invariant: a revocation cannot be hidden from it. The kept checkpoint names the last key event before it, each
//! of those names the one before, and every later event is read.

use std::collections::HashMap;

use ledger_schema::{
    Body, ChainId, Digest, Entry, KeyId, PublicKey, RunId,
    merkle::{Frontier, LeafHash, TreeHead},
};
use rayon::prelude::*;
use stagelog_replay::{Logged, rules::Violation};

use super::{Export, audit::audited, tiles::Tiles};
use crate::{
    error::{Error, Result},
    ledger::{
        self, Audit, Checks, Claim, Keyring,
        verify::{self, Problem, anchors, entries},
    },
    terminal::count,
};

impl Export {
    /// `checks` must have `kept` as its earlier checkpoint.
    pub fn verify_since(&self, kept: &Claim, checks: &Checks) -> Result<Audit> {
        audited(|audit| {
            let claim = self.claim()?;
            let (head, tiles) = (claim.head, Tiles::of(&self.site, claim.head));
            let mut keyring = Keyring::of(&claim, |index| {
                Entry::parse(&tiles.proved_line(index)?.bytes)
                    .map_err(|error| verify::unreadable(index, &error))
            })?;
            (audit.events, audit.checkpoint) = (head.size, Some(claim));
            anchors::check(audit, &keyring, checks, |old| tiles.extends(old))?;
            if audit.problems.is_empty() {
                let problem = self.check_new(&tiles, kept, &mut keyring, head)?;
                audit.problems.extend(problem);
            }
            let [old, new] = [kept.head.size, head.size.saturating_sub(kept.head.size)]
                .map(|events| count(events, "event"));
            audit
                .checked
                .insert(0, format!("the hash, signer and signature of the {new} since your checkpoint"));
            audit.unchecked.push(format!(
                "the {old} before it, and the rules on stages, engines and locks; pass --full"
            ));
            audit.unchecked.push("the stored objects; pass --objects to rehash them".into());
            audit.keyring = Some(keyring);
            Ok(())
        })
    }

    fn check_new(
        &self,
        tiles: &Tiles<'_>,
        kept: &Claim,
        keyring: &mut Keyring,
        head: TreeHead,
    ) -> Result<Option<Problem>> {
        let (mut frontier, mut lines) = (Frontier::load(tiles, kept.head.size)?, tiles.lines(kept.head.size));
        let mut rules = NewEvents {
            tiles,
            key_events: keyring.rules.key_events(&keyring.store)?,
            keyring,
            chains: HashMap::new(),
        };
        while let window @ [_, ..] = entries::next_window(&mut lines)?.as_slice() {
            let first = frontier.size();
            let read = |(at, line): (usize, &ledger::Line)| {
                ledger::read(first + at as u64, &line.bytes, &self.objects)
            };
            let (events, mut signed) =
                (window.par_iter().enumerate().map(read).collect::<Vec<_>>(), Vec::new());
            for (line, logged) in window.iter().zip(&events) {
                match logged
                    .as_ref()
                    .map_err(Error::clone)
                    .and_then(|logged| Ok((logged.entry(), rules.check(logged)?)))
                {
                    Ok(entry) => signed.push(entry),
                    Err(error) => return Ok(Some(Problem::at(frontier.size(), &line.place, error))),
                }
                frontier.push(LeafHash::of(&line.bytes), |_, _| {});
            }
            if let Some(at) = entries::find_forgery(&signed) {
                return Ok(Some(Problem::at(
                    first + at as u64,
                    &window[at].place,
                    verify::forged(first + at as u64),
                )));
            }
        }
        if frontier.head() == head {
            Ok(None)
        } else {
            Err(Error::damaged("the new events are not those that the checkpoint signs"))
        }
    }
}

/// The rules that need no more of the past than its keys and its tree.
struct NewEvents<'a> {
    tiles: &'a Tiles<'a>,
    keyring: &'a mut Keyring,
    key_events: Vec<u64>,
    /// What the next event of each chain must have. A chain that began earlier is taken up where it is met.
    chains: HashMap<ChainId, (u64, Option<Digest>, KeyId, RunId)>,
}

impl NewEvents<'_> {
    fn check(&mut self, logged: &Logged) -> Result<PublicKey> {
        let (event, index) = (logged.event(), logged.index());
        let next = (event.seq.saturating_add(1), Some(logged.entry().event_digest()), event.keyid, event.run);
        let expected = self.chains.insert(event.chain, next);
        let is_key_event = self.key_events.binary_search(&index).is_ok();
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
            _ if is_key_event => return Ok(self.keyring.member(event.keyid).expect("it was checked").key),
            (Some(body), _) if body.previous_key_event().is_some() => {
                Violation::BadKeyChange("changes the keys, which the checkpoint hides")
            }
            (Some(Body::LedgerCreated(_)), _) => Violation::SecondFounding,
            _ if event.critical && event.asserted => Violation::AssertedCritical,
            (None, _) if event.critical => Violation::UnknownCritical(event.kind.clone()),
            _ => return self.keyring.signer(logged),
        };
        Err(verify::broken_rule(index, violation))
    }
}
