//! Checks every line of a log: its form, its place under the rules, and its signature.

use ledger_schema::{
    PublicKey,
    merkle::{LeafHash, Tree, TreeHead},
};
use rayon::prelude::*;
use stagelog_replay::Logged;

use super::Problem;
use crate::{
    base::error::{Error, Result},
    store::{
        ledger,
        ledger::{
            Keyring, Line, REPAIR,
            damage::{broken_rule, forged},
            window::{find_forgery, next_window},
        },
        objects::Objects,
    },
};

pub struct Read {
    /// Over all whole lines, good or bad.
    pub tree: Tree,
    /// The first bad event. What follows one is hashed, but not judged: it would be its echo.
    pub problem: Option<Problem>,
    /// An unfinished write follows the whole lines.
    pub torn: bool,
}

/// A line, as far as it can be judged alone.
struct Parsed {
    line: Line,
    leaf: LeafHash,
    /// Absent past a bad event.
    logged: Option<Result<Logged>>,
}

/// Lines that have met the rules, with the signer of each up to the first that broke one.
#[derive(Default)]
struct Judged {
    first: u64,
    window: Vec<Parsed>,
    signers: Vec<PublicKey>,
}

pub fn check(
    objects: &Objects,
    keyring: &mut Keyring,
    mut lines: impl Iterator<Item = Result<Line>>,
    signed: Option<TreeHead>,
    mut visit: impl FnMut(&Logged) -> Result<()>,
) -> Result<Read> {
    let signed_size = signed.map_or(0, |head| head.size);
    let mut read = Read { tree: Tree::default(), problem: None, torn: false };
    let (mut window, mut judged) = (read.next(objects, &mut lines, signed_size)?, Judged::default());
    while !(window.is_empty() && judged.window.is_empty()) {
        // Rules and reading go line by line, so the other cores check the last window's signatures meanwhile.
        let (mut forgery, last) = (None, judged);
        (judged, window) = rayon::in_place_scope(|scope| {
            scope.spawn(|_| forgery = last.into_forgery());
            let judged = read.judge(window, keyring, |logged| {
                if logged.index() < signed_size { visit(logged) } else { Ok(()) }
            })?;
            Ok::<_, Error>((judged, read.next(objects, &mut lines, signed_size)?))
        })?;
        if forgery.is_some() {
            (read.problem, judged.signers) = (forgery, Vec::new());
        }
    }
    Ok(read)
}

impl Read {
    fn next(
        &mut self,
        objects: &Objects,
        lines: &mut impl Iterator<Item = Result<Line>>,
        signed_size: u64,
    ) -> Result<Vec<Parsed>> {
        let (first, mut window) =
            (self.tree.size(), if self.torn { Vec::new() } else { next_window(lines)? });
        // Below the checkpoint, a torn line is damage, and is judged like any other.
        if let Some(torn) =
            (first..).zip(&window).position(|(index, line)| index >= signed_size && line.is_torn())
        {
            window.truncate(torn);
            self.torn = true;
        }
        let judging = self.problem.is_none();
        let parse = |(at, line): (usize, Line)| Parsed {
            leaf: LeafHash::of(&line.bytes),
            logged: judging.then(|| parse(objects, first + at as u64, &line)),
            line,
        };
        Ok(window.into_par_iter().enumerate().map(parse).collect())
    }

    fn judge(
        &mut self,
        window: Vec<Parsed>,
        keyring: &mut Keyring,
        mut visit: impl FnMut(&Logged) -> Result<()>,
    ) -> Result<Judged> {
        let (first, mut signers) = (self.tree.size(), Vec::with_capacity(window.len()));
        for (index, Parsed { line, leaf, logged }) in (first..).zip(&window) {
            if let (None, Some(logged)) = (&self.problem, logged) {
                let checked = logged.as_ref().map_err(Error::clone).and_then(|logged| {
                    let key = keyring.rules.check(&mut keyring.store, logged, |head| self.tree.extends(head));
                    // An edited event may well break a rule, but its signature is the better clue.
                    signers.extend(
                        key.as_ref()
                            .ok()
                            .copied()
                            .or_else(|| Some(keyring.member(logged.event().keyid)?.key)),
                    );
                    key.map(|_| logged).map_err(|violation| broken_rule(index, violation))
                });
                match checked {
                    Ok(logged) => visit(logged)?,
                    Err(error) => self.problem = Some(Problem::at(index, &line.place, error)),
                }
            }
            self.tree.push(*leaf);
        }
        Ok(Judged { first, window, signers })
    }
}

impl Judged {
    fn into_forgery(self) -> Option<Problem> {
        let entries =
            self.window.iter().map_while(|parsed| Some(parsed.logged.as_ref()?.as_ref().ok()?.entry()));
        let at = find_forgery(&Vec::from_iter(entries.zip(self.signers)))?;
        let index = self.first + at as u64;
        Some(Problem::at(index, &self.window[at].line.place, forged(index)))
    }
}

fn parse(objects: &Objects, index: u64, line: &Line) -> Result<Logged> {
    if line.is_torn() {
        return Err(Error::damaged(format!("event {index} is cut short or overwritten")).old_hint(REPAIR));
    }
    ledger::read(index, &line.bytes, objects)
}
