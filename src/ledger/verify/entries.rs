//! Checks every line of a log: its form, its place under the rules, and its signature.

use ledger_schema::{
    Entry, PublicKey, first_forgery,
    merkle::{LeafHash, Tree, TreeHead},
};
use rayon::prelude::*;
use stagelog_replay::Logged;

use super::{Problem, broken_rule, forged};
use crate::{
    error::{Error, Result},
    ledger::{self, Keyring, Line, REPAIR},
    objects::Objects,
    os,
};

/// Lines in memory at once.
const WINDOW: usize = 8192;
const WINDOW_BYTES: usize = 16 << 20;
/// Signatures in one batch. Larger ones gain little, and spread worse over the cores.
const BATCH: usize = 1024;

pub struct Read {
    /// Over all whole lines, good or bad.
    pub tree: Tree,
    /// The first bad event. What follows one is hashed, but not judged: it would be its echo.
    pub problem: Option<Problem>,
    /// An unfinished write follows the whole lines.
    pub torn: bool,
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
    while !read.torn {
        let first = read.tree.size();
        let mut window = next_window(&mut lines)?;
        // Below the checkpoint, a torn line is damage, and is judged like any other.
        if let Some(torn) =
            (first..).zip(&window).position(|(index, line)| index >= signed_size && line.is_torn())
        {
            window.truncate(torn);
            read.torn = true;
        }
        if window.is_empty() {
            break;
        }
        let judging = read.problem.is_none();
        let parse = |(at, line): (usize, &Line)| {
            (LeafHash::of(&line.bytes), judging.then(|| parse(objects, first + at as u64, line)))
        };
        let parsed: Vec<_> = window.par_iter().enumerate().map(parse).collect();

        let mut unverified = Vec::new();
        for (line, (leaf, logged)) in window.iter().zip(&parsed) {
            let index = read.tree.size();
            if let (None, Some(logged)) = (&read.problem, logged) {
                let checked = logged.as_ref().map_err(Error::clone).and_then(|logged| {
                    // An edited event may well break a rule, but its signature is the better clue.
                    let key = keyring.rules.check(&mut keyring.store, logged, |head| read.tree.extends(head));
                    let signer = key
                        .as_ref()
                        .ok()
                        .copied()
                        .or_else(|| Some(keyring.member(logged.event().keyid)?.key));
                    unverified.extend(signer.map(|key| (logged.entry(), key)));
                    key.map(|_| logged).map_err(|violation| broken_rule(index, violation))
                });
                match checked {
                    Ok(logged) if index < signed_size => visit(logged)?,
                    Ok(_) => {}
                    Err(error) => read.problem = Some(Problem::at(index, &line.place, error)),
                }
            }
            read.tree.push(*leaf);
        }
        if let Some(at) = find_forgery(&unverified) {
            let index = first + at as u64;
            read.problem = Some(Problem::at(index, &window[at].place, forged(index)));
        }
    }
    Ok(read)
}

/// A detached body is held in memory with its event, so a window has few.
pub fn next_window(lines: &mut impl Iterator<Item = Result<Line>>) -> Result<Vec<Line>> {
    let (mut window, mut detached, mut bytes) = (Vec::new(), 0, 0);
    let finder = memchr::memmem::Finder::new(r#""detached":true"#);
    while window.len() < WINDOW
        && bytes < WINDOW_BYTES
        && detached < 4
        && let Some(line) = lines.next().transpose()?
    {
        detached += usize::from(finder.find(&line.bytes).is_some());
        bytes += line.bytes.len();
        window.push(line);
    }
    Ok(window)
}

fn parse(objects: &Objects, index: u64, line: &Line) -> Result<Logged> {
    if line.is_torn() {
        return Err(Error::damaged(format!("event {index} is cut short or overwritten")).hint(REPAIR));
    }
    ledger::read(index, &line.bytes, objects)
}

pub fn find_forgery(entries: &[(&Entry, PublicKey)]) -> Option<usize> {
    let batches = entries.par_chunks(BATCH).enumerate();
    batches.filter_map(|(number, batch)| Some(number * BATCH + first_forgery(batch, os::random())?)).min()
}
