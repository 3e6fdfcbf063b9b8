//! `handoff`: freezes the code, the settings and the data's digests of a training run, for another host.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use ledger_schema::{Digest, Entry, ObjectType, StagePath, body::HandoffFrozen, canonical};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use stagelog_replay::history::Success;

use super::plan::{Plan, Planned};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::{files, files::Durability},
        settings::{Invalid, one_or_more},
    },
    kinds::{
        check_patterns,
        handoff::{
            CODE, MANIFEST, PLAN, SIGNATURE_SUFFIX, archive, manifest,
            manifest::{Listed, Manifest, Part},
        },
        parse_pin,
    },
    stage::{
        AlsoWrites, Context, Declaration, Input, Kind, RunOptions, Workspace,
        command_line::CommandLine,
        hooks::{Recheck, ReferredInputs},
    },
};

/// A signature must hold its whole event, which has the patterns.
const MOST_PATTERN_BYTES: usize = 50_000;

/// Freezes a training run, for another host to take over.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Handoff {
    /// Patterns for the files to pack.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "crate::base::settings::Texts")]
    code: Vec<String>,
    /// Patterns for data, which is listed but not packed.
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "crate::base::settings::Texts")]
    payload: Vec<String>,
    /// Patterns for files that the far side makes again.
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "crate::base::settings::Texts")]
    rebuild_maps: Vec<String>,
    /// The command that makes the files of `rebuild_maps`.
    #[serde(skip_serializing_if = "Option::is_none")]
    rebuild: Option<CommandLine>,
    /// Each is a digest, or the path of a file or folder to hash.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    signatures: BTreeMap<String, String>,
    /// Values for the record, such as a seed.
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    settings: toml::Table, // JSON values would take a NaN for a null.
    /// A JSON file that gives more payload, maps, signatures and settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<String>,
}

/// Inputs by their paths from the pipeline's folder, in the order of the archive.
type Files<'a> = BTreeMap<Vec<String>, Input<'a>>;

impl Kind for Handoff {
    fn declaration(&self) -> Declaration<'_> {
        let hashed = self.signatures.values().filter(|value| as_digest(value).is_none());
        Declaration {
            inputs: self.plan.iter().chain(hashed).map(String::as_str).collect(),
            patterns: [&self.code, &self.payload, &self.rebuild_maps]
                .into_iter()
                .flatten()
                .map(String::as_str)
                .collect(),
            also_writes: AlsoWrites::BesideOutputs { suffix: SIGNATURE_SUFFIX },
            referred_inputs: Some(self),
            recheck: Some(self),
            ..Declaration::default()
        }
    }

    fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(!self.code.is_empty(), "code", "`code` is empty")?;
        for (key, patterns) in
            [("code", &self.code), ("payload", &self.payload), ("rebuild_maps", &self.rebuild_maps)]
        {
            check_patterns(key, patterns)?;
        }
        Invalid::unless(
            !self.rebuild.as_ref().is_some_and(CommandLine::is_empty),
            "rebuild",
            "the command is empty",
        )?;
        for (name, value) in &self.signatures {
            let is_sound = !value.starts_with("sha256:") || as_digest(value).is_some();
            Invalid::unless(
                is_sound,
                "signatures",
                format_args!("the digest of {name} needs 64 hex digits"),
            )?;
        }
        for (name, value) in &self.settings {
            Invalid::unless(
                is_json(value),
                "settings",
                format_args!("JSON cannot hold the setting {name}; write it as a string"),
            )?;
        }
        check_settings(&self.own_settings())
            .map_err(|error| Invalid { key: "settings", message: error.message })
    }

    fn run(&self, context: &mut Context<'_>) -> Result<()> {
        let plan_file = self.plan.as_ref().map(|_| context.input(0)).transpose()?;
        let plan = plan_file.as_ref().map(Plan::read).transpose()?.unwrap_or_default();
        let in_plan = |error: Error| error.at(self.plan.as_deref().unwrap_or_default());
        let (planned_payload, planned_maps) = planned(&plan, context).map_err(in_plan)?;
        let maps = gather(context.matches(&self.rebuild_maps)?.into_iter().chain(planned_maps), context)?;
        let mut payload =
            gather(context.matches(&self.payload)?.into_iter().chain(planned_payload), context)?;
        let mut code = gather(context.matches(&self.code)?.into_iter(), context)?;
        for sent in [&mut code, &mut payload] {
            sent.retain(|path, _| !maps.contains_key(path));
        }

        self.check_rebuild(&code)?;
        let archive = archive::pack(&read_code(&code)?)?;
        let plan_bytes =
            plan_file.map(|file| fs::read(&file.place).doing("read", &file.place)).transpose()?;
        let manifest = Manifest {
            format: manifest::FORMAT.to_owned(),
            code_archive: Part::of(CODE, &archive),
            code_files: list(&code).into_iter().map(|file| (file.path, file.sha256)).collect(),
            payload_files: list(&payload),
            rebuild_maps: list(&maps),
            rebuild_command: self.rebuild.as_ref().map(CommandLine::argv),
            signatures: join(self.own_signatures(context)?, plan_signatures(&plan).map_err(in_plan)?)
                .map_err(in_plan)?,
            training_plan: plan_bytes.as_ref().map(|bytes| Part::of(PLAN, bytes)),
            settings: check_settings(&plan.settings)
                .and_then(|()| join(self.own_settings(), plan.settings.clone()))
                .map_err(in_plan)?,
        };
        let text = manifest.to_text();

        let (path, place) = context.output()?;
        files::create_folder(&place)?;
        let parts = [(CODE, archive.as_slice()), (MANIFEST, text.as_bytes())];
        for (name, bytes) in parts.into_iter().chain(plan_bytes.as_deref().map(|bytes| (PLAN, bytes))) {
            fs::write(place.join(name), bytes).doing("write", place.join(name))?;
        }
        let frozen = HandoffFrozen::builder()
            .path(path.clone())
            .manifest(Digest::of(&text))
            .code_archive(manifest.code_archive.sha256)
            .code_files(code.len() as u64)
            .payload_files(payload.len() as u64)
            .payload_bytes(manifest.payload_files.iter().map(|file| file.bytes).sum())
            .rebuild_maps(maps.len() as u64)
            .patterns(self.far_patterns(&plan)?)
            .exclude(context.spec().exclude.clone());
        sign(frozen.build(), context)
    }
}

impl ReferredInputs for Handoff {
    fn referred_inputs(&self, first: &Input<'_>) -> Result<Vec<String>> {
        let plan = self.plan.as_ref().map(|_| Plan::read(first)).transpose()?;
        plan.unwrap_or_default().files().map(Planned::path).collect()
    }
}

impl Recheck for Handoff {
    fn recheck(&self, last: &Success, live: &Workspace, _: &RunOptions) -> Result<Vec<String>> {
        let Some(frozen) = last.reported::<HandoffFrozen>(HandoffFrozen::KIND).next() else {
            return Ok(Vec::new());
        };
        let path = signature_path(&frozen.path)?;
        let entry = fs::read(live.locate(&path)).ok().and_then(|line| Entry::parse(line.trim_ascii()).ok());
        let holds = entry.is_some_and(|entry| entry.event().body.get() == canonical::to_string(&frozen));
        Ok(Vec::from_iter((!holds).then(|| format!("its signature {path} is missing or changed"))))
    }
}

impl Handoff {
    fn own_settings(&self) -> Map<String, Value> {
        // As the spec has them, so that a replay starts from the very same values.
        serde_json::from_str(&canonical::to_string(&self.settings)).expect("a table is an object")
    }

    fn check_rebuild(&self, code: &Files<'_>) -> Result<()> {
        let mut programs = self.rebuild.iter().flat_map(CommandLine::programs);
        let is_code = |program: &String| {
            program.contains('/')
                && code.keys().any(|path| path.join("/") == program.trim_start_matches("./"))
        };
        programs.find(is_code).map_or(Ok(()), |program| {
            Err(Error::bad_input(format!("`rebuild` runs {program}, but code is unpacked with mode 644"))
                .old_hint(format!("name its interpreter, as in `sh {program}`")))
        })
    }

    fn own_signatures(&self, context: &Context<'_>) -> Result<BTreeMap<String, Digest>> {
        let digest = |value: &String| {
            as_digest(value).map_or_else(|| Ok(context.input_at(value)?.scan.artifact.digest), Ok)
        };
        self.signatures
            .iter()
            .map(|(name, value)| digest(value).map(|digest| (name.clone(), digest)))
            .collect()
    }

    /// A plan has no patterns, so its files stand for all of their kind in their folder.
    fn far_patterns(&self, plan: &Plan) -> Result<Vec<String>> {
        let mut patterns: BTreeSet<_> = self.declaration().patterns.into_iter().map(str::to_owned).collect();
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

fn signature_path(output: &StagePath) -> Result<StagePath> {
    Ok(format!("{output}{SIGNATURE_SUFFIX}").parse()?)
}

/// Reports the hand-off, and puts the signed report beside it.
fn sign(mut frozen: HandoffFrozen, context: &mut Context<'_>) -> Result<()> {
    let mut bytes = canonical::to_string(&frozen.exclude).len();
    frozen.patterns.retain(|pattern| {
        bytes += canonical::to_string(pattern).len() + 1;
        bytes <= MOST_PATTERN_BYTES
    });
    if bytes > MOST_PATTERN_BYTES {
        crate::base::notice::warn(format_args!(
            "the signature has room for only {} of the patterns, so the far side seeks no extra files by the others",
            frozen.patterns.len()
        ));
    }
    let Some(recording) = context.recording() else {
        context.emit(frozen);
        return Ok(());
    };
    context.publish()?;
    let place = context.locate(&signature_path(&frozen.path)?);
    if fs::read(&place).is_ok_and(|old| Entry::parse(old.trim_ascii()).is_err()) {
        context.set_aside(&place)?;
    }
    files::replace(&place, format!("{}\n", recording.sign(frozen)?.line()).as_bytes(), Durability::Synced)
}

fn as_digest(text: &str) -> Option<Digest> {
    parse_pin(Some(text)).ok().flatten()
}

fn is_json(value: &toml::Value) -> bool {
    match value {
        toml::Value::Float(number) => number.is_finite(),
        toml::Value::Datetime(_) => false,
        toml::Value::Array(items) => items.iter().all(is_json),
        toml::Value::Table(fields) => fields.values().all(is_json),
        _ => true,
    }
}

fn check_settings(settings: &Map<String, Value>) -> Result<()> {
    if let Some(key) = manifest::OWN_KEYS.into_iter().find(|&key| settings.contains_key(key)) {
        return Err(Error::bad_input(format!(
            "the manifest needs the name `{key}`, so no setting can have it"
        )));
    }
    let is_count =
        |value: &Value| value.is_null() || value.as_f64().is_some_and(|n| n >= 0.0 && n.fract() == 0.0);
    match ["epochs", "steps"].into_iter().find(|&key| settings.get(key).is_some_and(|value| !is_count(value)))
    {
        Some(key) => {
            Err(Error::bad_input(format!("`{key}` is {}, which is not a whole number from 0", settings[key])))
        }
        None => Ok(()),
    }
}

fn plan_signatures(plan: &Plan) -> Result<BTreeMap<String, Digest>> {
    let digest = |(name, text): (&String, &String)| match as_digest(text) {
        Some(digest) => Ok((name.clone(), digest)),
        None => Err(Error::bad_input(format!("the signature {name} is not a SHA-256 of 64 hex digits"))),
    };
    plan.signatures.iter().map(digest).collect()
}

/// What the stage and its plan say, which must not differ.
fn join<V: Serialize, M: IntoIterator<Item = (String, V)> + FromIterator<(String, V)>>(
    own: M,
    planned: M,
) -> Result<M> {
    let mut joined = BTreeMap::from_iter(own);
    for (name, value) in planned {
        let planned = canonical::to_string(&value);
        if let Some(own) = joined
            .insert(name.clone(), value)
            .map(|own| canonical::to_string(&own))
            .filter(|own| *own != planned)
        {
            return Err(Error::bad_input(format!("it has {planned} as {name}, but the stage has {own}"))
                .old_hint("give it in one place"));
        }
    }
    Ok(joined.into_iter().collect())
}

/// The plan's payload and its files to rebuild, checked against what it says of them.
fn planned<'a>(plan: &Plan, context: &Context<'a>) -> Result<(Vec<Input<'a>>, Vec<Input<'a>>)> {
    // They follow the spec's own inputs, in the plan's order.
    let input = |(file, position): (&Planned, usize)| {
        let input = context.input(position)?;
        file.check(&input.scan.artifact).map(|()| input)
    };
    let mut payload =
        plan.files().zip(context.spec().inputs.len()..).map(input).collect::<Result<Vec<_>>>()?;
    let maps = payload.split_off(plan.payload_files.len());
    Ok((payload, maps))
}

fn gather<'a>(inputs: impl Iterator<Item = Input<'a>>, context: &Context<'_>) -> Result<Files<'a>> {
    let name = |input: Input<'a>| {
        let artifact = &input.scan.artifact;
        let path = context.spec().folder.path_to(&artifact.path).unwrap_or(artifact.path.as_str());
        manifest::check_path(path)?;
        if artifact.r#type == ObjectType::Tree {
            return Err(
                Error::bad_input(format!("the plan lists the folder {path}")).old_hint("list its files")
            );
        }
        Ok((path.split('/').map(str::to_owned).collect(), input))
    };
    inputs.map(name).collect()
}

fn list(files: &Files<'_>) -> Vec<Listed> {
    let listed = |(path, input): (&Vec<String>, &Input<'_>)| Listed {
        path: path.join("/"),
        bytes: input.scan.artifact.size,
        sha256: input.scan.artifact.digest,
    };
    files.iter().map(listed).collect()
}

fn read_code(code: &Files<'_>) -> Result<archive::Files> {
    if code.values().map(|input| input.scan.artifact.size).sum::<u64>() > archive::MOST_BYTES {
        return Err(Error::bad_input(format!(
            "the code is over {}",
            indicatif::HumanBytes(archive::MOST_BYTES)
        ))
        .old_hint("move data and weights from `code` to `payload`"));
    }
    code.iter()
        .map(|(path, input)| Ok((path.join("/"), fs::read(&input.place).doing("read", &input.place)?)))
        .collect()
}
