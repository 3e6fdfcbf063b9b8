//! Tells a rerun that this host could not try, for want of a package or a program, from one that broke.
//!
//! This module gathers the evidence. The rules that read it are in `decide::lack`.

use std::{
    io::{Read as _, Seek as _, SeekFrom},
    path::{Path, PathBuf},
};

use ledger_schema::body::{Evidence, StageReplayed, Verdict};
use stagelog_replay::history::Success;
use walkdir::{DirEntry, WalkDir};

use super::{
    Replayer, RerunError,
    decide::lack::{self, LackingPackage},
    trial::Trial,
};
use crate::{
    base::error::{Doing as _, Result},
    host::environment::programs,
    stage::Job,
    store::objects::Objects,
};

/// This much of the end of a log is read. It holds a traceback of some fifty frames.
const TAIL_BYTES: u64 = 16 << 10;
/// The search for a module in the project gives up after this many files, and then excuses nothing.
const MOST_SEARCHED_FILES: usize = 1_000_000;

impl Replayer<'_> {
    /// Returns an error, which makes the stage `not-replayable`, if the trial diverged because this host lacks a
    /// package or a program.
    pub(super) fn check_nothing_was_lacking(
        &self,
        run: &Success,
        job: &Job,
        trial: &Trial<'_>,
    ) -> Result<()> {
        // An image has all that it had when the stage was recorded.
        if !self.runs_command_on_host(run) {
            return Ok(());
        }
        let lines = last_words(&trial.outcome.evidence, self.evidence)?;
        let exit_code = match &trial.outcome.result {
            Ok(_) => None,
            Err(failure) => failure.status.and_then(|status| status.code()),
        };
        // A pipe or a script may exit with 0 after a part of it has failed. The recorded run may have done so too.
        let has_failed = exit_code.is_some_and(|code| code != 0);
        if !has_failed && !self.is_new_complaint(run, &lines) {
            return Ok(());
        }

        if let Some(module) = lack::unfound_module(&lines)
            && !self.project_has_module(run, module)
        {
            if let Some(package) = lack::package_of(module, &run.started.environment, &trial.environment) {
                return Err(RerunError::PackageMissing { package }.into());
            }
            // A container sees no undeclared file, so the module can only have come from the image.
            if let Some(image) = &run.started.image {
                let image = image.reference.clone();
                return Err(RerunError::ModuleOfImageMissing { module: module.to_owned(), image }.into());
            }
            // A script may start a Python that stagelog never saw. A module that is not the project's was the host's.
            if run.started.environment.packages.is_empty() && !self.may_lie_in_project(module) {
                return Err(RerunError::ModuleMissing { module: module.to_owned() }.into());
            }
        }
        if let Some(program) = lack::unfound_program(&lines, exit_code)
            && !was_never_there(run, job, program)
            && !self.is_on_live_path(run, trial, program)
        {
            return Err(RerunError::ProgramMissing { path: program.to_owned() }.into());
        }
        Ok(())
    }

    /// Says whether the recorded run's log shows that it did not miss what a rerun's last `lines` say is missing.
    fn is_new_complaint(&self, run: &Success, lines: &[String]) -> bool {
        let Some(name) = lack::unfound_module(lines).or(lack::unfound_program(lines, None)) else {
            return false;
        };
        match last_words(&run.finished.evidence, self.objects) {
            Ok(recorded) => !lack::was_missed_in(&recorded, name),
            // Without that log, nothing excuses the rerun.
            Err(_) => false,
        }
    }

    /// Says whether the recorded PYTHONPATH leads to the module in the live project. The stage then lacks an input
    /// that it did not declare, and the host lacks nothing.
    fn project_has_module(&self, run: &Success, module: &str) -> bool {
        let folders = self.live_folders(run, "PYTHONPATH");
        folders
            .iter()
            .any(|folder| folder.join(module).exists() || folder.join(format!("{module}.py")).exists())
    }

    /// Says whether any folder of the live project may have the module. A program can put any of them on its path.
    fn may_lie_in_project(&self, module: &str) -> bool {
        let is_searched = |entry: &DirEntry| !entry.file_name().to_string_lossy().starts_with('.');
        let walk = WalkDir::new(self.live.root()).min_depth(1).into_iter().filter_entry(is_searched);
        // What cannot be listed could not be imported either.
        for (count, entry) in walk.flatten().enumerate() {
            let name = entry.file_name().to_string_lossy();
            let is_module = match name.split_once('.') {
                Some((stem, extension)) => stem == module && (extension == "py" || name.ends_with(".so")),
                None => name == module,
            };
            if is_module || count == MOST_SEARCHED_FILES {
                return true;
            }
        }
        false
    }

    /// Says whether this host has the program, although the rerun could not see it, as in a folder of the project.
    fn is_on_live_path(&self, run: &Success, trial: &Trial<'_>, program: &str) -> bool {
        let present_path = trial.environment.variables.get("PATH").map(String::as_str);
        programs::resolve(program, Path::new("/"), present_path).is_some()
            || self.live_folders(run, "PATH").iter().any(|folder| folder.join(program).is_file())
    }

    /// Returns where the folders that a recorded variable lists are among the live files.
    fn live_folders(&self, run: &Success, variable: &str) -> Vec<PathBuf> {
        let environment = &run.started.environment;
        let declared = run.spec().variables.get(variable).and_then(Option::as_ref);
        let Some(list) = declared.or(environment.variables.get(variable)) else { return Vec::new() };
        let working_folder = self.live.locate(&run.spec().folder);
        let mut folders = Vec::new();
        for entry in std::env::split_paths(list) {
            match entry.strip_prefix(&environment.project) {
                Ok(inside) => folders.push(self.live.root().join(inside)),
                Err(_) => folders.push(working_folder.join(entry)),
            }
        }
        folders
    }
}

/// Says whether the record shows that the recorded host lacked the program too. Each program that the command itself
/// names was looked up then, so a rerun that needs one which was not found has gone another way than the record.
fn was_never_there(run: &Success, job: &Job, program: &str) -> bool {
    let Some(command) = job.declaration().command else { return false };
    let found_then = &run.started.environment.executables;
    run.started.image.is_none()
        && command.programs().iter().any(|named| named == program)
        && !found_then.iter().any(|executable| Path::new(&executable.path).ends_with(program))
}

/// Returns the package for want of which a signed replay of `run` failed, if its verdict is `diverged` all the same.
/// Earlier releases signed such verdicts. Without the rerun's log, nothing shows that.
pub fn package_that_was_lacking(
    run: &Success,
    replayed: &StageReplayed,
    objects: &Objects,
) -> Option<LackingPackage> {
    let wrote_outputs = replayed.outputs.iter().any(|output| output.replayed.is_some());
    if replayed.verdict != Verdict::Diverged || wrote_outputs {
        return None;
    }
    let lines = last_words(replayed.evidence.as_ref()?, objects).ok()?;
    lack::package_of(lack::unfound_module(&lines)?, &run.started.environment, replayed.environment.as_ref()?)
}

/// Returns the last lines that a command printed on stderr, or if it printed none there, on stdout.
fn last_words(evidence: &Evidence, objects: &Objects) -> Result<Vec<String>> {
    let Some(log) = evidence.stderr.or(evidence.stdout) else { return Ok(Vec::new()) };
    let path = objects.path(&log.digest);
    let mut file = objects.open(&log)?;
    file.seek(SeekFrom::Start(log.size.saturating_sub(TAIL_BYTES))).doing("read", &path)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).doing("read", &path)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(console::strip_ansi_codes(&text).lines().map(str::to_owned).collect())
}
