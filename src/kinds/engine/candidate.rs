//! The small files of a candidate folder. Their bytes depend on nothing but the engine and the spec.

use std::{collections::BTreeMap, fs, num::NonZeroU32, path::Path};

use ledger_schema::{Digest, StagePath, body::Recipe, canonical};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Engine, backend::Builder, settings::Backend, triton};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing,
        os::files,
    },
    formats::signature::{ANY, Signature},
    host::onnx::Provider,
};

pub const MANIFEST: &str = "manifest.json";
pub const PROFILE: &str = "profile.json";
pub const CONFIG: &str = "config.pbtxt";
pub const WEIGHTS: &str = "model.onnx.data";
pub const TIMING_CACHE: &str = "timing.cache";

/// The SHA-256 of each of an engine's own files, by name.
pub type Files = BTreeMap<String, Digest>;

#[derive(Serialize, Deserialize)]
enum Format {
    #[serde(rename = "stagelog-profile-v1")]
    V1,
}

/// How an engine is to be served, and so what its contract check holds it to.
#[derive(Serialize, Deserialize)]
pub struct Profile {
    format: Format,
    pub name: String,
    pub backend: Backend,
    pub provider: Provider,
    pub batch: NonZeroU32,
    pub batched: bool,
    pub instances: NonZeroU32,
    #[serde(flatten)]
    pub signature: Signature,
}

impl Profile {
    /// From the source model. The engine has no say in it, except by [`Self::narrow`].
    pub(super) fn new(engine: &Engine, builder: &Builder<'_>, path: &StagePath) -> Self {
        let folder = path.as_str().rsplit('/').next().unwrap_or_default();
        Self {
            format: Format::V1,
            name: engine.name.as_deref().unwrap_or(folder).to_owned(),
            backend: engine.backend,
            provider: builder.provider,
            batch: engine.batch,
            batched: builder.probes.is_batched,
            instances: engine.instances,
            signature: builder.model.signature.clone(),
        }
    }

    /// Fixes the axes that the model leaves open and the engine does not. Triton refuses a
    /// configuration that promises more than its engine takes.
    pub(super) fn narrow(&mut self, engine: &Signature) {
        let Signature { inputs, outputs } = &mut self.signature;
        for (ports, built) in [(inputs, &engine.inputs), (outputs, &engine.outputs)] {
            for port in ports {
                let Some(built) = built.iter().find(|built| built.name == port.name && built.fits(port))
                else {
                    continue;
                };
                let axes = port.dims.iter_mut().zip(&built.dims).skip(self.batched.into());
                axes.filter(|(length, _)| **length == ANY).for_each(|(length, &fixed)| *length = fixed);
            }
        }
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        write_json(&folder.join(PROFILE), &json!(self))?;
        fs::write(folder.join(CONFIG), triton::config(self)).doing("write in", folder)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let text = files::read_text(&folder.join(PROFILE))?;
        serde_json::from_str(&text).map_err(|error| Error::bad_input(error).at(PROFILE))
    }
}

/// The names of an engine's own files in a folder.
pub fn engine_files(backend: Backend, folder: &Path) -> Vec<&'static str> {
    let has_weights = backend == Backend::OnnxRuntime && folder.join(WEIGHTS).exists();
    [backend.file()].into_iter().chain(has_weights.then_some(WEIGHTS)).collect()
}

pub fn engine_hash(files: &Files) -> Digest {
    match Vec::from_iter(files.values()).as_slice() {
        [only] => **only,
        _ => Digest::of(canonical::to_string(files)),
    }
}

/// Describes the engine that is in `folder`, and returns its files.
pub(super) fn write(folder: &Path, profile: &Profile, recipe: &Recipe) -> Result<Files> {
    let hash = |name: &str| Ok((name.to_owned(), hashing::hash_file(&folder.join(name))?.digest));
    let files: Files = engine_files(profile.backend, folder).into_iter().map(hash).collect::<Result<_>>()?;
    let format = if profile.backend == Backend::Trtexec { "TensorRT plan" } else { "optimised ONNX" };
    let manifest = json!({
        "format": "stagelog-candidate-v1",
        "engine": { "format": format, "sha256": engine_hash(&files), "files": files },
        "model": { "sha256": recipe.model, "weights": recipe.weights },
        "backend": recipe.backend,
        "provider": recipe.provider,
        "options": recipe.options,
    });
    write_json(&folder.join(MANIFEST), &manifest)?;
    profile.write(folder)?;
    Ok(files)
}

pub(super) fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, stagelog_replay::snapshot::render(value)).doing("write", path)
}
