//! The built-in kinds of event, and what each one says.
//!
//! Invariant: a body only ever gains optional fields, and a default is never written. So old events
//! stay readable, and a reader can pass over the fields of a later release.
//!
//! Because they may gain fields, the structs cannot be written as literals. Each has a `builder()` instead.

use schemars::Schema;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Event, ObjectRef};

/// Defines a struct of the event format. Fields must be documented: that text is the schema's.
macro_rules! record {
    ($(#[$meta:meta])* $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema, bon::Builder)]
        #[builder(on(String, into))]
        #[non_exhaustive]
        pub struct $name { $($fields)* }
    };
}

mod benchmark;
mod data;
mod difference;
mod engine;
mod environment;
mod exact;
mod experiment;
mod handoff;
mod image;
mod keys;
mod ledger;
mod preflight;
mod profile;
mod python;
mod replay;
mod spec;
mod stage;
mod steps;

pub use benchmark::*;
pub use data::*;
pub use difference::*;
pub use engine::*;
pub use environment::*;
pub use exact::*;
pub use experiment::*;
pub use handoff::*;
pub use image::*;
pub use keys::*;
pub use ledger::*;
pub use preflight::*;
pub use profile::*;
pub use python::*;
pub use replay::*;
pub use spec::*;
pub use stage::*;
pub use steps::*;

/// Defines [`Body`], with a variant for each kind, and all that must name every kind.
macro_rules! kinds {
    ($($kind:literal => $name:ident,)*) => {
        /// The body of an event of a built-in kind.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        #[non_exhaustive]
        pub enum Body {
            $(#[doc = concat!("`", $kind, "`")] $name(Box<$name>),)*
        }

        $(
            impl $name {
                /// The kind of the events that have this body.
                pub const KIND: &str = $kind;
            }

            impl From<$name> for Body {
                fn from(body: $name) -> Self {
                    Self::$name(Box::new(body))
                }
            }
        )*

        impl Body {
            /// Every built-in kind.
            pub const KINDS: &[&str] = &[$($kind),*];

            /// The kind of the event that has this body.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $kind,)*
                }
            }

            fn parse_with(kind: &str, json: &str, unknown: Unknown) -> Result<Option<Self>, BodyError> {
                Ok(match kind {
                    $($kind => Some(parse::<$name>($kind, json, unknown)?.into()),)*
                    _ => None,
                })
            }
        }

        fn body_schema(kind: &str, generator: &mut schemars::SchemaGenerator) -> Option<Schema> {
            match kind {
                $($kind => Some(generator.subschema_for::<$name>()),)*
                _ => None,
            }
        }
    };
}

kinds! {
    "ledger.created" => LedgerCreated,
    "key.added" => KeyAdded,
    "key.rotated" => KeyRotated,
    "key.revoked" => KeyRevoked,
    "objects.collected" => ObjectsCollected,
    "run.pinned" => RunPinned,
    "run.unpinned" => RunUnpinned,
    "spool.adopted" => SpoolAdopted,
    "pipeline.declared" => PipelineDeclared,
    "preflight.checked" => PreflightChecked,
    "stage.started" => StageStarted,
    "stage.finished" => StageFinished,
    "stage.failed" => StageFailed,
    "stage.replayed" => StageReplayed,
    "stage.retired" => StageRetired,
    "steps.recorded" => StepsRecorded,
    "contract.loosened" => ContractLoosened,
    "protocol.locked" => ProtocolLocked,
    "protocol.changed" => ProtocolChanged,
    "source.acquired" => SourceAcquired,
    "source.rejected" => SourceRejected,
    "features.computed" => FeaturesComputed,
    "split.computed" => SplitComputed,
    "split.summarized" => SplitSummarized,
    "handoff.frozen" => HandoffFrozen,
    "handoff.received" => HandoffReceived,
    "image.resolved" => ImageResolved,
    "image.built" => ImageBuilt,
    "engine.built" => EngineBuilt,
    "engine.adopted" => EngineAdopted,
    "engine.resumed" => EngineResumed,
    "engine.checked" => EngineChecked,
    "engine.installed" => EngineInstalled,
    "hardlink.reused" => HardlinkReused,
    "benchmark.compared" => BenchmarkCompared,
    "profile.merged" => ProfileMerged,
    "profile.extracted" => ProfileExtracted,
    "profile.audited" => ProfileAudited,
    "profile.attached" => ProfileAttached,
}

/// A body that does not fit the schema of its kind.
#[derive(Debug, thiserror::Error)]
#[error("the body does not fit the schema of {kind}: {cause}")]
pub struct BodyError {
    kind: &'static str,
    cause: String,
}

impl BodyError {
    /// Whether the body has a choice, such as a contract, that a later release may have added.
    pub fn may_be_newer(&self) -> bool {
        // serde reports an unknown variant only in the words of its message.
        self.cause.contains("unknown variant") || self.cause.contains("expected map with a single key")
    }
}

/// What to do with a field that the schema does not have.
#[derive(Clone, Copy, PartialEq)]
enum Unknown {
    Ignore,
    Refuse,
}

impl Body {
    /// Reads the body of a logged event. `None` means that the kind is not built in.
    pub fn parse(kind: &str, json: &str) -> Result<Option<Self>, BodyError> {
        Self::parse_with(kind, json, Unknown::Ignore)
    }

    /// Reads a body that a user wrote, where an unknown field is more likely a typo than news.
    pub(crate) fn parse_exactly(kind: &str, json: &str) -> Result<Option<Self>, BodyError> {
        Self::parse_with(kind, json, Unknown::Refuse)
    }

    /// What a stage printed and used, if this event carries that.
    pub fn evidence(&self) -> Option<&Evidence> {
        match self {
            Self::StageFinished(finished) => Some(&finished.evidence),
            Self::StageFailed(failed) => failed.evidence.as_ref(),
            Self::StageReplayed(replayed) => replayed.evidence.as_ref(),
            Self::HandoffReceived(received) => received.evidence.as_ref(),
            _ => None,
        }
    }

    /// The logs and other stored evidence that this event refers to.
    pub fn attachments(&self) -> Vec<ObjectRef> {
        let mut objects = Vec::new();
        match self {
            Self::StageStarted(started) => {
                objects.extend(started.environment.python.as_ref().and_then(|python| python.lock));
            }
            Self::StepsRecorded(steps) => {
                objects.extend(steps.digests);
                objects.extend(steps.operators);
                objects.extend(steps.states.iter().flat_map(KeptState::objects));
            }
            Self::ImageBuilt(built) => objects.extend(built.files),
            Self::EngineChecked(checked) => {
                objects.extend(
                    [checked.log, checked.probes, checked.results, checked.expected].into_iter().flatten(),
                );
            }
            Self::BenchmarkCompared(compared) => {
                objects.extend(compared.first_files.iter().map(|file| file.object));
                objects.extend(compared.second_files.iter().map(|file| file.object));
                objects.extend(compared.report);
            }
            Self::SpoolAdopted(spool) => {
                objects.extend(&spool.objects);
                objects.push(spool.entries);
            }
            Self::ProfileMerged(profile) => objects.push(profile.merged),
            Self::ProfileAttached(profile) => objects.push(profile.merged),
            Self::ProfileAudited(audited) => objects.extend(audited.files.iter().map(|file| file.object)),
            _ => {}
        }
        if let Some(evidence) = self.evidence() {
            objects.extend(evidence.stdout);
            objects.extend(evidence.stderr);
        }
        objects
    }

    /// For an event that changes the keys: the index of the last one that did.
    pub fn previous_key_event(&self) -> Option<u64> {
        match self {
            Self::KeyAdded(added) => Some(added.previous),
            Self::KeyRotated(rotated) => Some(rotated.previous),
            Self::KeyRevoked(revoked) => Some(revoked.previous),
            _ => None,
        }
    }

    pub(crate) fn is_critical(&self) -> bool {
        matches!(self, Self::LedgerCreated(_)) || self.previous_key_event().is_some()
    }
}

fn parse<T: DeserializeOwned>(kind: &'static str, json: &str, unknown: Unknown) -> Result<T, BodyError> {
    let misfit = |cause| BodyError { kind, cause };
    // serde would also fill a struct from an array, which the schema forbids.
    if !json.trim_start().starts_with('{') {
        return Err(misfit("it is not an object".to_owned()));
    }
    if unknown == Unknown::Ignore
        && let Ok(body) = serde_json::from_str(json)
    {
        return Ok(body);
    }
    // This way is slower, but it can name the field that does not fit, and it notices unknown fields.
    let value: serde_json::Value = serde_json::from_str(json).map_err(|error| misfit(error.to_string()))?;
    let mut stray = None;
    let mut note = |path: serde_ignored::Path<'_>| stray = Some(path.to_string());
    let body = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note));
    if let Some(field) = stray
        && unknown == Unknown::Refuse
    {
        return Err(misfit(format!("unknown field `{field}`")));
    }
    body.map_err(|error| misfit(error.to_string()))
}

/// The JSON Schema of a whole event of a built-in kind.
pub fn event_schema(kind: &str) -> Option<serde_json::Value> {
    let mut generator = schemars::SchemaGenerator::default();
    let body = body_schema(kind, &mut generator)?;
    let reference = generator.subschema_for::<ObjectRef>();
    let mut schema = generator.into_root_schema_for::<Event>().to_value();
    schema["title"] = kind.into();
    schema["properties"]["kind"] = serde_json::json!({ "const": kind });
    schema["if"] =
        serde_json::json!({ "required": ["detached"], "properties": { "detached": { "const": true } } });
    schema["then"] = serde_json::json!({ "properties": { "body": reference } });
    schema["else"] = serde_json::json!({ "properties": { "body": body } });
    Some(schema)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_fields_are_read_past_but_cannot_be_asserted() {
        let json = r#"{"path":"stagelog.toml","stages":["a"],"later":1}"#;
        assert!(Body::parse("pipeline.declared", json).unwrap().is_some());
        let refusal = Body::parse_exactly("pipeline.declared", json).unwrap_err();
        assert!(refusal.to_string().ends_with("unknown field `later`"));
    }

    #[test]
    fn a_misfit_names_its_field() {
        let refusal = |json| Body::parse("pipeline.declared", json).unwrap_err().cause;
        assert!(refusal(r#"{"path":"a","stages":["a",""]}"#).starts_with("stages[1]: "));
        assert_eq!(refusal(r#"["a",[]]"#), "it is not an object");
    }
}
