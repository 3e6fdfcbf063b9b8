//! Checks every line of a log: its form, its place under the rules, and its signature.
//!
//! The lines go through three steps, a window at a time. They are parsed on all cores, held against the rules one by
//! one, and then have their signatures checked on all cores.

use ledger_schema::{PublicKey, merkle::LeafHash};
use rayon::prelude::*;
use stagelog_replay::{Logged, rules::Rules};

use super::{AuditState, Problem};
use crate::{
    base::error::Result,
    store::{
        ledger,
        ledger::{
            Line,
            damage::{self, EventFault},
            window,
        },
        objects::Objects,
    },
};

/// What the lines of a log have shown.
#[derive(Default)]
pub struct CheckedLines {
    /// The first bad event. What follows it is hashed but not judged, because its faults would be mere echoes.
    pub problem: Option<Problem>,
    /// Whether an unfinished write follows the whole lines.
    pub ends_torn: bool,
}

/// A line, as far as it can be judged alone.
struct ParsedLine {
    line: Line,
    leaf: LeafHash,
    /// The event, or why the line is none. A line is not parsed if an earlier event is known to be bad.
    logged: Option<Result<Logged>>,
}

/// A window that has been held against the rules, and whose signatures are yet to be checked.
#[derive(Default)]
struct JudgedWindow {
    /// The index of its first line.
    first: u64,
    lines: Vec<ParsedLine>,
    /// The key that must have signed each line, up to the first line that broke a rule.
    signers: Vec<PublicKey>,
}

/// Checks `lines`, folds them into `state`, and shows `visit` each event below `signed_size` that keeps the rules.
/// It sees an event before its signature is checked. The tree of `state` takes all whole lines, good or bad.
pub fn check(
    objects: &Objects,
    rules: &Rules,
    state: &mut AuditState,
    lines: impl Iterator<Item = Result<Line>>,
    signed_size: u64,
    visit: impl FnMut(&Logged) -> Result<()>,
) -> Result<CheckedLines> {
    let mut checker =
        LineChecker { objects, rules, state, lines, signed_size, visit, found: CheckedLines::default() };
    let mut parsed = checker.parse_next_window()?;
    let mut judged = JudgedWindow::default();
    while !parsed.is_empty() || !judged.lines.is_empty() {
        // Rules and reading go line by line, so the other cores check the last window's signatures meanwhile.
        let last_window = judged;
        let mut forgery = None;
        (judged, parsed) = rayon::in_place_scope(|scope| -> Result<_> {
            scope.spawn(|_| forgery = last_window.into_forgery());
            let judged = checker.judge(parsed)?;
            Ok((judged, checker.parse_next_window()?))
        })?;
        if forgery.is_some() {
            // The forgery comes no later than any problem found so far, and no later forgery may replace it.
            checker.found.problem = forgery;
            judged.signers.clear();
        }
    }
    Ok(checker.found)
}

struct LineChecker<'a, L, V> {
    objects: &'a Objects,
    rules: &'a Rules,
    state: &'a mut AuditState,
    lines: L,
    signed_size: u64,
    visit: V,
    found: CheckedLines,
}

impl<L, V> LineChecker<'_, L, V>
where
    L: Iterator<Item = Result<Line>>,
    V: FnMut(&Logged) -> Result<()>,
{
    /// Reads, hashes and parses the lines that follow those in the tree. There are none at the end of the log.
    fn parse_next_window(&mut self) -> Result<Vec<ParsedLine>> {
        if self.found.ends_torn {
            return Ok(Vec::new());
        }
        let first = self.state.size();
        let mut lines = window::next_window(&mut self.lines)?;

        // Past the checkpoint, a torn line is an unfinished write, and ends the log. Below it, a torn line is
        // damage, and is judged like any other.
        let unfinished =
            (first..).zip(&lines).position(|(index, line)| index >= self.signed_size && line.is_torn());
        if let Some(position) = unfinished {
            lines.truncate(position);
            self.found.ends_torn = true;
        }

        let objects = self.objects;
        let is_judging = self.found.problem.is_none();
        let parsed = lines.into_par_iter().enumerate().map(|(position, line)| {
            let index = first + position as u64;
            let logged = if is_judging { Some(parse(objects, index, &line)) } else { None };
            ParsedLine { leaf: LeafHash::of(&line.bytes), logged, line }
        });
        Ok(parsed.collect())
    }

    /// Adds each line to the tree, and holds it against the rules until one is bad.
    fn judge(&mut self, lines: Vec<ParsedLine>) -> Result<JudgedWindow> {
        let first = self.state.size();
        let mut signers = Vec::with_capacity(lines.len());
        for (index, parsed) in (first..).zip(&lines) {
            if self.found.problem.is_none()
                && let Some(logged) = &parsed.logged
            {
                let checked = match logged {
                    Ok(logged) => self.check_rules(logged, &mut signers)?.map(|()| logged),
                    Err(error) => Err(error.clone()),
                };
                match checked {
                    Ok(logged) if index < self.signed_size => (self.visit)(logged)?,
                    // An event past the checkpoint is not in the log yet.
                    Ok(_) => {}
                    Err(error) => self.found.problem = Some(Problem::at(index, &parsed.line.place, error)),
                }
            }
            self.state.push(parsed.leaf, &parsed.line, self.signed_size);
        }
        self.state.settle()?;
        Ok(JudgedWindow { first, lines, signers })
    }

    /// Checks the next event against the rules, and adds the key that must have signed it to `signers`. The inner
    /// error is the event's fault.
    fn check_rules(&mut self, logged: &Logged, signers: &mut Vec<PublicKey>) -> Result<Result<()>> {
        match self.state.check(self.rules, logged)? {
            Ok(key) => {
                signers.push(key);
                Ok(Ok(()))
            }
            Err(fault) => {
                // An edited event may well break a rule, but its signature is the better clue, so that is checked too.
                if let Some(member) = self.rules.member(self.state.rule_state(), logged.event().keyid)? {
                    signers.push(member.key);
                }
                Ok(Err(fault))
            }
        }
    }
}

impl JudgedWindow {
    /// Returns the problem of the first line that its signer did not sign.
    fn into_forgery(self) -> Option<Problem> {
        let mut signed = Vec::with_capacity(self.signers.len());
        for (parsed, signer) in self.lines.iter().zip(self.signers) {
            let Some(Ok(logged)) = &parsed.logged else { break };
            signed.push((logged.entry(), signer));
        }
        let position = window::find_forgery(&signed)?;
        let index = self.first + position as u64;
        Some(Problem::at(index, &self.lines[position].line.place, damage::forged(index)))
    }
}

fn parse(objects: &Objects, index: u64, line: &Line) -> Result<Logged> {
    if line.is_torn() {
        return Err(EventFault::Torn.of_event(index));
    }
    ledger::read(index, &line.bytes, objects)
}
