//! `install`: puts a checked candidate into a Triton model repository.
//!
//! Invariant: the server never sees part of a version. A new model appears whole, by one rename. For a
//! model that is there, the version appears by one rename, and then its configuration by another.

use std::{
    fs::{self, File},
    io,
    num::{NonZeroU32, NonZeroU64},
    path::Path,
};

use ledger_schema::{
    Body, Digest,
    body::{EngineInstalled, OutputVerdict, Verdict},
};
use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};
use stagelog_replay::{history::Success, plan};

use super::{
    Invalid, Judgement, Outputs, Rerun, Stage, Traits,
    engine::{
        candidate::{self, CONFIG, Files, Profile},
        triton,
    },
};
use crate::{
    error::{Doing as _, Error, Result},
    executor::{Context, Recording, Wishes, Workspace},
    objects,
    os::files,
    terminal,
};

/// The server runs as another user, whatever our umask is.
const READABLE: u32 = 0o022;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Install {
    candidate: String,
    repository: String,
    name: String,
    version: NonZeroU64,
    /// In place of the candidate's.
    #[serde(skip_serializing_if = "Option::is_none")]
    instances: Option<NonZeroU32>,
}

impl Stage for Install {
    fn traits(&self) -> Traits {
        Traits { outputs: Outputs::None, ..Traits::default() }
    }

    fn inputs(&self) -> Vec<&str> {
        vec![&self.candidate]
    }

    fn writes(&self) -> Vec<String> {
        vec![format!("{}/{}/{}", self.repository, self.name, self.version)]
    }

    fn validate(&self) -> Result<(), Invalid> {
        triton::check_name(&self.name)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let input = context.input(0)?;
        let path = &input.scan.artifact.path;
        let not_one = |error: Error| error.at(path).hint("`candidate` must be the `out` of an engine stage");
        let mut profile = Profile::read(&input.place).map_err(not_one)?;
        (profile.name, profile.instances) = (self.name.clone(), self.instances.unwrap_or(profile.instances));
        let digest = |name: &str| {
            Ok((
                name.to_owned(),
                input
                    .scan
                    .file(name)
                    .ok_or_else(|| not_one(Error::bad_input(format!("it has no {name}"))))?,
            ))
        };
        let files: Files = candidate::engine_files(profile.backend, &input.place)
            .into_iter()
            .map(digest)
            .collect::<Result<_>>()?;
        let config = triton::config(&profile);
        let mut installed = EngineInstalled::builder()
            .engine(candidate::engine_hash(&files))
            .candidate(path.clone())
            .repository(context.name(&self.repository)?)
            .name(&self.name)
            .version(self.version.get())
            .files(files)
            .config(Digest::of(&config))
            .build();

        let scratch = context.scratch()?;
        let (repository, earlier) = match context.recording() {
            Some(recording) => {
                check_passed(&installed, recording)?;
                (context.locate(&installed.repository), recording.installs()?)
            }
            None => (scratch.path().to_owned(), Vec::new()),
        };
        installed.shadowed_by =
            Installer { installed: &installed, config: &config, earlier: &earlier, context }
                .install(&input.place, &repository)?;
        installed.shadowed_by.iter().for_each(|&version| warn_of_shadow(&installed, version));
        context.emit(installed);
        Ok(())
    }

    fn recheck(&self, last: &Success, live: &Workspace, _: &Wishes) -> Result<Vec<String>> {
        let Some(installed) = last.reported::<EngineInstalled>(EngineInstalled::KIND).next() else {
            return Ok(Vec::new());
        };
        let model = installed.repository.join(&installed.name)?;
        let shadow = higher_version(&live.locate(&model), installed.version);
        shadow.iter().for_each(|&version| warn_of_shadow(&installed, version));
        let own =
            installed.files.iter().map(|(name, digest)| (format!("{}/{name}", installed.version), digest));
        let mut reasons = Vec::new();
        for (name, &digest) in own.chain([(CONFIG.to_owned(), &installed.config)]) {
            match digest_of(&live.locate(&model.join(&name)?))? {
                None => reasons.push(format!("{model}/{name} is missing")),
                // The configuration belongs to the version that is served.
                Some(found) if found != digest && (name != CONFIG || shadow.is_none()) => {
                    reasons.push(format!("{model}/{name} changed"))
                }
                Some(_) => {}
            }
        }
        Ok(reasons)
    }

    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        let then = rerun.recorded.reported::<EngineInstalled>(EngineInstalled::KIND).next();
        let (Some(then), [Body::EngineInstalled(now)]) = (then, rerun.reports) else {
            return Ok(Judgement::diverged("the recorded run reported no install"));
        };
        if (&then.name, then.version, then.engine, &then.files)
            != (&now.name, now.version, now.engine, &now.files)
        {
            return Ok(Judgement::diverged(
                "the recorded engine.installed names another engine or place than its run had",
            ));
        }
        let own = then
            .files
            .iter()
            .map(|(name, &digest)| (format!("{}/{name}", then.version), digest, now.files[name]));
        let judge = |(name, recorded, replayed): (String, Digest, Digest)| {
            let output =
                OutputVerdict::builder().path(then.repository.join(&format!("{}/{name}", then.name))?);
            let verdict = if recorded == replayed { Verdict::Identical } else { Verdict::Diverged };
            Ok(output.verdict(verdict).recorded(recorded).replayed(replayed).build())
        };
        let outputs = own
            .chain([(CONFIG.to_owned(), then.config, now.config)])
            .map(judge)
            .collect::<Result<Vec<_>>>()?;
        Ok(Judgement { outputs: outputs.clone(), ..Judgement::of(plan::weakest(&outputs)) })
    }
}

fn check_passed(installed: &EngineInstalled, recording: &Recording<'_>) -> Result<()> {
    let own = recording
        .models()?
        .into_iter()
        .find(|model| model.candidate.path == installed.candidate && model.engine == installed.engine);
    let unchecked = own.is_some_and(|model| (model.contract, model.smoke) != (Some(true), Some(true)));
    let missing = recording.missing_check(installed.engine)?.map(|check| format!("a {check}"));
    match missing.or(unchecked.then(|| "its latest checks".to_owned())) {
        Some(check) => Err(Error::failed(format!(
            "the engine in {} ({:.12}) has not passed {check}",
            installed.candidate, installed.engine
        ))
        .hint("run the engine stage that makes it; `reuse_from` adopts one from elsewhere")),
        None => Ok(()),
    }
}

struct Installer<'a> {
    installed: &'a EngineInstalled,
    config: &'a str,
    /// What was installed by stagelog may be replaced by it.
    earlier: &'a [EngineInstalled],
    context: &'a Context<'a>,
}

impl Installer<'_> {
    /// Returns the higher version that Triton will serve instead, if there is one.
    fn install(&self, candidate: &Path, repository: &Path) -> Result<Option<u64>> {
        let EngineInstalled { name, version, files, .. } = self.installed;
        files::create_folder_under(repository, READABLE)?;
        // Two versions of one model share its configuration.
        let lock = File::open(repository).doing("open", repository)?;
        let _ = lock.lock();

        let staging = files::temporary_in(repository)?;
        let (new, model) = (staging.path().join(name), repository.join(name));
        let (new_version, place) = (new.join(version.to_string()), model.join(version.to_string()));
        files::create_folder(&new_version)?;
        for (name, &digest) in files {
            // A copy, so that no edit to a candidate can reach what is served.
            reflink_copy::reflink_or_copy(candidate.join(name), new_version.join(name))
                .doing("write in", repository)?;
            if digest_of(&new_version.join(name))? != Some(digest) {
                return Err(Error::failed(format!("{name} changed while it was being installed")));
            }
        }
        fs::write(new.join(CONFIG), self.config).doing("write in", repository)?;
        files::set_modes(&new, READABLE)?;
        walkdir::WalkDir::new(&new).into_iter().flatten().try_for_each(|entry| files::sync(entry.path()))?;
        if !files::occupied(&model) {
            fs::rename(&new, &model).doing("write", &model)?;
            return files::sync(repository).map(|()| None);
        }

        self.replace_version(&new_version, &place)?;
        let shadow = higher_version(&model, *version);
        self.replace_config(&new.join(CONFIG), &model.join(CONFIG), shadow)?;
        files::make_searchable(&model)?;
        files::sync(&model).map(|()| shadow)
    }

    fn replace_version(&self, new: &Path, place: &Path) -> Result<()> {
        let found = fs::read_dir(place).into_iter().flatten().flatten().map(|entry| {
            Ok((
                entry.file_name().to_string_lossy().into_owned(),
                digest_of(&entry.path())?.unwrap_or(Digest::of("")),
            ))
        });
        let found: Files = found.collect::<Result<_>>()?;
        let is_ours = self.earlier.iter().chain([self.installed]).any(|known| known.files == found);
        if files::occupied(place) && !(is_ours || (found.is_empty() && place.is_dir())) {
            if !self.context.wishes().set_aside {
                return Err(Error::bad_input(format!(
                    "{} holds what stagelog did not install: {}",
                    place.display(),
                    terminal::some_of(&Vec::from_iter(found.keys()), 5)
                ))
                .hint(
                    "choose another `version`, or move it out of the way with `stagelog run --set-aside`",
                ));
            }
            self.context.set_aside(place)?;
        }
        let swapped = rustix::fs::renameat_with(CWD, new, CWD, place, RenameFlags::EXCHANGE);
        // Nothing is there, or the file system cannot swap, as NFS cannot.
        let by_steps = || {
            files::if_present(fs::rename(place, new.with_extension("old")))
                .and_then(|_| fs::rename(new, place))
        };
        swapped.map_err(io::Error::from).or_else(|_| by_steps()).doing("write", place)
    }

    fn replace_config(&self, new: &Path, place: &Path, shadow: Option<u64>) -> Result<()> {
        match digest_of(place)?.filter(|&found| found != self.installed.config) {
            Some(_) if shadow.is_some() => {
                terminal::warn(format_args!(
                    "{} stays as it is, for the version that is served",
                    place.display()
                ));
                return Ok(());
            }
            Some(found) if self.earlier.iter().all(|known| known.config != found) => {
                self.context.keep_copy(place)?;
            }
            _ => {}
        }
        fs::rename(new, place).doing("write", place)
    }
}

/// Triton serves the highest version whose folder's name is a number that does not start with 0.
fn higher_version(model: &Path, version: u64) -> Option<u64> {
    let folders = fs::read_dir(model).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    let names = folders
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.starts_with(['0', '+']));
    names.filter_map(|name| name.parse().ok()).max().filter(|&highest| highest > version)
}

fn warn_of_shadow(EngineInstalled { repository, name, version, .. }: &EngineInstalled, higher: u64) {
    terminal::warn(format_args!(
        "Triton will serve version {higher} of {repository}/{name} instead of {version}"
    ));
}

fn digest_of(file: &Path) -> Result<Option<Digest>> {
    file.is_file().then(|| Ok(objects::hash_file(file)?.digest)).transpose()
}
