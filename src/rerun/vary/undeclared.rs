//! Finds the files that a stage needs and did not declare, by lending it the project's.

use std::fs;

use ledger_schema::StagePath;

use super::{
    Cause,
    lab::{Lab, Sample},
};
use crate::{
    base::{error::Result, text},
    rerun::{
        clues,
        trial::{Conditions, Kept},
    },
    stage::is_private,
    store::objects::{Scanner, Selection},
};

pub const CAUSE: &str = "undeclared-input";
/// Each import that is found may have imports of its own.
const MOST_ROUNDS: usize = 12;
/// Files that are lent on a mere guess.
const MOST_NEIGHBOURS: usize = 200;
const LARGEST_NEIGHBOUR_BYTES: u64 = 16 << 20;

/// `pair` are two reruns as recorded, the second with a trace. Gives conditions under which nothing is missing.
pub fn seek(lab: &Lab<'_>, pair: &[Sample; 2]) -> Result<Option<(Conditions, Cause)>> {
    let (replayer, run) = (lab.trials.replayer, lab.trials.run);
    // A stranger's command could name any file of the user's.
    if !replayer.trusts(run) || !crate::kinds::command::is(run.spec()) {
        return Ok(None);
    }
    let selection = Selection::excluding(&["__pycache__".to_owned()])?.skipping_virtualenvs();
    let (mut lent, mut latest) = (Conditions { traced: true, ..Conditions::default() }, None::<Sample>);
    for _ in 0..MOST_ROUNDS {
        let sample = latest.as_ref().unwrap_or(&pair[1]);
        let is_new = |path: &StagePath| !lent.supplies.iter().any(|supply| supply.path().contains(path));
        let mut wanted: Vec<_> =
            sample.missed.iter().filter(|path| is_new(path) && !is_private(path)).cloned().collect();
        if wanted.is_empty() {
            wanted = neighbours(lab, sample).filter(is_new).take(MOST_NEIGHBOURS).collect();
        }
        if wanted.is_empty() || lab.is_as_recorded(sample) {
            break;
        }
        for path in wanted {
            let place = replayer.live.locate(&path);
            lent.supplies.extend(
                Scanner::new(&selection).scan(&path, &place).ok().flatten().map(|scan| Kept { scan, place }),
            );
        }
        latest = Some(lab.sample(&lent)?);
    }

    let Some(cured) = latest.filter(|sample| !sample.has_failed()) else { return Ok(withheld(&pair[1])) };
    let uses = &cured.traced.uses;
    let is_used = |supply: &Kept| {
        let below = uses
            .range(supply.path().to_string()..)
            .take_while(|(path, _)| path.starts_with(supply.path().as_str()));
        let mut inside =
            below.filter(|(path, _)| path.parse().is_ok_and(|path| supply.path().contains(&path)));
        uses.is_empty() || inside.any(|(_, used)| used.before.is_some() && !used.replaced)
    };
    // With none of them opened, it was their names that counted.
    if lent.supplies.iter().any(is_used) || !lab.is_as_recorded(&cured) {
        lent.supplies.retain(is_used);
    }
    let outcome = match () {
        () if lent.supplies.is_empty() => return Ok(None),
        () if lab.is_as_recorded(&cured) => "gives the recorded output",
        () if pair.iter().all(Sample::has_failed) => "succeeds",
        () if lab.effect(&pair[0], &pair[1], &[])?.is_none()
            && lab.effect(&pair[1], &cured, &[])?.is_some()
            && lab.effect(&cured, &lab.sample(&lent)?, &[])?.is_none() =>
        {
            "gives another output"
        }
        () => return Ok(None),
    };
    let paths: Vec<_> = lent.supplies.iter().map(Kept::path).collect();
    let evidence = format!("with the project's {}, the rerun {outcome}", text::some_of(&paths, 10));
    let quoted: Vec<_> = paths.iter().map(|path| format!("{:?}", path.as_str())).collect();
    let pin = format!("add {} to `in`, or use `record --trace`", text::some_of(&quoted, 10));
    Ok(Some((Conditions { traced: false, ..lent }, Cause::bare(CAUSE, &evidence, &pin))))
}

/// A file that may hold secrets is named, and never lent.
fn withheld(sample: &Sample) -> Option<(Conditions, Cause)> {
    let private: Vec<_> = sample.missed.iter().filter(|path| is_private(path)).collect();
    let evidence = format!(
        "the rerun fails without {}, which may hold secrets and so was not lent",
        text::some_of(&private, 10)
    );
    let cause =
        Cause::bare(CAUSE, &evidence, "add it to `in` if it is data, or else pass its values as `secrets`");
    (sample.has_failed() && !private.is_empty()).then(|| (Conditions::default(), cause))
}

/// The project's small files in the folders that a rerun listed. A glob or an optional import misses one in silence.
fn neighbours<'a>(lab: &'a Lab<'_>, sample: &'a Sample) -> impl Iterator<Item = StagePath> + 'a {
    let (run, live) = (lab.trials.run, lab.trials.replayer.live);
    let listed = sample.traced.uses.iter().filter(|(_, used)| used.was_folder && used.read);
    let folders =
        listed.filter_map(|(path, _)| StagePath::project().join(path).ok()).filter(StagePath::is_inside);
    let files = folders.flat_map(move |folder| {
        let entries = fs::read_dir(live.locate(&folder)).into_iter().flatten().flatten();
        let is_small = |entry: &fs::DirEntry| {
            entry.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_NEIGHBOUR_BYTES)
        };
        let wanted =
            entries.filter(move |entry| is_small(entry) || entry.path().join("__init__.py").exists());
        wanted.filter_map(move |entry| folder.join(entry.file_name().to_str()?).ok())
    });
    files.filter(move |path| !is_private(path) && clues::is_missed(run, live, path))
}
