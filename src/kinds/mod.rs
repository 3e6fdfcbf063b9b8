//! The kinds of stage. A new kind is one module here, a line in `kinds!`, and its events.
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
mod pin;
pub mod profile;
mod profile_audit;
mod recorded;
mod split;
mod split_summary;
mod validation;
mod window_features;

use schemars::{Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer};

pub use acquire::AcquireError;
pub use engine::{BuildEngineError, EngineCheckError, EngineProbeError, EngineReuseError};
#[cfg(any(test, feature = "fuzz"))]
pub use engine::{triton::check_addition, trtexec::Binding};
pub use episode_features::EpisodeError;
pub use image::ImagePinError;
pub use image_build::ImageBuildError;
pub use install::InstallError;
pub use pin::PinMismatch;
pub use recorded::{UnrunnableSpec, recorded};
pub use split::{MaskError, SplitError};
pub use split_summary::SplitSummaryError;
pub use window_features::WindowError;

use self::{
    command::CommandKind,
    pin::{check_pin, digest_at, parse_pin},
    validation::{check_names, check_patterns, check_pin_spelling, invalid, repeated},
};
use crate::stage::{Kind, LOCK};

/// Makes `KINDS`, `build` and `schemas` from one list of names and types, so that they cannot disagree.
macro_rules! kinds {
    ($($name:expr => $stage:ty,)*) => {
        /// The name of every kind.
        pub const KINDS: &[&str] = &[$($name),*];

        /// Reads the settings of a kind. Returns `None` if there is no such kind.
        pub fn build<'de, D: Deserializer<'de>>(kind: &str, settings: D) -> Option<Result<Box<dyn Kind>, D::Error>> {
            $(if kind == $name {
                return Some(<$stage>::deserialize(settings).map(|stage| Box::new(stage) as _));
            })*
            None
        }

        /// Returns the JSON Schema of each kind's settings.
        pub fn schemas(generator: &mut SchemaGenerator) -> impl Iterator<Item = (&'static str, Schema)> + use<> {
            [$(($name, generator.subschema_for::<$stage>())),*].into_iter()
        }
    };
}

kinds! {
    command::KIND => CommandKind,
    LOCK => lock::LockKind,
    "acquire" => acquire::Acquire,
    "window-features" => window_features::WindowFeatures,
    "episode-features" => episode_features::EpisodeFeatures,
    "split" => split::Split,
    "split-summary" => split_summary::SplitSummary,
    "handoff" => handoff::Handoff,
    "image" => image::ImageKind,
    "image-build" => image_build::ImageBuild,
    "engine" => engine::EngineKind,
    "install" => install::Install,
    "bench-compare" => crate::formats::bench::BenchSettings,
    "profile" => profile::Profile,
    "profile-audit" => crate::formats::profile::audit::Files,
}
