//! Says how a stage would be replayed, without running anything.

use serde::Serialize;
use stagelog_replay::{
    history::Success,
    plan::{self, Step},
};

use super::Replayer;
use crate::{base::error::Error, kinds::command};

/// How a stage is replayed.
#[derive(Clone, Copy, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RerunWay {
    /// All its outputs are `observed`, so they are only hashed again.
    Rehash,
    /// Its command runs on this host.
    Host,
    /// Its command runs in its recorded image.
    Container,
    /// It is of a kind that stagelog itself carries out.
    BuiltIn,
}

impl RerunWay {
    pub fn word(self) -> &'static str {
        match self {
            Self::Rehash => "rehash",
            Self::Host => "host",
            Self::Container => "container",
            Self::BuiltIn => "built-in",
        }
    }
}

/// What a replay would do with one stage.
pub struct RerunPreview {
    pub way: RerunWay,
    /// Why the stage would not be run.
    pub refusal: Option<Error>,
}

impl Replayer<'_> {
    pub fn preview(&self, run: &Success) -> RerunPreview {
        if plan::step(run.spec()) == Step::Rehash {
            return RerunPreview { way: RerunWay::Rehash, refusal: None };
        }
        let way = if self.runs_command_on_host(run) {
            RerunWay::Host
        } else if command::is(run.spec()) {
            RerunWay::Container
        } else {
            RerunWay::BuiltIn
        };
        RerunPreview { way, refusal: self.allowed_job(run).err() }
    }
}
