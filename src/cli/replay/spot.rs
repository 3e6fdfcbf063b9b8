//! The flags of `replay` that choose which steps of a training are rerun.

use std::{num::NonZeroUsize, ops::Range};

use stagelog_replay::history::Success;

use super::error::ReplayUsageError;
use crate::{
    base::{error::Result, notice, os},
    rerun::SpotCheck,
};

#[derive(clap::Args)]
pub struct SpotArgs {
    /// Rerun only the spans that have these steps, each from its kept state, with the run's start and end. B is left out
    #[arg(long, value_name = "A..B", value_parser = parse_range, conflicts_with_all = ["sample", "chain", "vary", "to_end"])]
    steps: Option<Range<u64>>,
    /// Rerun only this many spans, drawn at random, with the run's start and end
    #[arg(long, value_name = "K", conflicts_with_all = ["chain", "vary", "to_end"])]
    sample: Option<NonZeroUsize>,
    /// Draw the sample from this text, which the run's signer must not have known [default: a random one]
    #[arg(long, value_name = "S", requires = "sample", allow_negative_numbers = true)]
    seed: Option<String>,
    /// Go on after the first step that differs, and compare the outputs too
    #[arg(long)]
    pub to_end: bool,
}

impl SpotArgs {
    /// Returns the spot check that the flags ask of `runs`, if they ask for one.
    pub fn check_of(&self, runs: &[Success]) -> Result<Option<SpotCheck>> {
        let check = match (&self.steps, self.sample) {
            (Some(range), _) => SpotCheck::Steps(range.clone()),
            (None, Some(count)) => {
                let seed = self.seed.clone().unwrap_or_else(|| u64::from_le_bytes(os::random()).to_string());
                SpotCheck::Sample { count: count.get(), seed, seed_was_given: self.seed.is_some() }
            }
            (None, None) => return Ok(None),
        };
        let unwatched = runs.iter().filter(|run| run.spec().steps.is_none()).count();
        if unwatched > 0 && unwatched == runs.len() {
            return Err(ReplayUsageError::NothingWatched.into());
        }
        if unwatched > 0 {
            notice::note("the stages whose steps were not watched are replayed whole");
        }
        Ok(Some(check))
    }
}

fn parse_range(text: &str) -> Result<Range<u64>, &'static str> {
    const FORM: &str = "write two numbers of steps, as in 700..800";
    let (first, end) = text.split_once("..").ok_or(FORM)?;
    let range = first.trim().parse().map_err(|_| FORM)?..end.trim().parse().map_err(|_| FORM)?;
    if range.is_empty() {
        return Err("the second number is left out of the steps, so it must be the greater");
    }
    Ok(range)
}
