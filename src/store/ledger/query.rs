//! Finding events by run, stage and kind.

use std::collections::{BTreeSet, HashMap};

use ledger_schema::{
    Body, Event, RunId, StageName,
    body::{SlurmJob, StageStarted},
    merkle::LeafHash,
};
use stagelog_replay::Logged;

use super::{Ledger, Locked, index::BLOCK};
use crate::base::error::{Error, Result};

/// How many blocks are read under one hold of the lock.
const PAGE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field {
    Run,
    Stage,
    Kind,
}

/// A value that one of an event's fields has.
#[derive(PartialEq)]
pub(super) struct Term {
    pub field: Field,
    pub text: String,
}

impl Term {
    fn new(field: Field, text: impl ToString) -> Self {
        Self { field, text: text.to_string() }
    }

    pub fn all_of(event: &Event) -> impl Iterator<Item = Self> {
        let stage = event.stage.as_ref().map(|stage| Self::new(Field::Stage, stage));
        [Self::new(Field::Run, event.run), Self::new(Field::Kind, &event.kind)].into_iter().chain(stage)
    }
}

/// What events must have to be listed, as the user typed it.
#[derive(Default)]
pub struct Filter<'a> {
    pub run: Option<&'a str>,
    pub stage: Option<&'a str>,
    pub kind: Option<&'a str>,
}

impl Ledger {
    /// `runs` are all whose ids begin with `start`.
    pub fn one_run(start: &str, runs: Vec<RunId>) -> Result<RunId> {
        match runs[..] {
            [run] => Ok(run),
            [] => Err(Error::bad_input(format!("the ledger has no run {start:?}"))
                .old_hint("`stagelog log` shows each event's run")),
            _ => Err(Error::bad_input(format!("{} runs start with {start:?}", runs.len()))
                .old_hint("give more of the id")),
        }
    }

    /// Each run of a stage, the oldest first, with the Slurm job that it was part of.
    pub fn slurm_jobs(&self, stage: &StageName) -> Result<Vec<(RunId, Option<SlurmJob>)>> {
        let job = |logged: &Logged| match logged.witnessed()? {
            Body::StageStarted(started) => Some((logged.event().run, started.environment.slurm.clone())),
            _ => None,
        };
        let (mut runs, filter) =
            (Vec::new(), Filter { stage: Some(stage.as_str()), kind: Some(StageStarted::KIND), run: None });
        self.find(&filter, |page| runs.extend(page.iter().filter_map(job))).map(|()| runs)
    }

    /// Gives `each` the matching events in order, a page at a time and never under the lock, so
    /// that a slow reader holds up no writer.
    pub fn find(&self, filter: &Filter<'_>, mut each: impl FnMut(Vec<Logged>)) -> Result<()> {
        let page = |locked: &Locked<'_>, terms: &[Term], blocks: &[u64], size: u64| {
            let mut page = Vec::new();
            for indices in blocks.iter().map(|block| block * BLOCK..size.min((block + 1) * BLOCK)) {
                for index in indices {
                    let logged = locked.event(index)?;
                    if terms.iter().all(|term| Term::all_of(logged.event()).any(|own| own == *term)) {
                        page.push(logged);
                    }
                }
            }
            Ok(page)
        };
        let (terms, blocks, size, first) = self.locked(|locked| {
            let (terms, blocks) = locked.plan(filter)?;
            let first = page(locked, &terms, &blocks[..blocks.len().min(PAGE)], locked.size())?;
            Ok((terms, blocks, locked.size(), first))
        })?;
        each(first);
        for blocks in blocks.chunks(PAGE).skip(1) {
            each(self.locked(|locked| page(locked, &terms, blocks, size))?);
        }
        Ok(())
    }
}

impl Locked<'_> {
    /// The terms that a filter means, and the blocks that have them all.
    fn plan(&self, filter: &Filter<'_>) -> Result<(Vec<Term>, Vec<u64>)> {
        let run = filter.run.map(|start| self.run(start)).transpose()?.map(|run| run.to_string());
        let terms = [(Field::Run, run.as_deref()), (Field::Stage, filter.stage), (Field::Kind, filter.kind)]
            .map(|(field, text)| text.map(|text| Term::new(field, text)));
        let terms: Vec<_> = terms.into_iter().flatten().collect();

        let mut blocks: BTreeSet<_> = (0..self.size().div_ceil(BLOCK)).collect();
        for term in &terms {
            let found = self.index.terms(&Term::new(term.field, format!("{}\0", term.text)))?;
            let found: BTreeSet<_> = found.into_iter().map(|(_, block)| block).collect();
            if found.is_empty() && !(term.field == Field::Kind && Body::KINDS.contains(&term.text.as_str())) {
                return Err(self.unknown(term)?);
            }
            blocks = &blocks & &found;
        }
        Ok((terms, blocks.into_iter().collect()))
    }

    /// The leaves of these runs' events, among others, with their indices.
    pub(super) fn leaves_of(&self, runs: BTreeSet<RunId>) -> Result<HashMap<LeafHash, u64>> {
        let terms = runs.iter().map(|run| self.index.terms(&Term::new(Field::Run, run)));
        let blocks: BTreeSet<_> =
            terms.collect::<Result<Vec<_>>>()?.into_iter().flatten().map(|(_, block)| block).collect();
        let indices =
            blocks.into_iter().flat_map(|block| block * BLOCK..self.size().min((block + 1) * BLOCK));
        indices.map(|index| Ok((LeafHash::of(&self.index.line(index)?), index))).collect()
    }

    /// The one run whose id starts with `start`.
    pub fn run(&self, start: &str) -> Result<RunId> {
        let runs = self.values(&Term::new(Field::Run, start))?;
        Ledger::one_run(start, runs.iter().map(|run| run.parse()).collect::<Result<_, _>>()?)
    }

    fn values(&self, start: &Term) -> Result<BTreeSet<String>> {
        Ok(self.index.terms(start)?.into_iter().map(|(text, _)| text).collect())
    }

    /// A mistyped filter matches nothing, which must not look like an answer.
    fn unknown(&self, term: &Term) -> Result<Error> {
        let mut known = self.values(&Term::new(term.field, ""))?;
        let what = if term.field == Field::Kind { "event of the kind" } else { "stage" };
        known.extend(Body::KINDS.iter().filter(|_| term.field == Field::Kind).map(|&kind| kind.to_owned()));
        Ok(Error::bad_input(format!("the ledger has no {what} {:?}", term.text)).suggest(&term.text, known))
    }
}
