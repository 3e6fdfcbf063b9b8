//! Takes the values that a run signs out of its files: parameters from its inputs, and metrics from its outputs. An
//! audit takes them out of the stored files again, with the same functions.

use std::{collections::BTreeMap, fs::File};

use ledger_schema::{
    Artifact, Body, ObjectRef, ObjectType, RunId, StageName, StagePath,
    body::{Parameter, Spec, StageFinished},
    manifest::Node,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use stagelog_replay::{Logged, history::Success};

use super::{Execution, StageInputError};
use crate::{
    audit::verify::Audit,
    base::{
        error::{Doing as _, Error, ErrorKind, Fact, Result},
        os::files,
        text,
    },
    formats::{
        loaded_file::LoadedFile,
        metrics::{self, LONGEST_METRICS_FILE_BYTES, MetricsFileError},
        values::{NestedValue, ValueFormat},
    },
    store::{
        objects::{Objects, Scan},
        temporary_list::TemporaryList,
    },
};

/// A parameter file may be as long as any other file of settings.
pub const LONGEST_PARAMETER_FILE_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum SignedValueError {
    #[error("{key} in {file} has changed since this run read the pipeline")]
    ParameterChanged { file: StagePath, key: String },
    #[error("the stage did not write its metrics as the file {path}, or it excludes that")]
    NoMetricsFile { path: StagePath },
    #[error("it signs the parameter {key} as {signed}, which its stored {file} does not bear out")]
    FalseParameter { file: StagePath, key: String, signed: String },
    #[error("it signs metrics that its outputs do not bear out: {}", text::some_of(names, 5))]
    FalseMetrics { names: Vec<String> },
}

impl Fact for SignedValueError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::ParameterChanged { .. } | Self::NoMetricsFile { .. } => ErrorKind::Failed,
            Self::FalseParameter { .. } | Self::FalseMetrics { .. } => ErrorKind::Damaged,
        }
    }
}

/// Returns a value as a spec records it.
pub fn parameter(file: Option<&StagePath>, key: String, value: &NestedValue) -> Parameter {
    let text = value.is_blurred_by_json().then(|| value.spelled(ValueFormat::Yaml));
    Parameter::builder().maybe_file(file.cloned()).key(key).value(value.to_json()).maybe_text(text).build()
}

/// Parses a parameter file.
pub fn parameter_table(file: &LoadedFile) -> Result<NestedValue> {
    let table = NestedValue::parse_table(&file.text()?, ValueFormat::of(&file.path));
    table.map_err(|error| Error::from(error).at(&file.path))
}

/// Returns the first parameter that `spec` has from this file, and that the file does not have with that value.
fn differing_parameter<'a>(spec: &'a Spec, path: &StagePath, file: &LoadedFile) -> Option<&'a Parameter> {
    let table = parameter_table(file).ok();
    let mut of_file = spec.parameters.iter().filter(|signed| signed.file.as_ref() == Some(path));
    of_file.find(|signed| {
        let found = table.as_ref().and_then(|table| table.locate(&signed.key));
        found.is_none_or(|(_, value)| parameter(Some(path), signed.key.clone(), value) != **signed)
    })
}

/// Returns the object at `path`, which is one of the outputs or a file in one.
fn file_among(outputs: &[Scan], path: &StagePath) -> Option<ObjectRef> {
    let output = outputs.iter().find(|output| output.artifact.path.contains(path))?;
    let Some(manifest) = &output.manifest else {
        return (output.artifact.path == *path).then(|| output.artifact.object());
    };
    match manifest.get(&output.artifact.path.path_to(path)?.as_bytes().into())? {
        &Node::File { digest, size, .. } => Some(ObjectRef { r#type: ObjectType::File, digest, size }),
        _ => None,
    }
}

/// Loads the files that a spec names as its metrics. `read` gives the bytes of one.
fn metrics_files(
    spec: &Spec,
    outputs: &[Scan],
    read: impl Fn(&StagePath, &ObjectRef) -> Result<Vec<u8>>,
) -> Result<Vec<LoadedFile>> {
    let mut loaded = Vec::new();
    for path in &spec.metrics {
        let Some(object) = file_among(outputs, path) else {
            return Err(SignedValueError::NoMetricsFile { path: path.clone() }.into());
        };
        if object.size > LONGEST_METRICS_FILE_BYTES {
            return Err(Error::from(MetricsFileError::TooLong).at(path));
        }
        loaded.push(LoadedFile { path: path.to_string(), bytes: read(path, &object)? });
    }
    Ok(loaded)
}

/// Loads the metrics files of a recorded run from the store.
pub fn stored_metrics_files(spec: &Spec, outputs: &[Artifact], objects: &Objects) -> Result<Vec<LoadedFile>> {
    let mut scans = Vec::new();
    for output in outputs.iter().filter(|output| spec.metrics.iter().any(|path| output.path.contains(path))) {
        scans.push(objects.describe(output)?);
    }
    metrics_files(spec, &scans, |_, object| objects.read(object))
}

impl Execution<'_> {
    /// Reads a file that was hashed a moment ago, and fails unless it still has those bytes.
    fn read_as_hashed(&self, path: &StagePath, hashed: &ObjectRef) -> Result<Vec<u8>> {
        let place = self.workspace.locate_as_read(path);
        let file = File::open(&place).doing("read", &place)?;
        let bytes = files::read_up_to(file, LONGEST_PARAMETER_FILE_BYTES).doing("read", &place)?;
        if ObjectRef::of(ObjectType::File, &bytes) != *hashed {
            return Err(StageInputError::TracedChanged { path: path.clone() }.into());
        }
        Ok(bytes)
    }

    /// Fails unless this version of a parameter file has the values that the spec says.
    pub(super) fn check_parameters_in(&self, input: &Artifact) -> Result<()> {
        let path = &input.path;
        let file = LoadedFile { path: path.to_string(), bytes: self.read_as_hashed(path, &input.object())? };
        match differing_parameter(&self.job.spec, path, &file) {
            Some(changed) => {
                Err(SignedValueError::ParameterChanged { file: path.clone(), key: changed.key.clone() }
                    .into())
            }
            None => Ok(()),
        }
    }

    pub(super) fn read_metrics(&self, outputs: &[Scan]) -> Result<BTreeMap<String, Value>> {
        let read = |path: &StagePath, object: &ObjectRef| self.read_as_hashed(path, object);
        metrics::signed_metrics(&metrics_files(&self.job.spec, outputs, read)?)
    }
}

/// The values that one event signs, with the files that they must come from.
#[derive(Serialize, Deserialize)]
struct ValueClaim {
    index: u64,
    spec: Spec,
    files: Vec<Artifact>,
    /// The metrics of a `stage.finished`. The claim of a `stage.started` is the parameters in its spec.
    metrics: Option<BTreeMap<String, Value>>,
}

impl ValueClaim {
    /// Returns the claim of a `stage.started`, unless no parameter of its spec is from a file.
    fn of_parameters(index: u64, spec: &Spec, inputs: &[Artifact]) -> Option<Self> {
        let paths = spec.parameter_files();
        if paths.is_empty() {
            return None;
        }
        let files = inputs.iter().filter(|input| paths.contains(&input.path)).cloned().collect();
        Some(Self { index, spec: spec.clone(), files, metrics: None })
    }

    /// Returns the claim of a `stage.finished`, unless its spec has no metrics.
    fn of_metrics(index: u64, spec: &Spec, finished: &StageFinished) -> Option<Self> {
        if spec.metrics.is_empty() {
            return None;
        }
        let metrics = Some(finished.metrics.clone());
        Some(Self { index, spec: spec.clone(), files: finished.outputs.clone(), metrics })
    }

    /// Holds the values against the stored files. Returns false if the store does not have those.
    fn check(&self, objects: &Objects) -> Result<bool, SignedValueError> {
        match &self.metrics {
            Some(signed) => self.check_metrics(signed, objects),
            None => self.check_parameters(objects),
        }
    }

    fn check_parameters(&self, objects: &Objects) -> Result<bool, SignedValueError> {
        let mut has_all = true;
        for input in &self.files {
            let mut file = LoadedFile { path: input.path.to_string(), bytes: Vec::new() };
            // No run reads a longer file, so that one bears out nothing.
            if input.size <= LONGEST_PARAMETER_FILE_BYTES {
                let Ok(bytes) = objects.read(&input.object()) else {
                    has_all = false;
                    continue;
                };
                file.bytes = bytes;
            }
            if let Some(false_one) = differing_parameter(&self.spec, &input.path, &file) {
                let signed = text::abridged(&false_one.spelled(), 80);
                return Err(SignedValueError::FalseParameter {
                    file: input.path.clone(),
                    key: false_one.key.clone(),
                    signed,
                });
            }
        }
        Ok(has_all)
    }

    fn check_metrics(
        &self,
        signed: &BTreeMap<String, Value>,
        objects: &Objects,
    ) -> Result<bool, SignedValueError> {
        let found = match stored_metrics_files(&self.spec, &self.files, objects) {
            Ok(stored) => metrics::signed_metrics(&stored).unwrap_or_default(),
            // An object that is absent or damaged is for the audit of the objects to report.
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Damaged) => {
                return Ok(false);
            }
            Err(_) => BTreeMap::new(),
        };
        compare_metrics(signed, &found)?;
        Ok(true)
    }
}

/// Fails unless the metrics that a run has signed are those that were found in its files.
pub fn compare_metrics(
    signed: &BTreeMap<String, Value>,
    found: &BTreeMap<String, Value>,
) -> Result<(), SignedValueError> {
    let mut names: Vec<_> = signed.keys().chain(found.keys()).cloned().collect();
    names.retain(|name| signed.get(name) != found.get(name));
    names.sort();
    names.dedup();
    if names.is_empty() { Ok(()) } else { Err(SignedValueError::FalseMetrics { names }) }
}

/// A fold over the events that gathers all signed parameters and metrics.
#[derive(Default)]
pub struct SignedValues {
    claims: TemporaryList<ValueClaim>,
    /// The number of events with values. If they are only counted, there are no `claims`.
    events: usize,
    is_only_counted: bool,
    /// The spec of each running stage that has metrics.
    running: BTreeMap<(RunId, StageName), Spec>,
}

impl SignedValues {
    /// Starts the fold. An audit that reads no objects need not keep the values of every run.
    pub fn for_audit(reads_objects: bool) -> Self {
        Self { is_only_counted: !reads_objects, ..Self::default() }
    }

    /// Holds the values of one run against its stored files, as far as the store has those.
    pub fn check_run(run: &Success, objects: &Objects) -> Result<(), SignedValueError> {
        let parameters = ValueClaim::of_parameters(run.index, run.spec(), &run.started.inputs);
        let metrics = ValueClaim::of_metrics(run.index, run.spec(), &run.finished);
        for claim in parameters.into_iter().chain(metrics) {
            claim.check(objects)?;
        }
        Ok(())
    }

    /// Takes the next event.
    pub fn note(&mut self, logged: &Logged) -> Result<()> {
        let Some(claim) = self.claim_of(logged) else { return Ok(()) };
        self.events += 1;
        if !self.is_only_counted {
            self.claims.push(&claim)?;
        }
        Ok(())
    }

    fn claim_of(&mut self, logged: &Logged) -> Option<ValueClaim> {
        let stage = logged.event().stage.as_ref()?;
        let key = || (logged.event().run, stage.clone());
        match logged.witnessed() {
            Some(Body::StageStarted(started)) => {
                if !started.spec.metrics.is_empty() {
                    self.running.insert(key(), started.spec.clone());
                }
                ValueClaim::of_parameters(logged.index(), &started.spec, &started.inputs)
            }
            Some(Body::StageFinished(finished)) => {
                let spec = self.running.remove(&key())?;
                ValueClaim::of_metrics(logged.index(), &spec, finished)
            }
            _ => None,
        }
    }

    /// Holds all values against the stored files, and notes the result in `audit`. With no store, the user has not
    /// asked for objects to be read.
    pub fn report(&self, objects: Option<&Objects>, audit: &mut Audit) -> Result<()> {
        if self.events == 0 || !audit.problems.is_empty() {
            return Ok(());
        }
        let subject =
            |events: usize| format!("the parameters and metrics in {}", text::count(events, "event"));
        let Some(objects) = objects else {
            audit
                .unchecked
                .push(format!("{}; --objects holds them against their files", subject(self.events)));
            return Ok(());
        };
        let mut checked = 0;
        let mut unchecked = 0;
        for claim in self.claims.iter() {
            let claim = claim?;
            match claim.check(objects) {
                Ok(true) => checked += 1,
                Ok(false) => unchecked += 1,
                Err(error) => {
                    audit.problem(
                        Some(claim.index),
                        Error::from(error).at(format_args!("event {}", claim.index)),
                    );
                }
            }
        }
        if checked > 0 {
            audit.checked.push(format!("{}, against the stored files", subject(checked)));
        }
        if unchecked > 0 {
            audit.unchecked.push(format!("{}, whose files are not stored", subject(unchecked)));
        }
        Ok(())
    }
}
