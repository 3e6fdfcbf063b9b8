//! The audit of what an export has gained since a checkpoint that the auditor kept.
//!
//! Invariant: a revocation cannot be hidden from it. The kept checkpoint names the last key event before it, each
//! of those names the one before, and every later event is read.

use std::collections::HashMap;

use ledger_schema::{
    Body, ChainId, Digest, Event, KeyId, PublicKey, RunId,
    merkle::{Frontier, LeafHash},
};
use rayon::prelude::*;
use stagelog_replay::{Logged, rules::Violation};

use super::{Export, ExportReadError, audit::run_audit, tiles::Tiles};
use crate::{
    audit::verify::{Audit, Checks, Problem, anchors},
    base::{error::Result, text::count},
    store::{
        ledger,
        ledger::{Keyring, Line, SignedCheckpoint, damage, window},
    },
};

/// How many old events are read too, when the new ones alone turn out not to be enough.
const FIRST_LOOK_BACK_EVENTS: u64 = 64;
/// Each further pass reads this many times as many old events.
const LOOK_BACK_GROWTH: u64 = 4;

/// How one pass over the end of the log turned out.
enum PassOutcome {
    Sound,
    Found(Problem),
    /// The chain of a new event may have begun before what was read, so that event could be a copy of an old one.
    MustStartEarlier,
}

impl Export {
    /// Audits the events that `kept` does not cover. `checks` must have `kept` as its earlier checkpoint.
    pub fn verify_since(&self, kept: &SignedCheckpoint, checks: &Checks) -> Result<Audit> {
        run_audit(|audit| {
            let checkpoint = self.checkpoint()?;
            let head = checkpoint.head;
            let tiles = Tiles::of(&self.site, head);
            let mut keyring = tiles.keyring(&checkpoint)?;
            audit.events = head.size;
            audit.checkpoint = Some(checkpoint);

            anchors::check(audit, &keyring, checks, |old| tiles.extends(old))?;
            let old = count(kept.head.size, "event");
            let new = count(head.size.saturating_sub(kept.head.size), "event");
            let new_events = format!("the hash, signature and chain of the {new} since your checkpoint");
            if audit.problems.is_empty() {
                audit.problems.extend(self.first_new_problem(&tiles, &mut keyring, kept.head.size)?);
                audit.checked.insert(0, new_events);
            } else {
                // A log that is not the one the auditor knows has no events that are new to them.
                audit.unchecked.push(new_events);
            }
            audit.unchecked.push(format!(
                "the {old} before it, and the rules on stages, engines and locks; pass --full"
            ));
            audit.unchecked.push("the stored objects; pass --objects to rehash them".into());
            audit.keyring = Some(keyring);
            Ok(())
        })
    }

    /// Checks the events from `first_new` on, and reads as many old ones as it takes to place them in their chains.
    fn first_new_problem(
        &self,
        tiles: &Tiles<'_>,
        keyring: &mut Keyring,
        first_new: u64,
    ) -> Result<Option<Problem>> {
        let mut look_back = 0;
        // The loop ends, since a pass that starts at event 0 never asks for an earlier start.
        loop {
            let start = first_new.saturating_sub(look_back);
            match self.check_from(start, first_new, tiles, keyring)? {
                PassOutcome::Sound => return Ok(None),
                PassOutcome::Found(problem) => return Ok(Some(problem)),
                PassOutcome::MustStartEarlier => {
                    look_back = (LOOK_BACK_GROWTH * look_back).max(FIRST_LOOK_BACK_EVENTS);
                }
            }
        }
    }

    /// Makes one pass over the events from `start` to the end of the log.
    fn check_from(
        &self,
        start: u64,
        first_new: u64,
        tiles: &Tiles<'_>,
        keyring: &mut Keyring,
    ) -> Result<PassOutcome> {
        // The hashes from which the frontier starts are unproved until it has given the checkpoint's root, below.
        let mut frontier = Frontier::load(tiles, start)?;
        let mut lines = tiles.lines(start);
        let mut rules = TailRules::new(tiles, keyring, start)?;
        loop {
            let window = window::next_window(&mut lines)?;
            if window.is_empty() {
                break;
            }
            let first = frontier.size();
            let events = self.read_window(&window, first);
            let mut signed = Vec::new();
            for (line, event) in window.iter().zip(&events) {
                let index = frontier.size();
                let found = |error| PassOutcome::Found(Problem::at(index, &line.place, error));
                let logged = match event {
                    Ok(logged) => logged,
                    Err(error) => return Ok(found(error.clone())),
                };
                if index >= first_new && rules.chain_may_predate_start(logged.event()) {
                    return Ok(PassOutcome::MustStartEarlier);
                }
                match rules.check(logged) {
                    Ok(signer) => signed.push((logged.entry(), signer)),
                    Err(error) => return Ok(found(error)),
                }
                frontier.push(LeafHash::of(&line.bytes), |_, _| {});
            }
            // Signatures cost far less to check many at a time.
            if let Some(offset) = window::find_forgery(&signed) {
                let index = first + offset as u64;
                let problem = Problem::at(index, &window[offset].place, damage::forged(index));
                return Ok(PassOutcome::Found(problem));
            }
        }
        if frontier.head() != tiles.head() {
            return Err(ExportReadError::NewEventsNotCovered.into());
        }
        Ok(PassOutcome::Sound)
    }

    /// Parses lines on all cores. The first of them has the index `first`.
    fn read_window(&self, window: &[Line], first: u64) -> Vec<Result<Logged>> {
        window
            .par_iter()
            .enumerate()
            .map(|(offset, line)| ledger::read(first + offset as u64, &line.bytes, &self.objects))
            .collect()
    }
}

/// The fields that tie an event to its place in a chain.
#[derive(Clone, Copy, PartialEq)]
struct EventLink {
    seq: u64,
    prev: Option<Digest>,
    keyid: KeyId,
    run: RunId,
}

impl EventLink {
    fn of(event: &Event) -> Self {
        Self { seq: event.seq, prev: event.prev, keyid: event.keyid, run: event.run }
    }

    /// Returns the link that the next event of the same chain must have.
    fn after(logged: &Logged) -> Self {
        let event = logged.event();
        Self {
            seq: event.seq.saturating_add(1),
            prev: Some(logged.entry().event_digest()),
            ..Self::of(event)
        }
    }

    fn begins_chain(self) -> bool {
        self.seq == 0 && self.prev.is_none()
    }
}

/// Those of the ledger's rules that need no more of the past than its keys and its tree.
struct TailRules<'a> {
    tiles: &'a Tiles<'a>,
    keyring: &'a mut Keyring,
    /// The indices of the key events that the checkpoint leads to, in order.
    key_events: Vec<u64>,
    /// The index of the first event that is read.
    start: u64,
    /// The link that the next event of each chain must have.
    next_links: HashMap<ChainId, EventLink>,
}

impl<'a> TailRules<'a> {
    fn new(tiles: &'a Tiles<'a>, keyring: &'a mut Keyring, start: u64) -> Result<Self> {
        let key_events = keyring.rules.key_events(&keyring.store)?;
        Ok(Self { tiles, keyring, key_events, start, next_links: HashMap::new() })
    }

    /// Says whether an event is the first that was read of its chain, while earlier ones may lie before the start.
    fn chain_may_predate_start(&self, event: &Event) -> bool {
        if self.start == 0 || self.next_links.contains_key(&event.chain) {
            return false;
        }
        // The first event of a chain names the checkpoint that its signer had seen, and can only stand after that.
        event.seen.is_none_or(|seen| seen.size < self.start)
    }

    /// Checks an event against the rules, and returns the key that must have signed it. The signature itself is
    /// left to the caller.
    fn check(&mut self, logged: &Logged) -> Result<PublicKey> {
        let event = logged.event();
        let index = logged.index();
        let refuse = |violation| Err(damage::broken_rule(index, violation));

        if !self.follow_chain(logged) {
            return refuse(Violation::BrokenChain);
        }
        // The first event of a chain names a checkpoint, and no other event does.
        if event.seen.is_some() != (event.seq == 0) {
            return refuse(Violation::MisplacedCheckpoint);
        }
        if let Some(seen) = event.seen
            && (seen.size > index || !self.tiles.extends(&seen)?)
        {
            return refuse(Violation::UnknownCheckpoint(seen.size));
        }

        // The keyring was made of the key events, and has held them against the rules already.
        if index == 0 || self.key_events.binary_search(&index).is_ok() {
            return match self.keyring.member(event.keyid) {
                Some(signer) => Ok(signer.key),
                None => refuse(Violation::NotAdmitted(event.keyid)),
            };
        }

        let body = logged.witnessed();
        if body.is_some_and(|body| body.previous_key_event().is_some()) {
            return refuse(Violation::BadKeyChange("changes the keys, which the checkpoint hides"));
        }
        if matches!(body, Some(Body::LedgerCreated(_))) {
            return refuse(Violation::SecondFounding);
        }
        if event.critical && event.asserted {
            return refuse(Violation::AssertedCritical);
        }
        if event.critical && body.is_none() {
            return refuse(Violation::UnknownCritical(event.kind.clone()));
        }
        self.keyring.signer(logged)
    }

    /// Notes an event as the latest of its chain, and says whether it follows the one before.
    fn follow_chain(&mut self, logged: &Logged) -> bool {
        let link = EventLink::of(logged.event());
        match self.next_links.insert(logged.event().chain, EventLink::after(logged)) {
            Some(expected) => link == expected,
            // The whole log is being read, so this must be the chain's first event.
            None if self.start == 0 => link.begins_chain(),
            // A chain that began before the start is taken up where it is met.
            None => true,
        }
    }
}
