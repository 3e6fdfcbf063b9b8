//! Turns the trace of a command into inputs and outputs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use ledger_schema::{
    StagePath,
    body::{Output, StageStarted, Trace},
};
use rayon::prelude::*;

use super::{Execution, outputs};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        os::files::{OWN_PREFIX, Stamp},
        text,
    },
    host::{
        environment::programs,
        runners::trace::{Traced, Use},
    },
    store::objects::{Scan, Selection},
};

/// What a trace adds to the declarations.
pub struct Found {
    /// The run's `stage.started`, as it would have been had all this been declared.
    pub started: StageStarted,
    pub inputs: Vec<Scan>,
    pub outputs: Vec<Scan>,
}

type Uses<'a> = BTreeMap<StagePath, &'a Use>;

impl Execution<'_> {
    /// Hashes and stores what the command used and did not declare, and tells the user.
    pub(super) fn complete(
        &self,
        mut started: StageStarted,
        terms: &Trace,
        traced: &Traced,
    ) -> Result<Found> {
        let (spec, root) = (&self.job.spec, self.workspace.root());
        let named =
            traced.uses.iter().filter_map(|(path, used)| Some((StagePath::project().join(path).ok()?, used)));
        let (mut uses, outside): (Uses<'_>, Uses<'_>) = named.partition(|(path, _)| path.is_inside());
        let places: Vec<_> = uses.keys().map(|path| self.workspace.locate(path)).collect();
        let toolchains = &mut started.environment.toolchains;
        toolchains.extend(programs::toolchains(root, &self.workspace.locate(&spec.folder), &places, None));
        toolchains.sort();
        toolchains.dedup();
        let selection = Selection::excluding(&spec.exclude)?;
        uses.retain(|path, _| {
            let is_ours = path.as_str().split('/').any(|part| part.starts_with(OWN_PREFIX));
            !is_ours
                && !selection.excludes(path.as_str().as_ref())
                && !toolchains.iter().any(|folder| folder.contains(path))
        });
        let (private, uses): (Uses<'_>, Uses<'_>) = uses.into_iter().partition(|(path, _)| is_private(path));

        let written = self.written(&uses);
        let (mut read, glanced): (Vec<_>, Vec<_>) =
            self.read(&uses)?.into_iter().partition(|path| self.was_needed(path, uses[path]));
        let targets = written.iter().filter_map(|path| self.link_target(path));
        let is_known = |path: &StagePath| {
            read.iter().chain(&written).chain(&spec.inputs).any(|known| known.contains(path))
        };
        read.extend(targets.filter(|target| !is_known(target)).collect::<BTreeSet<_>>());
        self.tell(&read, &written, &private, &outside, traced);
        if !glanced.is_empty() {
            let glanced = text::some_of(&glanced, 10);
            notice::note(format_args!(
                "it looked at {glanced} but did not read there; if that matters, use --in"
            ));
        }
        let output = |path: &StagePath| {
            Output::builder()
                .path(path.clone())
                .compare(terms.compare)
                .volatile(terms.volatile.clone())
                .build()
        };
        // Whoever declares outputs has chosen what counts, and the rest may be logs.
        let promised: Vec<_> = written.iter().filter(|_| spec.outputs.is_empty()).map(output).collect();
        started.spec.outputs.extend(promised.iter().cloned());

        let batch = self.objects.batch();
        let (for_inputs, for_outputs) =
            (self.workspace.input_selection(&started.spec)?, self.workspace.output_selection(spec)?);
        let input = |path: &StagePath| {
            let place = uses
                .get(path)
                .and_then(|used| used.copy.clone())
                .unwrap_or_else(|| self.workspace.locate(path));
            self.scanner(&for_inputs, &batch).scan(path, &place)?.ok_or_else(|| changed(path))
        };
        let inputs = read.par_iter().map(input).collect::<Result<Vec<_>>>()?;
        let outputs = promised
            .par_iter()
            .map(|output| outputs::scan(output, self.workspace, self.scanner(&for_outputs, &batch)));
        let outputs = outputs.collect::<Result<_>>()?;
        batch.commit()?;

        // The folders that it wrote in, or merely expected, must stand ready in a replay too.
        let made = |folder: &StagePath| uses.get(folder).is_some_and(|used| !used.was_folder);
        let above = written.iter().filter_map(|path| path.join("..").ok()).filter(|folder| !made(folder));
        let entered =
            uses.iter().filter(|(_, used)| used.was_folder && !used.touched).map(|(path, _)| path.clone());
        let is_needed =
            |folder: &StagePath| !read.iter().any(|input| folder.contains(input) || input.contains(folder));
        started.folders.extend(
            above.chain(entered).filter(|folder| *folder != StagePath::project() && is_needed(folder)),
        );
        started.folders.sort();
        started.folders.dedup();
        started.spec.inputs.extend(read);
        started.inputs.extend(inputs.iter().map(|input| input.artifact.clone()));
        started.trace.iter_mut().for_each(|trace| trace.complete = true);
        Ok(Found { started, inputs, outputs })
    }

    /// An output that is a link stands for its target, which a replay so needs.
    fn link_target(&self, output: &StagePath) -> Option<StagePath> {
        let target =
            Some(self.workspace.locate(output)).filter(|place| place.is_symlink())?.canonicalize().ok()?;
        target
            .strip_prefix(self.workspace.root())
            .ok()?
            .to_str()?
            .parse()
            .ok()
            .filter(|path| !is_private(path))
    }

    /// `ls -l` must not put a folder's files into the store. An empty one is a flag, and Python looks at a
    /// source file to read its compiled form.
    fn was_needed(&self, path: &StagePath, used: &Use) -> bool {
        let is_empty = || fs::metadata(self.workspace.locate(path)).is_ok_and(|found| found.len() == 0);
        used.read || path.as_str().ends_with(".py") || is_empty()
    }

    fn has_changed(&self, path: &StagePath, used: &Use) -> bool {
        let now = fs::metadata(self.workspace.locate(path)).ok().as_ref().map(Stamp::of);
        now.zip(used.before).map_or(now != used.before, |(now, before)| now.was_written_since(&before))
    }

    /// The undeclared files that it left behind. A folder that it made stands for all in it.
    fn written(&self, uses: &Uses<'_>) -> Vec<StagePath> {
        let is_written = |(path, used): &(&StagePath, &&Use)| {
            let place = self.workspace.locate(path);
            let is_declared = self
                .job
                .spec
                .outputs
                .iter()
                .any(|output| output.path.contains(path) || path.contains(&output.path));
            used.touched
                && !is_declared
                && (place.is_file() || place.is_dir())
                && (used.replaced || self.has_changed(path, used))
        };
        outermost(uses.iter().filter(is_written).map(|(path, _)| path.clone()).collect())
    }

    /// The undeclared files that it read, or found to be there. A folder of data that it went through stands for all in it.
    fn read(&self, uses: &Uses<'_>) -> Result<Vec<StagePath>> {
        let is_declared = |path: &StagePath| self.job.spec.inputs.iter().any(|input| input.contains(path));
        let is_output =
            |path: &StagePath| self.job.spec.outputs.iter().any(|output| output.path.contains(path));
        let mut read = Vec::new();
        for (path, used) in uses.iter().filter(|(path, used)| used.before.is_some() && !is_declared(path)) {
            // It may stand in a folder that the command made by a rename.
            let mut above = std::iter::successors(Some(path.clone()), |path| {
                path.join("..").ok().filter(StagePath::is_inside)
            })
            .skip(1);
            let is_new = above.any(|folder| uses.get(&folder).is_some_and(|used| used.replaced))
                && used.copy.is_none();
            match used {
                _ if is_new => {}
                Use { was_folder: true, .. } => {
                    read.extend((used.read && self.is_read_whole(path, uses)).then(|| path.clone()))
                }
                Use { copy: Some(_), .. } => read.push(path.clone()),
                Use { touched: true, .. } => {}
                Use { read: false, .. } if is_output(path) || self.has_changed(path, used) => {}
                _ if self.has_changed(path, used) => return Err(changed(path)),
                _ => read.push(path.clone()),
            }
        }
        Ok(outermost(read))
    }

    /// Python lists each folder that it imports from, so source files stay apart.
    fn is_read_whole(&self, folder: &StagePath, uses: &Uses<'_>) -> bool {
        let place = self.workspace.locate(folder);
        let is_used = |entry: walkdir::Result<walkdir::DirEntry>| {
            let path = folder.join(entry.ok()?.path().strip_prefix(&place).ok()?.to_str()?).ok()?;
            uses.get(&path).filter(|used| {
                used.read
                    && !used.touched
                    && !self.has_changed(&path, used)
                    && !path.as_str().ends_with(".py")
            })
        };
        let mut entries = walkdir::WalkDir::new(&place).min_depth(1).into_iter();
        !folder.contains(&self.job.spec.folder)
            && !self.has_changed(folder, uses[folder])
            && entries.all(|entry| is_used(entry).is_some())
    }

    fn tell(
        &self,
        read: &[StagePath],
        written: &[StagePath],
        private: &Uses<'_>,
        outside: &Uses<'_>,
        traced: &Traced,
    ) {
        let spec = &self.job.spec;
        let say = |tell: fn(String), paths: &[StagePath], words: &str| {
            if !paths.is_empty() {
                tell(words.replace("{}", &text::some_of(paths, 10)));
            }
        };
        if spec.inputs.is_empty() && spec.outputs.is_empty() {
            say(notice::note, read, "it read {}");
        } else {
            say(
                notice::warn,
                read,
                "it read {}, which --in does not declare; that is recorded as input all the same",
            );
        }
        match spec.outputs.as_slice() {
            [] if written.is_empty() => {
                notice::warn("it wrote no file in the project, so a replay has nothing to compare")
            }
            [] => say(notice::note, written, "it wrote {}"),
            _ => say(
                notice::warn,
                written,
                "it wrote {}, which --out does not declare, and so is not recorded",
            ),
        }
        let unrecorded = |uses: &Uses<'_>, counts: &dyn Fn(&StagePath) -> bool| {
            let is_declared = |path| {
                spec.inputs
                    .iter()
                    .any(|input| self.workspace.absolute(input).contains(&self.workspace.absolute(path)))
            };
            let files = uses
                .iter()
                .filter(|(path, used)| used.read && !used.was_folder && !is_declared(path) && counts(path));
            files.map(|(path, _)| path.clone()).collect::<Vec<_>>()
        };
        let private = unrecorded(private, &|path| !path.as_str().starts_with(".git/"));
        say(
            notice::warn,
            &private,
            "it read {}, which may hold secrets, and so is not recorded; if it is data, declare it with --in",
        );
        let outside = unrecorded(outside, &|path| {
            let place = Path::new(path.as_str());
            // Settings and caches, unless the project itself lies in such a folder.
            let apart = self
                .workspace
                .root()
                .ancestors()
                .find_map(|above| place.strip_prefix(above).ok())
                .unwrap_or(place);
            !apart.iter().any(|part| part.as_encoded_bytes().starts_with(b"."))
                && !programs::is_environment(place)
        });
        say(
            notice::warn,
            &outside,
            "it read {} outside the project, which is not recorded; declare that with --in",
        );
        traced.blind.iter().for_each(|what| notice::warn(format_args!("the trace cannot see {what}")));
    }
}

/// Hidden files and keys enter the ledger only by name: `.env` and `.netrc` are where secrets are kept.
pub fn is_private(path: &StagePath) -> bool {
    let is_hidden = path.as_str().split('/').any(|part| part.starts_with('.') && !matches!(part, "." | ".."));
    is_hidden || [".pem", ".key"].iter().any(|ending| path.as_str().ends_with(ending))
}

/// Without those that lie in another.
fn outermost(paths: Vec<StagePath>) -> Vec<StagePath> {
    let all: std::collections::HashSet<_> = paths.iter().map(|path| Path::new(path.as_str())).collect();
    let is_inner =
        |path: &StagePath| Path::new(path.as_str()).ancestors().skip(1).any(|above| all.contains(above));
    paths.iter().filter(|path| **path != StagePath::project() && !is_inner(path)).cloned().collect()
}

fn changed(path: &StagePath) -> Error {
    Error::failed(format!("an input changed while the stage ran: {path}"))
        .old_hint("wait until nothing else writes it, or exclude it")
}
