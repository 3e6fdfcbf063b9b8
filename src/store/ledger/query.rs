//! Finds events by run, stage and kind.
//!
//! The index says only which blocks of events have a term. The events of those blocks are then read and filtered.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use ledger_schema::{
    Body, Entry, Event, RunId, StageName,
    body::{SlurmJob, StageStarted},
    merkle::LeafHash,
};
use stagelog_replay::Logged;

use super::{Ledger, Locked, damage, error::EventFilterError, event, index::BLOCK_EVENTS};
use crate::base::error::Result;

/// How many blocks are read under one hold of the lock.
const PAGE_BLOCKS: usize = 512;

/// A field by which events can be found. Its number is part of the keys of the index.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SearchField {
    Run = 0,
    Stage = 1,
    Kind = 2,
}

/// A value that one of an event's fields has.
#[derive(PartialEq)]
pub(super) struct SearchTerm {
    pub field: SearchField,
    pub text: String,
}

impl SearchTerm {
    fn new(field: SearchField, text: impl ToString) -> Self {
        Self { field, text: text.to_string() }
    }

    pub fn all_of(event: &Event) -> impl Iterator<Item = Self> {
        let run = Self::new(SearchField::Run, event.run);
        let kind = Self::new(SearchField::Kind, &event.kind);
        let stage = event.stage.as_ref().map(|stage| Self::new(SearchField::Stage, stage));
        [run, kind].into_iter().chain(stage)
    }

    fn is_in(&self, event: &Event) -> bool {
        Self::all_of(event).any(|term| term == *self)
    }

    /// A built-in kind is no slip, even in a ledger that has no such event.
    fn is_built_in_kind(&self) -> bool {
        self.field == SearchField::Kind && Body::KINDS.contains(&self.text.as_str())
    }
}

/// What events must have to be listed, as the user typed it.
#[derive(Default)]
pub struct Filter<'a> {
    /// The start of a run's id.
    pub run: Option<&'a str>,
    pub stage: Option<&'a str>,
    pub kind: Option<&'a str>,
}

/// Where to look for the events that a filter means.
struct EventSearch {
    terms: Vec<SearchTerm>,
    /// The blocks that have all the terms, in order.
    blocks: Vec<u64>,
    /// The size of the log when the search began. Later events are left out.
    log_size: u64,
}

impl Ledger {
    /// Returns the only one of `runs`, which are all whose ids begin with `start`.
    pub fn one_run(start: &str, runs: Vec<RunId>) -> Result<RunId> {
        match runs[..] {
            [run] => Ok(run),
            [] => Err(EventFilterError::NoRun { start: start.to_owned() }.into()),
            _ => Err(EventFilterError::AmbiguousRun { start: start.to_owned(), runs: runs.len() }.into()),
        }
    }

    /// Returns each run of a stage, the oldest first, with the Slurm job that it was part of.
    pub fn slurm_jobs(&self, stage: &StageName) -> Result<Vec<(RunId, Option<SlurmJob>)>> {
        let filter = Filter { stage: Some(stage.as_str()), kind: Some(StageStarted::KIND), run: None };
        let mut runs = Vec::new();
        self.find(&filter, |page| {
            for logged in page {
                if let Some(Body::StageStarted(started)) = logged.witnessed() {
                    runs.push((logged.event().run, started.environment.slurm.clone()));
                }
            }
        })?;
        Ok(runs)
    }

    /// Gives `each` the matching events in order, a page at a time. It is never called under the lock, so that a
    /// slow reader holds up no writer.
    pub fn find(&self, filter: &Filter<'_>, mut each: impl FnMut(Vec<Logged>)) -> Result<()> {
        // Most searches have one page, and so take the lock only once.
        let (search, first_page) = self.locked(|locked| {
            let search = locked.plan(filter)?;
            let blocks = search.blocks.chunks(PAGE_BLOCKS).next().unwrap_or_default();
            let page = locked.page(&search, blocks)?;
            Ok((search, page))
        })?;
        each(first_page);
        for blocks in search.blocks.chunks(PAGE_BLOCKS).skip(1) {
            let page = self.locked(|locked| locked.page(&search, blocks))?;
            each(page);
        }
        Ok(())
    }
}

/// Returns the indices of a block's events, in a log of `log_size` events.
fn indices_of(block: u64, log_size: u64) -> Range<u64> {
    block * BLOCK_EVENTS..log_size.min((block + 1) * BLOCK_EVENTS)
}

impl Locked<'_> {
    fn plan(&self, filter: &Filter<'_>) -> Result<EventSearch> {
        let mut terms = Vec::new();
        if let Some(start) = filter.run {
            terms.push(SearchTerm::new(SearchField::Run, self.run(start)?));
        }
        if let Some(stage) = filter.stage {
            terms.push(SearchTerm::new(SearchField::Stage, stage));
        }
        if let Some(kind) = filter.kind {
            terms.push(SearchTerm::new(SearchField::Kind, kind));
        }

        // A mistyped filter matches nothing, which must not look like an answer.
        for term in &terms {
            if !term.is_built_in_kind() && !self.index.has_term(term)? {
                return Err(self.unknown(term)?.into());
            }
        }
        let blocks = self.blocks_with_all(&terms, 0..self.size().div_ceil(BLOCK_EVENTS))?;
        Ok(EventSearch { terms, blocks, log_size: self.size() })
    }

    /// Returns those blocks in the range `within` that have each of the terms. The rarest term should come first,
    /// since the others are sought only as far as it reaches.
    fn blocks_with_all(&self, terms: &[SearchTerm], within: Range<u64>) -> Result<Vec<u64>> {
        let Some((rarest, others)) = terms.split_first() else { return Ok(within.collect()) };
        let mut blocks = self.index.blocks_with(rarest, within)?;
        for term in others {
            let (Some(&first), Some(&last)) = (blocks.first(), blocks.last()) else { break };
            let with_term = self.index.blocks_with(term, first..last + 1)?;
            blocks.retain(|block| with_term.binary_search(block).is_ok());
        }
        Ok(blocks)
    }

    /// Returns the events about one stage in one run, among those with these `indices`.
    pub fn events_of(&self, run: RunId, stage: &StageName, indices: Range<u64>) -> Result<Vec<Logged>> {
        let terms = vec![SearchTerm::new(SearchField::Stage, stage), SearchTerm::new(SearchField::Run, run)];
        let within = indices.start / BLOCK_EVENTS..indices.end.div_ceil(BLOCK_EVENTS);
        let blocks = self.blocks_with_all(&terms, within)?;
        let search = EventSearch { terms, blocks, log_size: indices.end };
        let mut events = self.page(&search, &search.blocks)?;
        events.retain(|logged| logged.index() >= indices.start);
        Ok(events)
    }

    /// Reads the events of `blocks` that have all the terms of `search`.
    fn page(&self, search: &EventSearch, blocks: &[u64]) -> Result<Vec<Logged>> {
        let mut page = Vec::new();
        for &block in blocks {
            for index in indices_of(block, search.log_size) {
                // The body is parsed only for the events that match.
                let entry =
                    Entry::parse(&self.line(index)?).map_err(|error| damage::unreadable(index, &error))?;
                if search.terms.iter().all(|term| term.is_in(entry.event())) {
                    page.push(event::resolve(index, entry, &self.ledger.objects)?);
                }
            }
        }
        Ok(page)
    }

    /// Returns the index of each event of these runs, by its leaf. Other events of the same blocks are there too.
    pub(super) fn leaves_of(&self, runs: BTreeSet<RunId>) -> Result<HashMap<LeafHash, u64>> {
        let mut blocks = BTreeSet::new();
        for run in runs {
            blocks.extend(self.index.blocks_with(&SearchTerm::new(SearchField::Run, run), 0..u64::MAX)?);
        }
        let mut leaves = HashMap::new();
        for block in blocks {
            for index in indices_of(block, self.size()) {
                leaves.insert(LeafHash::of(&self.index.line(index)?), index);
            }
        }
        Ok(leaves)
    }

    /// Returns the one run whose id starts with `start`.
    pub fn run(&self, start: &str) -> Result<RunId> {
        let mut runs = Vec::new();
        for id in self.index.texts_starting(&SearchTerm::new(SearchField::Run, start))? {
            runs.push(id.parse()?);
        }
        Ledger::one_run(start, runs)
    }

    /// Returns the error for a term that no event has, with the values that its field does have.
    fn unknown(&self, term: &SearchTerm) -> Result<EventFilterError> {
        let typed = term.text.clone();
        let mut known = self.index.texts_starting(&SearchTerm::new(term.field, ""))?;
        if term.field == SearchField::Kind {
            known.extend(Body::KINDS.iter().map(|&kind| kind.to_owned()));
            return Ok(EventFilterError::NoKind { typed, known: known.into_iter().collect() });
        }
        Ok(EventFilterError::NoStage { typed, known: known.into_iter().collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ledger::testing::TestLedger;

    #[test]
    fn a_kind_matches_in_full_and_only_a_built_in_one_may_match_nothing() {
        let test = TestLedger::with_events(4);
        let count = |kind| -> Result<usize> {
            let mut found = 0;
            test.ledger
                .find(&Filter { kind: Some(kind), ..Filter::default() }, |page| found += page.len())?;
            Ok(found)
        };
        assert_eq!(count("x.counted").unwrap(), 3);
        assert_eq!(count(StageStarted::KIND).unwrap(), 0);
        assert!(matches!(count("x.count").unwrap_err().fact(), Some(EventFilterError::NoKind { .. })));
    }
}
