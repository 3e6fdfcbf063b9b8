//! Compares each output that has no digest in a snapshot's projections with its reference.
//!
//! Invariant: every output is compared, or is named as not checked.

use std::sync::Arc;

use ledger_schema::{
    Artifact, ObjectRef, ObjectType, StageName, StagePath,
    body::{self, Contract},
    manifest::{Manifest, Node},
};
use serde_json::Value;
use stagelog_replay::{
    history::Success,
    snapshot::{self, Coverage, CoveredOutput, Difference},
};

use super::{
    changed::has_digest,
    references::{OutputReference, ReferenceFiles, SnapshotReferences, StageReferences},
};
use crate::{
    base::{
        error::{ErrorKind, Result},
        os::files::os_path,
        text,
    },
    formats::diff::{self, MemberPatterns, Side, Terms},
    rerun::{decide::output::ContentDigests, outputs::recorded_side},
    stage::Workspace,
    store::objects::Objects,
};

/// This many of the differences in one output are listed.
const MOST_DIFFERENCES: usize = 10;

/// An output of which a check says nothing.
pub struct UncheckedOutput {
    pub stage: StageName,
    pub path: StagePath,
    pub reason: String,
}

/// What the references of a snapshot have shown.
#[derive(Default)]
pub struct OutputFindings {
    pub differences: Vec<Difference>,
    pub unchecked: Vec<UncheckedOutput>,
    /// What a pass rests on that is no rounding, and which contracts leave nothing to compare.
    pub warnings: Vec<String>,
}

/// How one output stands against its reference.
enum ReferenceMatch {
    Holds {
        weak_points: Vec<String>,
    },
    /// It breaks its contract. The list of places is empty if only digests show that.
    Differs {
        places: Vec<body::Difference>,
    },
    Unknown {
        reason: String,
    },
}

/// Where the bytes of the ledger's outputs are to be had.
#[derive(Clone, Copy)]
pub struct OutputFiles<'a> {
    pub objects: &'a Objects,
    pub live: &'a Workspace,
}

impl OutputFiles<'_> {
    /// Checks the outputs of `runs`. `stages` is the snapshot's projection of that name, if it lists one.
    pub(super) fn check(
        self,
        runs: &[Success],
        stages: Option<&Value>,
        references: &SnapshotReferences,
    ) -> Result<OutputFindings> {
        let mut findings = OutputFindings::default();
        for output in snapshot::coverage(runs) {
            let path = &output.declared.path;
            let projected = stages.map(|stages| &stages[output.run.name.as_str()]["outputs"][path.as_str()]);
            // An output that the snapshot does not know of has failed the check already.
            if projected.is_some_and(Value::is_null) {
                continue;
            }
            findings.warn(&output, self.empty_terms(&output));
            if projected.is_some_and(has_digest) {
                continue;
            }
            match output.coverage {
                Coverage::Engine => {
                    findings.skip(&output, "it is an engine's candidate, whose bytes may vary")
                }
                Coverage::Measurement => findings.skip(&output, "it is a measurement"),
                Coverage::FromMeasurement => findings.skip(&output, "it is made from a measurement"),
                Coverage::Digest | Coverage::Reference => match references.find(&output.run.name, path) {
                    Some((stage, reference)) => {
                        findings.add(&output, stage, reference, self.compare(&output, reference)?)
                    }
                    None => findings.skip(
                        &output,
                        "the snapshot has nothing to compare it with; write the snapshot again",
                    ),
                },
            }
        }
        Ok(findings)
    }

    fn empty_terms(self, output: &CoveredOutput<'_>) -> Vec<String> {
        let declared = output.declared;
        // Most outputs have no volatile values, and need not be opened.
        if !declared.sets_values_aside() {
            return Vec::new();
        }
        let found = self
            .side(output)
            .and_then(|side| diff::empty_terms(&side, declared.path.as_str(), terms_of(output)));
        match found {
            Ok(sentence) => Vec::from_iter(sentence),
            Err(error) => vec![format!("what its contract leaves to compare was not checked: {error}")],
        }
    }

    fn side(self, output: &CoveredOutput<'_>) -> Result<Side> {
        recorded_side(output.run, output.written, self.objects, self.live)
    }

    fn compare(self, output: &CoveredOutput<'_>, reference: &OutputReference) -> Result<ReferenceMatch> {
        let then = &reference.artifact;
        let now = output.written;
        let contract = output.declared.compare;
        // No contract forgives a file in place of a folder, or a changed executable bit.
        if then.r#type != now.r#type || then.executable != now.executable {
            return Ok(ReferenceMatch::Differs { places: Vec::new() });
        }
        let content = ContentDigests::of(then, now);
        if then.is_same_as(now) || (contract.looks_inside() && content == ContentDigests::Equal) {
            return Ok(ReferenceMatch::Holds { weak_points: Vec::new() });
        }

        let digests_decide = content.verdict(contract).is_some() || !contract.looks_inside();
        match self.compare_bytes(output, reference) {
            Ok(found @ ReferenceMatch::Differs { .. }) => Ok(found),
            // Damage of any sort is reported. Digests must not stand in for a damaged object.
            Err(error) if error.kind() == ErrorKind::Damaged => Err(error),
            Ok(_) | Err(_) if digests_decide => Ok(ReferenceMatch::Differs { places: Vec::new() }),
            Ok(found) => Ok(found),
            Err(error) => Ok(ReferenceMatch::Unknown {
                reason: format!("its content differs, and nothing shows by how much: {error}"),
            }),
        }
    }

    fn compare_bytes(
        self,
        output: &CoveredOutput<'_>,
        reference: &OutputReference,
    ) -> Result<ReferenceMatch> {
        let files = Arc::new(reference.unpack(self.objects)?);
        let manifest = reference.manifest(self.objects)?;
        let then = Side::in_store(files.clone(), reference.artifact.object(), manifest.clone());
        let whole = compare_sides(
            &then,
            &self.side(output)?,
            output.declared.path.as_str(),
            terms_of(output),
            output,
        );
        match (whole, manifest) {
            // A folder may have one large file with no copy, beside the small ones that hold its results.
            (Err(error), Some(manifest)) if error.kind() == ErrorKind::Unavailable => {
                self.compare_file_by_file(output, &manifest, &files)
            }
            (whole, _) => whole,
        }
    }

    fn compare_file_by_file(
        self,
        output: &CoveredOutput<'_>,
        then: &Manifest,
        files: &Arc<ReferenceFiles>,
    ) -> Result<ReferenceMatch> {
        let patterns = MemberPatterns::of(terms_of(output));
        let compared = |mut manifest: Manifest| {
            manifest.retain(|name, _| patterns.terms_of(&name.to_string()).is_some());
            manifest
        };
        let then = compared(then.clone());
        let now = compared(self.objects.manifest(&output.written.object())?);
        if !then.keys().eq(now.keys()) {
            return Ok(ReferenceMatch::Differs { places: Vec::new() });
        }
        let mut places = Vec::new();
        let mut unknown = Vec::new();
        for ((name, old), new) in then.iter().zip(now.values()).filter(|((_, old), new)| old != new) {
            let Some((old_file, new_file)) = comparable_files(old, new) else {
                return Ok(ReferenceMatch::Differs { places: Vec::new() });
            };
            let old_side = Side::in_store(files.clone(), old_file, None);
            let new_side = if self.objects.has(&new_file) {
                Side::in_store(Arc::new(self.objects.clone()), new_file, None)
            } else {
                // The whole folder was opened, so what the store lacks is in the project as it was recorded.
                Side::at(&self.live.locate(&output.written.path).join(os_path(name)), None)
            };
            let terms = patterns.terms_of(&name.to_string()).expect("the others were left out");
            match compare_sides(&old_side, &new_side, &name.to_string(), terms, output) {
                Ok(ReferenceMatch::Differs { places: found }) => {
                    for mut place in found {
                        let separator = if place.member.is_empty() { "" } else { "!" };
                        place.member = format!("{name}{separator}{}", place.member);
                        places.push(place);
                    }
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Unavailable => unknown.push(name),
                Err(error) => return Err(error),
            }
        }
        if !places.is_empty() {
            return Ok(ReferenceMatch::Differs { places });
        }
        let reason = format!(
            "its content differs, and there is no copy of {} to show by how much",
            text::some_of(&unknown, 3)
        );
        Ok(ReferenceMatch::Unknown { reason })
    }
}

/// Returns the objects of two entries of a folder, if both are files and they differ in nothing but their bytes.
fn comparable_files(old: &Node, new: &Node) -> Option<(ObjectRef, ObjectRef)> {
    let file = |node: &Node| match *node {
        Node::File { digest, size, executable } => {
            Some((ObjectRef { r#type: ObjectType::File, digest, size }, executable))
        }
        _ => None,
    };
    let (old_file, was_executable) = file(old)?;
    let (new_file, is_executable) = file(new)?;
    if was_executable == is_executable { Some((old_file, new_file)) } else { None }
}

fn terms_of<'a>(output: &CoveredOutput<'a>) -> Terms<'a> {
    Terms::recorded(output.declared, output.written)
}

fn compare_sides(
    then: &Side,
    now: &Side,
    name: &str,
    terms: Terms<'_>,
    output: &CoveredOutput<'_>,
) -> Result<ReferenceMatch> {
    let mut found = diff::compare(then, now, name, terms)?;
    if output.declared.compare.accepts(found.verdict) {
        return Ok(ReferenceMatch::Holds { weak_points: found.weak_points(terms) });
    }
    found.differences.retain(|difference| difference.verdict == found.verdict);
    Ok(ReferenceMatch::Differs { places: found.differences })
}

/// Says whether an output may differ from its reference only because it was made from bytes that are free to vary.
///
/// A tolerance is never excused so. It is the user's word on how far a result may move, whatever moves it.
fn may_follow_its_inputs(output: &CoveredOutput<'_>, then: &StageReferences) -> bool {
    let inputs = &output.run.started.inputs;
    if matches!(output.declared.compare, Contract::Tolerance(_)) || inputs.len() != then.inputs.len() {
        return false;
    }
    let changed: Vec<usize> =
        (0..inputs.len()).filter(|&input| inputs[input].digest != then.inputs[input]).collect();
    !changed.is_empty() && changed.iter().all(|&input| output.varying_inputs[input])
}

impl OutputFindings {
    fn add(
        &mut self,
        output: &CoveredOutput<'_>,
        stage: &StageReferences,
        reference: &OutputReference,
        found: ReferenceMatch,
    ) {
        // What is found inside a file quotes it, and may quote a secret that is packed there.
        let may_quote = output.run.spec().secrets.is_empty();
        match found {
            ReferenceMatch::Holds { weak_points } if may_quote || weak_points.is_empty() => {
                self.warn(output, weak_points)
            }
            ReferenceMatch::Holds { .. } => {
                self.warn(output, vec!["the tolerance covered a change that is no rounding".to_owned()]);
            }
            ReferenceMatch::Unknown { reason } => self.skip(output, &reason),
            ReferenceMatch::Differs { .. } if may_follow_its_inputs(output, stage) => {
                self.skip(output, "it differs, but so do the bytes of an input that is free to vary");
            }
            ReferenceMatch::Differs { places } if may_quote && !places.is_empty() => {
                let listed = places.iter().take(MOST_DIFFERENCES);
                self.differences.extend(listed.map(|place| difference_at(output, place)));
            }
            ReferenceMatch::Differs { .. } => {
                let then = identity(&reference.artifact);
                self.differences.push(Difference::new(
                    path_of(output),
                    Some(then),
                    Some(identity(output.written)),
                ));
            }
        }
    }

    fn skip(&mut self, output: &CoveredOutput<'_>, reason: &str) {
        let path = output.declared.path.clone();
        self.unchecked.push(UncheckedOutput {
            stage: output.run.name.clone(),
            path,
            reason: reason.to_owned(),
        });
    }

    fn warn(&mut self, output: &CoveredOutput<'_>, sentences: Vec<String>) {
        self.warnings
            .extend(sentences.iter().map(|sentence| format!("{}: {sentence}", output.declared.path)));
    }
}

fn path_of(output: &CoveredOutput<'_>) -> Vec<String> {
    vec![output.run.name.to_string(), "outputs".to_owned(), output.declared.path.to_string()]
}

/// Describes a difference inside an output by its two values, or if it has none, in words.
fn difference_at(output: &CoveredOutput<'_>, found: &body::Difference) -> Difference {
    let mut path = path_of(output);
    path.extend([&found.member, &found.place].into_iter().filter(|step| !step.is_empty()).cloned());
    // Most values are spelled as JSON already. One that is cut short, or is no JSON, stays text.
    let value = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
    match &found.values {
        Some([then, now]) => Difference::new(path, Some(value(then)), Some(value(now))),
        None => Difference::new(path, None, Some(found.summary.as_str().into())),
    }
}

fn identity(artifact: &Artifact) -> Value {
    let field = if artifact.r#type == ObjectType::Tree { "tree_sha256" } else { "sha256" };
    let mut identity = serde_json::json!({ field: artifact.digest });
    if artifact.executable {
        identity["executable"] = true.into();
    }
    identity
}
