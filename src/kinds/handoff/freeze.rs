//! `handoff`: freezes the code, the settings and the data's digests of a training run, for another host.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use ledger_schema::{Digest, PublicKey, body::HandoffFrozen, canonical};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use stagelog_replay::history::Success;

use super::{
    CODE, FreezeError, MANIFEST, PLAN, SIGNATURE_SUFFIX,
    contents::{HandoffContents, HandoffFiles},
    manifest::{self, EnclosedFile, HandoffManifest},
    plan::{PlannedFile, TrainingPlan},
    signature, values,
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
        settings::{Invalid, one_or_more},
    },
    kinds::{check_patterns, invalid, parse_pin},
    stage::{
        AlsoWrites, Context, Declaration, Input, Kind, RunOptions, Workspace,
        command_line::CommandLine,
        hooks::{Recheck, ReferredInputs},
    },
};

/// Freezes a training run, for another host to take over.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Handoff {
    /// Patterns for the files to pack.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    pub(super) code: Vec<String>,
    /// Patterns for data, which is listed but not packed.
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "crate::base::settings::Texts")]
    pub(super) payload: Vec<String>,
    /// Patterns for files that the far side makes again.
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "crate::base::settings::Texts")]
    pub(super) rebuild_maps: Vec<String>,
    /// The command that makes the files of `rebuild_maps`.
    #[serde(skip_serializing_if = "Option::is_none")]
    rebuild: Option<CommandLine>,
    /// Each is a digest, or the path of a file or folder to hash.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    signatures: BTreeMap<String, String>,
    /// Values for the record, such as a seed.
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    // These are TOML values, because a JSON value would take a NaN for a null.
    settings: toml::Table,
    /// A JSON file that gives more payload, maps, signatures and settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<String>,
}

impl Kind for Handoff {
    fn declaration(&self) -> Declaration<'_> {
        // The plan comes first, because the first input is the one that can refer to more.
        let mut inputs = Vec::new();
        if let Some(plan) = &self.plan {
            inputs.push(plan.as_str());
        }
        for value in self.signatures.values() {
            if as_digest(value).is_none() {
                inputs.push(value);
            }
        }
        Declaration {
            inputs,
            patterns: self.patterns().map(String::as_str).collect(),
            also_writes: AlsoWrites::BesideOutputs { suffix: SIGNATURE_SUFFIX },
            referred_inputs: Some(self),
            recheck: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        if self.code.is_empty() {
            return Err(invalid("code", "`code` is empty"));
        }
        check_patterns("code", &self.code)?;
        check_patterns("payload", &self.payload)?;
        check_patterns("rebuild_maps", &self.rebuild_maps)?;
        if self.rebuild.as_ref().is_some_and(CommandLine::is_empty) {
            return Err(invalid("rebuild", "the command is empty"));
        }
        for (name, value) in &self.signatures {
            if value.starts_with("sha256:") && as_digest(value).is_none() {
                return Err(invalid("signatures", format!("the digest of {name} needs 64 hex digits")));
            }
        }
        for (name, value) in &self.settings {
            if !values::is_json(value) {
                return Err(invalid(
                    "settings",
                    format!("JSON cannot hold the setting {name}; write it as a string"),
                ));
            }
        }
        values::check_settings(&self.own_settings()).map_err(|error| invalid("settings", error))
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let plan_file = if self.plan.is_some() { Some(context.input(0)?) } else { None };
        let plan = match &plan_file {
            Some(file) => TrainingPlan::read(file)?,
            None => TrainingPlan::default(),
        };
        let contents = HandoffContents::gather(self, &plan, context)?;
        self.check_rebuild(&contents.code)?;
        let archive = contents.code.pack()?;
        let plan_bytes = match &plan_file {
            Some(file) => Some(fs::read(&file.place).doing("read", &file.place)?),
            None => None,
        };
        let manifest = HandoffManifest {
            format: manifest::FORMAT.to_owned(),
            code_archive: EnclosedFile::of(CODE, &archive),
            code_files: contents.code.list().into_iter().map(|file| (file.path, file.sha256)).collect(),
            payload_files: contents.payload.list(),
            rebuild_maps: contents.to_rebuild.list(),
            rebuild_command: self.rebuild.as_ref().map(CommandLine::argv),
            signatures: self.all_signatures(&plan, context)?,
            training_plan: plan_bytes.as_ref().map(|bytes| EnclosedFile::of(PLAN, bytes)),
            settings: self.all_settings(&plan)?,
        };
        let manifest_text = manifest.to_text();

        let (path, folder) = context.output()?;
        files::create_folder(&folder)?;
        write_in(&folder, CODE, &archive)?;
        write_in(&folder, MANIFEST, manifest_text.as_bytes())?;
        if let Some(bytes) = &plan_bytes {
            write_in(&folder, PLAN, bytes)?;
        }

        let frozen = HandoffFrozen::builder()
            .path(path.clone())
            .manifest(Digest::of(&manifest_text))
            .code_archive(manifest.code_archive.sha256)
            .code_files(manifest.code_files.len() as u64)
            .payload_files(manifest.payload_files.len() as u64)
            .payload_bytes(manifest.payload_files.iter().map(|file| file.bytes).sum())
            .rebuild_maps(manifest.rebuild_maps.len() as u64)
            .patterns(self.far_patterns(&plan)?)
            .exclude(context.spec().exclude.clone());
        signature::sign(frozen.build(), context)
    }
}

impl ReferredInputs for Handoff {
    fn referred_inputs(&self, first: &Input<'_>) -> Result<Vec<String>> {
        if self.plan.is_none() {
            return Ok(Vec::new());
        }
        TrainingPlan::read(first)?.files().map(PlannedFile::path).collect()
    }
}

impl Recheck for Handoff {
    fn recheck(&self, last: &Success, live: &Workspace, _: &RunOptions) -> Result<Vec<String>> {
        let Some(frozen) = last.reported::<HandoffFrozen>(HandoffFrozen::KIND).next() else {
            return Ok(Vec::new());
        };
        let path = signature::signature_path(&frozen.path)?;
        if signature::holds_event(&live.locate(&path), &frozen) {
            return Ok(Vec::new());
        }
        Ok(vec![format!("its signature {path} is missing or changed")])
    }

    fn recheck_signatures(
        &self,
        last: &Success,
        live: &Workspace,
        keys: &[PublicKey],
    ) -> Result<Vec<String>> {
        let Some(frozen) = last.reported::<HandoffFrozen>(HandoffFrozen::KIND).next() else {
            return Ok(Vec::new());
        };
        let path = signature::signature_path(&frozen.path)?;
        if signature::is_signed_by_any(&live.locate(&path), keys) {
            return Ok(Vec::new());
        }
        Ok(vec![format!("its signature {path} is damaged")])
    }
}

impl Handoff {
    /// Puts the plan's name before an error that is about what the plan says.
    pub(super) fn in_plan(&self, error: Error) -> Error {
        error.at(self.plan.as_deref().unwrap_or_default())
    }

    fn patterns(&self) -> impl Iterator<Item = &String> {
        self.code.iter().chain(&self.payload).chain(&self.rebuild_maps)
    }

    /// Refuses a rebuild command that starts a file of the code itself, which will not be executable.
    fn check_rebuild(&self, code: &HandoffFiles<'_>) -> Result<()> {
        let Some(command) = &self.rebuild else { return Ok(()) };
        for program in command.programs() {
            if program.contains('/') && code.has(program.trim_start_matches("./")) {
                return Err(FreezeError::RebuildRunsCode { program }.into());
            }
        }
        Ok(())
    }

    /// Returns the stage's settings as the spec has them, so that a replay starts from the very same values.
    fn own_settings(&self) -> Map<String, Value> {
        serde_json::from_str(&canonical::to_string(&self.settings)).expect("a table is an object")
    }

    fn all_settings(&self, plan: &TrainingPlan) -> Result<Map<String, Value>> {
        values::check_settings(&plan.settings).map_err(|error| self.in_plan(error))?;
        let merged =
            values::merge(self.own_settings(), plan.settings.clone()).map_err(|error| self.in_plan(error))?;
        Ok(merged.into_iter().collect())
    }

    fn all_signatures(&self, plan: &TrainingPlan, context: &Context<'_>) -> Result<BTreeMap<String, Digest>> {
        let mut own = BTreeMap::new();
        for (name, value) in &self.signatures {
            let digest = match as_digest(value) {
                Some(digest) => digest,
                None => context.input_at(value)?.scan.artifact.digest,
            };
            own.insert(name.clone(), digest);
        }
        let planned = plan.signatures().map_err(|error| self.in_plan(error))?;
        values::merge(own, planned).map_err(|error| self.in_plan(error))
    }

    /// Returns the patterns by which the far side looks for extra files.
    fn far_patterns(&self, plan: &TrainingPlan) -> Result<Vec<String>> {
        let mut patterns: BTreeSet<String> = self.patterns().cloned().collect();
        // A plan has no patterns, so each of its files stands for all of its kind in its folder.
        for file in plan.files() {
            let path = file.path()?;
            if let Some((folder, _)) = path.rsplit_once('/')
                && let Some(extension) = Path::new(&path).extension().and_then(|extension| extension.to_str())
            {
                patterns.insert(format!("{}/*.{}", globset::escape(folder), globset::escape(extension)));
            }
        }
        Ok(patterns.into_iter().collect())
    }
}

/// Reads a value of `signatures`. One that is not a digest is a path.
fn as_digest(text: &str) -> Option<Digest> {
    parse_pin(text).ok()
}

fn write_in(folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let place = folder.join(name);
    fs::write(&place, bytes).doing("write", &place)
}
