//! A training plan: JSON from an earlier stage, with the files, digests and settings of a run.

use std::collections::BTreeMap;

use ledger_schema::{Artifact, StagePath, canonical};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    base::{
        error::{Error, Result},
        os::files,
    },
    kinds::{handoff::manifest, parse_pin},
    stage::Input,
};

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct Plan {
    /// The plan's own, which is no setting.
    #[serde(rename = "format")]
    _format: Option<Value>,
    #[serde(default, alias = "payload")]
    pub payload_files: Vec<Planned>,
    #[serde(default)]
    pub rebuild_maps: Vec<Planned>,
    #[serde(default)]
    pub signatures: BTreeMap<String, String>,
    #[serde(flatten)]
    pub settings: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a file must be a path, or an object with `path` and perhaps `bytes` and `sha256`"
)]
pub enum Planned {
    Path(String),
    Described(Described),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Described {
    path: String,
    bytes: Option<u64>,
    sha256: Option<String>,
}

impl Plan {
    pub fn read(input: &Input<'_>) -> Result<Self> {
        let read = || {
            // This refuses a key that is given twice, and an integer that a reader might round.
            let text = files::read_long_text(&input.place)?;
            canonical::respell(&text).map_err(Error::bad_input)?;
            let plan: Self = serde_json::from_str(&text).map_err(Error::bad_input)?;
            plan.files().try_for_each(|file| file.path().map(drop))?;
            Ok::<_, Error>(plan)
        };
        read().map_err(|error| error.at(&input.scan.artifact.path))
    }

    pub fn files(&self) -> impl Iterator<Item = &Planned> {
        self.payload_files.iter().chain(&self.rebuild_maps)
    }
}

impl Planned {
    /// From the pipeline's folder, in normal form.
    pub fn path(&self) -> Result<String> {
        let (Self::Path(path) | Self::Described(Described { path, .. })) = self;
        let path = StagePath::project().join(path)?.to_string();
        manifest::check_path(&path).map(|()| path)
    }

    /// Holds the file against what the plan says of it.
    pub fn check(&self, file: &Artifact) -> Result<()> {
        let Self::Described(Described { path, bytes, sha256 }) = self else { return Ok(()) };
        let difference = match (bytes, parse_pin(sha256.as_deref())?) {
            (Some(bytes), _) if *bytes != file.size => {
                format!("has {} bytes, but the plan says {bytes}", file.size)
            }
            (_, Some(digest)) if digest != file.digest => {
                format!("has the SHA-256 {}, but the plan says {digest}", file.digest)
            }
            _ => return Ok(()),
        };
        Err(Error::failed(format!("{path} {difference}"))
            .old_hint("make the plan again, or put the planned data back"))
    }
}
