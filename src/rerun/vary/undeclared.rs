//! Finds the files that a stage needs and did not declare, by lending it the project's.

use std::fs;

use ledger_schema::StagePath;

use super::{
    FoundCause,
    lab::{Lab, Sample},
};
use crate::{
    base::{error::Result, text},
    host::runners::trace::Traced,
    kinds::command,
    rerun::{
        clues,
        trial::{Conditions, PlacedScan},
    },
    stage::is_private,
    store::objects::{Scanner, Selection},
};

pub const CAUSE: &str = "undeclared-input";
/// Files are lent in rounds, because each import that is found may have imports of its own.
const MOST_ROUNDS: usize = 12;
/// These two limits hold for the files that are lent on a mere guess.
const MOST_NEIGHBOURS: usize = 200;
const LARGEST_NEIGHBOUR_BYTES: u64 = 16 << 20;

/// What a stage seems to miss.
pub enum MissingInputs {
    /// The stage uses these files when they are lent. Whether they change its outputs is still to be tested.
    Lendable(Vec<PlacedScan>),
    /// The stage fails, and looks for files that may hold secrets. Those are named, and never lent.
    Withheld(Box<FoundCause>),
}

/// `first` and `traced` are two reruns with nothing changed.
pub fn seek(lab: &Lab<'_>, first: &Sample, traced: &Sample) -> Result<Option<MissingInputs>> {
    let run = lab.trials.run;
    // A stranger's command could name any file of the user's.
    if !lab.trials.replayer.trusts(run) || !command::is(run.spec()) {
        return Ok(None);
    }
    let mut lent = Conditions { traced: true, ..Conditions::default() };
    let cured = match lend_in_rounds(lab, traced, &mut lent)? {
        Some(sample) if !sample.has_failed() => sample,
        _ if first.has_failed() => return Ok(withheld(traced)),
        _ => return Ok(None),
    };

    // If the output is the recorded one and no lent file was opened, it was their names that counted.
    let was_any_used = lent.supplies.iter().any(|supply| was_used(supply.path(), &cured.traced));
    if was_any_used || !lab.is_as_recorded(&cured) {
        lent.supplies.retain(|supply| was_used(supply.path(), &cured.traced));
    }
    if lent.supplies.is_empty() {
        return Ok(None);
    }
    Ok(Some(MissingInputs::Lendable(lent.supplies)))
}

/// Blames the lent `supplies`, which were found to change the outputs. `without` and `with` are reruns that show how.
pub fn cause(lab: &Lab<'_>, supplies: &[PlacedScan], without: &Sample, with: &Sample) -> FoundCause {
    let outcome = if lab.is_as_recorded(with) {
        "gives the recorded output"
    } else if without.has_failed() {
        "succeeds"
    } else {
        "gives another output"
    };
    let paths: Vec<_> = supplies.iter().map(PlacedScan::path).collect();
    let evidence = format!("with the project's {}, the rerun {outcome}", text::some_of(&paths, 10));
    let quoted: Vec<_> = paths.iter().map(|path| format!("{:?}", path.as_str())).collect();
    let pin = format!("add {} to `in`, or use `record --trace`", text::some_of(&quoted, 10));
    // To lend the files is to try the pin.
    FoundCause { pin_tried: true, ..FoundCause::of_divergence(CAUSE, &evidence, &pin) }
}

/// Adds to `lent` what each rerun missed, and reruns, until nothing more is missed. Returns the last rerun, or
/// `None` if there was nothing to lend.
fn lend_in_rounds(lab: &Lab<'_>, traced: &Sample, lent: &mut Conditions) -> Result<Option<Sample>> {
    let selection = Selection::excluding(&["__pycache__".to_owned()])?.skipping_virtualenvs();
    let mut latest = None;
    for _ in 0..MOST_ROUNDS {
        let sample = latest.as_ref().unwrap_or(traced);
        let wanted = next_to_lend(lab, sample, &lent.supplies);
        if wanted.is_empty() || lab.is_as_recorded(sample) {
            break;
        }
        for path in wanted {
            let place = lab.trials.replayer.live.locate(&path);
            if let Ok(Some(scan)) = Scanner::new(&selection).scan(&path, &place) {
                lent.supplies.push(PlacedScan { scan, place });
            }
        }
        latest = Some(lab.sample(lent)?);
    }
    Ok(latest)
}

/// Returns the files that a rerun is known to have missed, or if there are none, those that it may have missed.
fn next_to_lend(lab: &Lab<'_>, sample: &Sample, already_lent: &[PlacedScan]) -> Vec<StagePath> {
    let may_lend =
        |path: &StagePath| !is_private(path) && !already_lent.iter().any(|lent| lent.path().contains(path));
    let missed: Vec<_> = sample.missed.iter().filter(|path| may_lend(path)).cloned().collect();
    if !missed.is_empty() {
        return missed;
    }

    // A glob or an optional import misses a file in silence, but it lists the file's folder.
    let live = lab.trials.replayer.live;
    let mut neighbours = Vec::new();
    for folder in listed_folders(&sample.traced) {
        let Ok(entries) = fs::read_dir(live.locate(&folder)) else { continue };
        for entry in entries.flatten().filter(is_small_file_or_package) {
            let name = entry.file_name();
            let Some(name) = name.to_str() else { continue };
            let Ok(path) = folder.join(name) else { continue };
            if may_lend(&path) && clues::is_missed(lab.trials.run, live, &path) {
                neighbours.push(path);
            }
            if neighbours.len() == MOST_NEIGHBOURS {
                return neighbours;
            }
        }
    }
    neighbours
}

/// Returns the folders of the project whose entries a rerun read.
fn listed_folders(traced: &Traced) -> Vec<StagePath> {
    let mut folders = Vec::new();
    for (path, used) in &traced.uses {
        if used.was_folder
            && used.read
            && let Ok(folder) = StagePath::project().join(path)
            && folder.is_inside()
        {
            folders.push(folder);
        }
    }
    folders
}

fn is_small_file_or_package(entry: &fs::DirEntry) -> bool {
    let is_small_file =
        entry.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_NEIGHBOUR_BYTES);
    is_small_file || entry.path().join("__init__.py").exists()
}

/// Says whether a rerun used what was lent at `lent`, or anything below it. With no trace, it may have.
fn was_used(lent: &StagePath, traced: &Traced) -> bool {
    if traced.uses.is_empty() {
        return true;
    }
    // The uses are sorted by path, so all that start with the lent path lie together.
    for (path, used) in traced.uses.range(lent.to_string()..) {
        if !path.starts_with(lent.as_str()) {
            break;
        }
        let is_inside = path.parse().is_ok_and(|path| lent.contains(&path));
        if is_inside && used.before.is_some() && !used.replaced {
            return true;
        }
    }
    false
}

/// Blames the files that a failed rerun missed and that may hold secrets. Those are named, and never lent.
fn withheld(sample: &Sample) -> Option<MissingInputs> {
    let private: Vec<_> = sample.missed.iter().filter(|path| is_private(path)).collect();
    if !sample.has_failed() || private.is_empty() {
        return None;
    }
    let evidence = format!(
        "the rerun fails without {}, which may hold secrets and so was not lent",
        text::some_of(&private, 10)
    );
    let pin = "add it to `in` if it is data, or else pass its values as `secrets`";
    Some(MissingInputs::Withheld(Box::new(FoundCause::of_divergence(CAUSE, &evidence, pin))))
}
