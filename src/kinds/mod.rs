//! The kinds of stage. A new kind is one module here, a line in [`build`], and its events.
//!
//! Invariant: a recorded spec means the same for ever. A kind's output bytes never change for
//! settings that it once accepted, and a new setting is not serialised while it has its default.

mod acquire;
mod bench_compare;
pub mod command;
mod engine;
mod episode_features;
mod features;
mod handoff;
pub mod handoff_files;
mod image;
mod image_build;
mod install;
mod judgement;
mod lock;
mod profile;
mod profile_audit;
mod split;
mod split_summary;
mod traits;
mod window_features;

use std::path::{Path, PathBuf};

use ledger_schema::{
    Artifact, Digest, StageName, StagePath,
    body::{Gpus, Spec},
    canonical,
};
use schemars::{Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use stagelog_replay::history::Success;

#[cfg(any(test, feature = "fuzz"))]
pub use engine::{triton::check_addition, trtexec::Binding};
pub use judgement::{Judgement, Rerun};

pub use traits::{Need, Outputs, Traits};

use self::command::Command;
use crate::{
    base::{
        error::{Error, Result},
        settings::{Invalid, one_or_more},
    },
    host::environment::gpu::Device,
    stage::{Context, Input, Wishes, Workspace},
    store::objects::Pattern,
};

pub const LOCK: &str = "lock";

/// A kind of stage, with its settings.
pub trait Stage: Params + Send + Sync {
    /// Does the work. Inputs, outputs and events all go through `context`.
    fn run(&self, context: &mut Context<'_>) -> Result<()>;

    fn traits(&self) -> Traits {
        Traits::default()
    }

    /// The paths in the settings that are read. They come first among the spec's inputs.
    fn inputs(&self) -> Vec<&str> {
        Vec::new()
    }

    /// More files that are read, because the first input names them.
    fn referred_inputs(&self, _first: &Input<'_>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Patterns for more files that are read. See [`Pattern`].
    fn patterns(&self) -> Vec<&str> {
        Vec::new()
    }

    /// A folder of which it reads only the files that [`Self::search`] finds. It may lie outside the project.
    fn searches(&self) -> Option<&str> {
        None
    }

    /// `folder` is where that is on this host.
    fn search(&self, _folder: &Path, _spec: &Spec, _may_wait: bool) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    /// A stage that it is about, and so runs after.
    fn follows(&self) -> Option<&StageName> {
        None
    }

    /// Places that it changes, and that are not outputs: its events describe them, and they may lie outside
    /// the project.
    fn writes(&self, _spec: &Spec) -> Result<Vec<StagePath>> {
        Ok(Vec::new())
    }

    /// The GPUs that it needs, unless its spec asks for others.
    fn gpus(&self, _device: Option<Device>) -> Option<Gpus> {
        None
    }

    /// Reasons to run it again that its spec, inputs and outputs do not show.
    fn recheck(&self, _last: &Success, _live: &Workspace, _wishes: &Wishes) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Says whether a replay gave what was recorded.
    fn judge(&self, rerun: Rerun<'_>) -> Result<Judgement> {
        Ok(rerun.exactly())
    }

    /// Checks what the types of the settings cannot.
    fn validate(&self) -> Result<(), Invalid> {
        Ok(())
    }

    /// The user's own command, for a stage that runs one.
    fn command(&self) -> Option<&Command> {
        None
    }
}

/// The settings, as a spec records them.
pub trait Params {
    fn params(&self) -> Result<Map<String, Value>>;
}

impl<T: Serialize> Params for T {
    fn params(&self) -> Result<Map<String, Value>> {
        // By way of canonical text, so that they equal what is read back from the log.
        let text = canonical::respell(&serde_json::to_string(self).map_err(Error::bad_input)?);
        serde_json::from_str(&text.map_err(Error::bad_input)?).map_err(Error::bad_input)
    }
}

macro_rules! kinds {
    ($($name:expr => $stage:ty,)*) => {
        pub const KINDS: &[&str] = &[$($name),*];

        /// Reads the settings of a kind. `None` if there is no such kind.
        pub fn build<'de, D: Deserializer<'de>>(kind: &str, settings: D) -> Option<Result<Box<dyn Stage>, D::Error>> {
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
pub fn recorded(spec: &Spec) -> Result<Box<dyn Stage>> {
    let unknown = |cause: String| {
        Error::unavailable(format!("this build cannot run its spec: {cause}")).hint("upgrade stagelog")
    };
    if let Some(setting) = spec.unknown.keys().chain(spec.resources.unknown.keys()).next() {
        return Err(unknown(format!("the setting {setting:?} is unknown")));
    }
    let stage = build(&spec.kind, &spec.params)
        .ok_or_else(|| unknown(format!("the kind {:?} is unknown", spec.kind)))?;
    let stage = stage.map_err(|error| unknown(error.to_string()))?;
    stage.validate().map_err(|invalid| unknown(invalid.message))?;
    if matches!(stage.traits().outputs, Outputs::One | Outputs::Candidate) && spec.outputs.len() != 1 {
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
        .hint("fetch it again; change `sha256` only if you mean to use other data"))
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
