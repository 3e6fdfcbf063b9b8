//! `install`: puts a checked candidate into a Triton model repository.

mod repository;

use std::{
    num::{NonZeroU32, NonZeroU64},
    os::unix::fs::MetadataExt as _,
};

use ledger_schema::{
    Artifact, Body, Digest,
    body::{EngineInstalled, OutputVerdict, Verdict},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{history::Success, plan};

use self::repository::{Installer, digest_of, higher_version};
use super::engine::{
    candidate,
    candidate::{CONFIG, Files, Profile},
    triton,
};
use crate::{
    base::{
        error::{Error, Result},
        notice,
        settings::Invalid,
    },
    stage::{
        AlsoWrites, Context, Declaration, Judgement, Kind, Outputs, Recording, Rerun, RunOptions, Workspace,
        hooks::{Judge, Recheck},
    },
};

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
        Declaration {
            inputs: vec![&self.candidate],
            outputs: Outputs::None,
            also_writes: AlsoWrites::Path(format!("{}/{}/{}", self.repository, self.name, self.version)),
            recheck: Some(self),
            judge: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        triton::check_name(&self.name)?;
        self.config.as_deref().map_or(Ok(()), triton::check_addition)
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let input = context.input(0)?;
        let path = &input.scan.artifact.path;
        let not_one =
            |error: Error| error.at(path).old_hint("`candidate` must be the `out` of an engine stage");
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
        let addition = self.config.as_ref().map(|text| format!("{}\n", text.trim()));
        let config = triton::config(&profile) + &addition.unwrap_or_default();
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
                check_passed(&input.scan.artifact, recording)?;
                (context.locate(&installed.repository), recording.installs()?)
            }
            None => (scratch.path().join("repository"), Vec::new()),
        };
        installed.shadowed_by =
            Installer { installed: &installed, config: &config, earlier: &earlier, context }
                .install(&input.place, &repository)?;
        installed.shadowed_by.iter().for_each(|&version| warn_of_shadow(&installed, version));
        context.emit(installed);
        Ok(())
    }
}

impl Recheck for Install {
    fn recheck(&self, last: &Success, live: &Workspace, _: &RunOptions) -> Result<Vec<String>> {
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
            let place = live.locate(&model.join(&name)?);
            let is_private = || place.metadata().is_ok_and(|file| file.mode() & 0o044 != 0o044);
            match digest_of(&place)? {
                // The configuration belongs to the version that is served.
                _ if name == CONFIG && shadow.is_some() => {}
                None => reasons.push(format!("{model}/{name} is missing")),
                Some(found) if found != digest => reasons.push(format!("{model}/{name} changed")),
                Some(_) if is_private() => reasons.push(format!("{model}/{name} cannot be read by everyone")),
                Some(_) => {}
            }
        }
        Ok(reasons)
    }
}

impl Judge for Install {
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

/// The very folder must have passed, since its profile is part of what was checked.
fn check_passed(candidate: &Artifact, recording: &Recording<'_>) -> Result<()> {
    let mut models = recording.models()?;
    models.retain(|model| model.folder == Some(candidate.digest));
    let problem = match models.iter().map(|model| (model.contract, model.smoke)).max() {
        Some((Some(true), Some(true))) => return Ok(()),
        Some((Some(true), _)) => "has not passed a smoke run",
        Some(_) => "has not passed a contract check",
        None => "is no candidate that was checked as it is now",
    };
    Err(Error::failed(format!("{} {problem}", candidate.path))
        .old_hint("run the engine stage that makes it; `reuse_from` adopts one from elsewhere"))
}

fn warn_of_shadow(EngineInstalled { repository, name, version, .. }: &EngineInstalled, higher: u64) {
    notice::warn(format_args!(
        "Triton will serve version {higher} of {repository}/{name} instead of {version}"
    ));
}
