//! The kinds of stage. A new kind is one module here, a line in [`build`], and its events.
//!
//! Invariant: a recorded spec means the same for ever. A kind's output bytes never change for
//! settings that it once accepted, and a new setting is not serialised while it has its default.

mod acquire;
mod bench_baseline;
pub mod bench_compare;
pub mod command;
pub mod data_set;
mod engine;
mod episode_features;
mod features;
pub mod handoff;
mod image;
mod image_build;
mod install;
mod lock;
pub mod profile;
mod profile_audit;
mod split;
mod split_summary;
mod window_features;

use ledger_schema::{Artifact, Digest, body::Spec};
use schemars::{Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer};

#[cfg(any(test, feature = "fuzz"))]
pub use engine::{triton::check_addition, trtexec::Binding};

use self::command::Command;
use crate::{
    base::{
        error::{Error, Result},
        settings::Invalid,
    },
    stage::{Kind, LOCK, Outputs},
    store::objects::Pattern,
};

macro_rules! kinds {
    ($($name:expr => $stage:ty,)*) => {
        pub const KINDS: &[&str] = &[$($name),*];

        /// Reads the settings of a kind. `None` if there is no such kind.
        pub fn build<'de, D: Deserializer<'de>>(kind: &str, settings: D) -> Option<Result<Box<dyn Kind>, D::Error>> {
            $(if kind == $name {
                return Some(<$stage>::deserialize(settings).map(|stage| Box::new(stage) as _));
            })*
            None
        }

        /// The JSON Schema of each kind's settings.
        pub fn schemas(generator: &mut SchemaGenerator) -> impl Iterator<Item = (&'static str, Schema)> + use<> {
            [$(($name, generator.subschema_for::<$stage>())),*].into_iter()
        }
    };
}

kinds! {
    command::KIND => Command,
    LOCK => lock::Lock,
    "acquire" => acquire::Acquire,
    "window-features" => window_features::WindowFeatures,
    "episode-features" => episode_features::EpisodeFeatures,
    "split" => split::Split,
    "split-summary" => split_summary::SplitSummary,
    "handoff" => handoff::Handoff,
    "image" => image::Image,
    "image-build" => image_build::ImageBuild,
    "engine" => engine::Engine,
    "install" => install::Install,
    "bench-compare" => crate::formats::bench::Settings,
    "profile" => profile::Profile,
    "profile-audit" => crate::formats::profile::audit::Files,
}

/// The stage that a recorded spec describes.
pub fn recorded(spec: &Spec) -> Result<Box<dyn Kind>> {
    let unknown = |cause: String| {
        Error::unavailable(format!("this build cannot run its spec: {cause}")).old_hint("upgrade stagelog")
    };
    if let Some(setting) = spec.unknown.keys().chain(spec.resources.unknown.keys()).next() {
        return Err(unknown(format!("the setting {setting:?} is unknown")));
    }
    let stage = build(&spec.kind, &spec.params)
        .ok_or_else(|| unknown(format!("the kind {:?} is unknown", spec.kind)))?;
    let stage = stage.map_err(|error| unknown(error.to_string()))?;
    stage.validate().map_err(|invalid| unknown(invalid.message))?;
    if matches!(stage.declaration().outputs, Outputs::One | Outputs::Candidate) && spec.outputs.len() != 1 {
        return Err(unknown(format!("the kind {} has one output", spec.kind)));
    }
    Ok(stage)
}

/// Publishers write digests in either case, and some with a prefix.
fn parse_pin(pin: Option<&str>) -> Result<Option<Digest>> {
    Ok(pin.map(|pin| pin.trim().to_lowercase().trim_start_matches("sha256:").parse()).transpose()?)
}

fn check_pin(pin: Option<&str>, input: &Artifact) -> Result<()> {
    parse_pin(pin)?.filter(|&pin| pin != input.digest).map_or(Ok(()), |pin| {
        Err(Error::bad_input(format!(
            "{} has the SHA-256 {}, but is pinned to {pin}",
            input.path, input.digest
        ))
        .old_hint("fetch it again; change `sha256` only if you mean to use other data"))
    })
}

fn check_patterns(key: &'static str, patterns: &[String]) -> Result<(), Invalid> {
    let check =
        |text: &String| Pattern::new(text).map(drop).map_err(|error| Invalid { key, message: error.message });
    patterns.iter().try_for_each(check)
}

/// Refuses a list of names that is empty, or has one twice.
fn check_names(key: &'static str, names: &[&String]) -> Result<(), Invalid> {
    Invalid::unless(!names.is_empty(), key, format_args!("`{key}` is empty"))?;
    repeated(names)
        .map_or(Ok(()), |name| Invalid::unless(false, key, format_args!("`{key}` has {name} twice")))
}

/// The first item that an earlier one equals.
fn repeated<T: PartialEq>(items: &[T]) -> Option<&T> {
    items.iter().enumerate().find(|(at, item)| items[..*at].contains(item)).map(|(_, item)| item)
}
