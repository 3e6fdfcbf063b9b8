use std::{os::unix::fs::FileTypeExt as _, path::Path};

use ledger_schema::{
    Artifact, Digest, StagePath,
    body::{Contract, Verdict},
};
use serde_json::json;

use super::{CommonOptions, diff_runs, terminal};
use crate::{
    audit::audited,
    base::{
        error::{Error, Exit, Result},
        notice,
    },
    formats::{
        diff,
        diff::{Comparison, Side, Terms, advice},
    },
    pipeline::contract,
    stage::sides,
    store::{
        ledger::Ledger,
        objects::{DigestPrefix, Scanner, Selection},
    },
    views::tone::Tone,
};

const SHOWN: usize = 40;

/// Show where two files, folders, stored objects or runs differ
///
/// It reads tensors (safetensors, .npy, .npz, .pt, ONNX), archives (tar, gzip, zip), JSON, CSV and text, and
/// gives the strongest verdict that holds. It exits 0 if that fulfils the contract, and otherwise 1.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog diff a.safetensors b.safetensors --compare rtol=1e-5\n  stagelog diff 9543d0793f06 model.pt\n  stagelog diff --runs 3f2a 9c1e"
)]
pub struct DiffArgs {
    /// A file, a folder, or the start of a stored object's digest
    #[arg(value_name = "A")]
    first: String,
    /// Another
    #[arg(value_name = "B")]
    second: String,
    /// What must hold: bytes (the default), content, or limits such as rtol=1e-5,atol=1e-8,ulp=4
    #[arg(long, value_name = "CONTRACT", value_parser = contract::parse_contract)]
    compare: Option<Contract>,
    /// A JSON value that is no part of the content, such as /run/started; * stands for any key or index
    #[arg(long, value_name = "POINTER", value_parser = contract::parse_pointer)]
    volatile: Vec<String>,
    /// A pattern for what does not count as part of a folder
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// A and B start the ids of two runs: set the first causes of their difference apart from the effects
    #[arg(long, conflicts_with_all = ["compare", "volatile", "exclude"])]
    runs: bool,
}

impl DiffArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        if self.runs {
            return diff_runs::execute([&self.first, &self.second], common);
        }
        let wording = contract::Wording { compare: self.compare, volatile: self.volatile.clone() };
        let terms = Terms {
            contract: wording.contract(Contract::Bytes).map_err(Error::bad_input)?,
            volatile: &self.volatile,
        };
        if terms.contract != Contract::Bytes && !terms.contract.looks_inside() {
            return Err(Error::bad_input(format!(
                "only a replay can judge by the contract {}",
                terms.contract
            ))
            .old_hint("use bytes, content, or limits"));
        }
        if !self.exclude.is_empty()
            && ![&self.first, &self.second].iter().all(|side| Path::new(side).is_dir())
        {
            return Err(
                Error::bad_input("--exclude needs two folders").old_hint("unpack or restore the other one")
            );
        }
        let ((a, a_name), (b, b_name)) = (self.side(&self.first, common)?, self.side(&self.second, common)?);
        let name = [&a_name, &b_name].into_iter().find(|name| diff::names_format(name)).unwrap_or(&a_name);
        let found = diff::compare(&a, &b, name, terms).map_err(|error| match error.exit {
            Exit::BadInput => error.at(format_args!("{} or {}", self.first, self.second)),
            _ => error,
        })?;

        let holds = terms.contract.accepts(found.verdict);
        let suggestion = advice::loosening(&found, terms);
        if common.json {
            let Comparison { verdict, differences, unlisted, doubts, .. } = &found;
            terminal::json(&json!({
                "ok": holds, "verdict": verdict, "differences": differences, "unlisted": unlisted,
                "distance": found.distance(), "suggestion": suggestion, "notes": doubts,
            }));
        } else {
            print(&found, &self.first, &self.second);
            found.doubts.iter().for_each(notice::warn);
            suggestion.iter().for_each(|keys| notice::note(format_args!("they would pass with {keys}")));
        }
        Ok(if holds { Exit::Success } else { Exit::Failed })
    }

    /// With a name, from which a table can be told.
    fn side(&self, typed: &str, common: &CommonOptions) -> Result<(Side, String)> {
        let place = Path::new(typed);
        if place.is_file() {
            std::fs::File::open(place)
                .map_err(|error| Error::bad_input(format!("cannot read {typed}: {error}")))?;
            return Ok((Side::named(place), typed.to_owned()));
        }
        if place.metadata().is_ok_and(|found| found.file_type().is_fifo()) {
            return Ok((Side::piped(place)?, typed.to_owned()));
        }
        if place.exists() && !place.is_dir() {
            return Err(Error::bad_input(format!("{typed} is a device or a socket"))
                .old_hint("name a file, a folder or a pipe"));
        }
        if let Some(scan) =
            Scanner::new(&Selection::excluding(&self.exclude)?).scan(&StagePath::project(), place)?
        {
            return Ok((sides::scanned(&scan, place), typed.to_owned()));
        }
        let absent = || {
            Error::bad_input(format!("there is no file or folder {typed}"))
                .old_hint("name one, or give at least 6 digits of a stored object's digest")
        };
        let prefix = DigestPrefix::parse(typed).ok_or_else(absent)?;
        let ledger = common.open().map_err(|_| absent())?;
        let object = ledger.objects().by_prefix(&prefix).map_err(|error| {
            match ledger.locked(|locked| locked.run(typed)) {
                Ok(_) => error.old_hint("that is the id of a run; pass --runs"),
                Err(_) => error,
            }
        })?;
        Ok((
            sides::stored(&Artifact::new(StagePath::project(), object), ledger.objects())?,
            recorded_name(&ledger, object.digest)?,
        ))
    }
}

/// The path under which the store's object was recorded.
fn recorded_name(ledger: &Ledger, digest: Digest) -> Result<String> {
    let (_, lineage) = audited::lineage(ledger, None)?;
    let artifacts = lineage
        .steps()
        .iter()
        .flat_map(|step| step.run.finished.outputs.iter().chain(&step.run.started.inputs));
    Ok(artifacts
        .flat_map(|artifact| lineage.parts(artifact))
        .find(|(_, own)| *own == digest)
        .map(|(path, _)| path)
        .unwrap_or_default())
}

fn print(found: &Comparison, first: &str, second: &str) {
    terminal::verdict(Tone::of(found.verdict), found.verdict, 0, format_args!("{first} and {second}"));
    for difference in found.differences.iter().take(SHOWN) {
        let weight = match difference.verdict {
            verdict if verdict == found.verdict => "",
            Verdict::SameContent => " (not content)",
            _ => " (within tolerance)",
        };
        terminal::line(format_args!("  {difference}{weight}"));
    }
    if let more @ 1.. = found.differences.len().saturating_sub(SHOWN) as u64 + found.unlisted {
        terminal::line(format_args!("  and {more} more; --json lists up to 1000 of each verdict"));
    }
}
