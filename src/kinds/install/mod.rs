//! `install`: puts a checked candidate into a Triton model repository.

mod error;
mod repository;

use std::{
    num::{NonZeroU32, NonZeroU64},
    os::unix::fs::MetadataExt as _,
    path::Path,
};

use ledger_schema::{
    Artifact, Body, Digest,
    body::{EngineInstalled, OutputVerdict, Verdict},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{history::Success, plan};

pub use error::InstallError;

use self::repository::{Installer, higher_version};
use super::{
    digest_at,
    engine::{
        candidate::{self, CONFIG, EngineFiles, ServingProfile},
        triton,
    },
};
use crate::{
    base::{error::Result, notice, settings::Invalid},
    stage::{
        AlsoWrites, Context, Declaration, Input, Judgement, Kind, Outputs, Recording, Rerun, RunOptions,
        Workspace,
        hooks::{Judge, Recheck},
    },
};

/// The bits of a mode that let the group and others read a file.
const READ_BY_EVERYONE: u32 = 0o044;

/// Installs a checked engine into Triton's model repository.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Install {
    /// The `out` of an engine stage.
    candidate: String,
    /// The model repository.
    repository: String,
    /// The model's name in the repository.
    name: String,
    /// The version to add.
    version: NonZeroU64,
    /// How many copies Triton runs, in place of the candidate's number.
    #[serde(skip_serializing_if = "Option::is_none")]
    instances: Option<NonZeroU32>,
    /// More lines for `config.pbtxt`.
    #[serde(skip_serializing_if = "Option::is_none")]
    config: Option<String>,
}

impl Kind for Install {
    fn declaration(&self) -> Declaration<'_> {
        let version_folder = format!("{}/{}/{}", self.repository, self.name, self.version);
        Declaration {
            inputs: vec![&self.candidate],
            outputs: Outputs::None,
            also_writes: AlsoWrites::Path(version_folder),
            recheck: Some(self),
            judge: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        triton::check_name(&self.name)?;
        if let Some(addition) = &self.config {
            triton::check_addition(addition)?;
        }
        Ok(())
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let input = context.input(0)?;
        let path = &input.scan.artifact.path;
        let profile = ServingProfile::read(&input.place)
            .map_err(|source| InstallError::UnreadableProfile { candidate: path.clone(), source })?;
        let files = engine_files(&input, &profile)?;
        let config = self.config_for(profile);
        let mut installed = EngineInstalled::builder()
            .engine(candidate::engine_hash(&files))
            .candidate(path.clone())
            .repository(context.name(&self.repository)?)
            .name(&self.name)
            .version(self.version.get())
            .files(files)
            .config(Digest::of(&config))
            .build();

        // A replay installs into an empty repository of its own, and leaves the server's alone.
        let scratch = context.scratch()?;
        let mut repository = scratch.path().join("repository");
        let mut earlier = Vec::new();
        if let Some(recording) = context.recording() {
            check_passed(&input.scan.artifact, recording)?;
            repository = context.locate(&installed.repository);
            earlier = recording.installs()?;
        }

        let installer = Installer { installed: &installed, config: &config, earlier: &earlier, context };
        installed.shadowed_by = installer.install(&input.place, &repository)?;
        if let Some(higher) = installed.shadowed_by {
            warn_of_shadow(&installed, higher);
        }
        context.emit(installed);
        Ok(())
    }
}

impl Install {
    /// Returns the `config.pbtxt` of a candidate, with this stage's name, instances and added lines.
    fn config_for(&self, mut profile: ServingProfile) -> String {
        profile.name = self.name.clone();
        if let Some(instances) = self.instances {
            profile.instances = instances;
        }
        let mut config = triton::config(&profile);
        // Triton takes that field only once, so the user's own replaces ours.
        if self.config.as_deref().is_some_and(triton::sets_optimization)
            && let Some(ours) = triton::replaceable_optimization(&profile)
        {
            config = config.replace(&ours, "");
            notice::warn(format_args!(
                "`config` sets `optimization`, so Triton may serve {} with other settings than those that were checked",
                self.name
            ));
        }
        if let Some(addition) = &self.config {
            config.push_str(addition.trim());
            config.push('\n');
        }
        config
    }
}

/// Returns the digests that the engine's own files had when the candidate was hashed as an input.
fn engine_files(input: &Input<'_>, profile: &ServingProfile) -> Result<EngineFiles> {
    let mut files = EngineFiles::new();
    for name in candidate::engine_file_names(profile.backend, &input.place) {
        let Some(digest) = input.scan.file(name) else {
            return Err(
                InstallError::LacksEngineFile { candidate: input.scan.artifact.path.clone(), name }.into()
            );
        };
        files.insert(name.to_owned(), digest);
    }
    Ok(files)
}

/// Refuses a candidate unless this very folder has passed both checks. The same engine in another folder is not
/// enough, since the profile is part of what was checked.
fn check_passed(folder: &Artifact, recording: &Recording<'_>) -> Result<()> {
    let mut models = recording.models()?;
    let candidate = folder.path.clone();
    models.retain(|model| model.folder == Some(folder.digest));
    if models.is_empty() {
        return Err(InstallError::NeverChecked { candidate }.into());
    }
    models.retain(|model| model.contract == Some(true));
    if models.is_empty() {
        return Err(InstallError::ContractNotPassed { candidate }.into());
    }
    if !models.iter().any(|model| model.smoke == Some(true)) {
        return Err(InstallError::SmokeNotPassed { candidate }.into());
    }
    Ok(())
}

impl Recheck for Install {
    fn recheck(&self, last: &Success, live: &Workspace, _: &RunOptions) -> Result<Vec<String>> {
        let Some(installed) = last.reported::<EngineInstalled>(EngineInstalled::KIND).next() else {
            return Ok(Vec::new());
        };
        let model = installed.repository.join(&installed.name)?;
        let shadow = higher_version(&live.locate(&model), installed.version);
        if let Some(higher) = shadow {
            warn_of_shadow(&installed, higher);
        }

        let mut reasons = Vec::new();
        for InstalledFile { name, digest } in installed_files(&installed) {
            let place = live.locate(&model.join(&name)?);
            let found = digest_at(&place)?;
            // The configuration belongs to the version that is served.
            if name == CONFIG && shadow.is_some() {
                continue;
            }
            if found.is_none() {
                reasons.push(format!("{model}/{name} is missing"));
            } else if found != Some(digest) {
                reasons.push(format!("{model}/{name} changed"));
            } else if is_private(&place) {
                reasons.push(format!("{model}/{name} cannot be read by everyone"));
            }
        }
        Ok(reasons)
    }
}

impl Judge for Install {
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        let recorded = rerun.recorded.reported::<EngineInstalled>(EngineInstalled::KIND).next();
        let (Some(recorded), [Body::EngineInstalled(replayed)]) = (recorded, rerun.reports) else {
            return Ok(Judgement::diverged("the recorded run reported no install"));
        };
        let is_same_place = recorded.name == replayed.name && recorded.version == replayed.version;
        let is_same_engine = recorded.engine == replayed.engine && recorded.files == replayed.files;
        if !is_same_place || !is_same_engine {
            return Ok(Judgement::diverged(
                "the recorded engine.installed names another engine or place than its run had",
            ));
        }

        // Both events have the same files, so the two lists have the same names in the same order.
        let mut outputs = Vec::new();
        for (old, new) in installed_files(&recorded).into_iter().zip(installed_files(replayed)) {
            let path = recorded.repository.join(&format!("{}/{}", recorded.name, old.name))?;
            let verdict = if old.digest == new.digest { Verdict::Identical } else { Verdict::Diverged };
            outputs.push(
                OutputVerdict::builder()
                    .path(path)
                    .verdict(verdict)
                    .recorded(old.digest)
                    .replayed(new.digest)
                    .build(),
            );
        }
        let verdict = plan::weakest(&outputs);
        Ok(Judgement { outputs, ..Judgement::of(verdict) })
    }
}

/// A file that an install has written.
struct InstalledFile {
    /// The path from the model's folder in the repository.
    name: String,
    digest: Digest,
}

/// Lists the engine's files, and then the configuration.
fn installed_files(installed: &EngineInstalled) -> Vec<InstalledFile> {
    let mut files = Vec::new();
    for (name, &digest) in &installed.files {
        files.push(InstalledFile { name: format!("{}/{name}", installed.version), digest });
    }
    files.push(InstalledFile { name: CONFIG.to_owned(), digest: installed.config });
    files
}

fn is_private(place: &Path) -> bool {
    place.metadata().is_ok_and(|file| file.mode() & READ_BY_EVERYONE != READ_BY_EVERYONE)
}

fn warn_of_shadow(installed: &EngineInstalled, higher: u64) {
    let EngineInstalled { repository, name, version, .. } = installed;
    notice::warn(format_args!(
        "Triton will serve version {higher} of {repository}/{name} instead of {version}"
    ));
}
