//! The small files of a candidate folder. Their bytes depend on nothing but the engine and the spec.

use std::{collections::BTreeMap, fs, num::NonZeroU32, path::Path};

use ledger_schema::{Digest, StagePath, body::Recipe, canonical};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{BuildEngineError, builder::EngineBuilder, settings::EngineBackend, triton};
use crate::{
    base::{
        error::{Doing as _, Result},
        hashing,
        os::files,
    },
    formats::signature::{ANY, Port, Signature},
    host::onnx::{Precision, Provider},
    store::objects::Scan,
};

pub const MANIFEST: &str = "manifest.json";
pub const PROFILE: &str = "profile.json";
pub const CONFIG: &str = "config.pbtxt";
pub const WEIGHTS: &str = "model.onnx.data";
pub const TIMING_CACHE: &str = "timing.cache";

/// The SHA-256 of each of an engine's own files, by name.
pub type EngineFiles = BTreeMap<String, Digest>;

#[derive(Serialize, Deserialize)]
enum ServingProfileFormat {
    #[serde(rename = "stagelog-profile-v1")]
    V1,
    /// It has a precision. A release that would pass over that, and write a weaker configuration, refuses this name.
    #[serde(rename = "stagelog-profile-v2")]
    V2,
}

/// `profile.json`: how an engine is to be served, and so what its contract check holds it to.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "struct Profile")]
pub struct ServingProfile {
    format: ServingProfileFormat,
    pub name: String,
    pub backend: EngineBackend,
    pub provider: Provider,
    /// The precision that ONNX Runtime was checked with. With none, the configuration leaves Triton's defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    pub batch: NonZeroU32,
    /// The first axis of every input and output is the batch.
    pub batched: bool,
    pub instances: NonZeroU32,
    #[serde(flatten)]
    pub signature: Signature,
}

impl ServingProfile {
    /// Makes the profile from the source model. The engine has no say in it, except by [`Self::narrow`].
    pub(super) fn new(builder: &EngineBuilder<'_>, candidate: &StagePath) -> Self {
        let settings = builder.settings;
        let folder_name = candidate.as_str().rsplit('/').next().unwrap_or_default();
        Self {
            format: if builder.pins_runtime { ServingProfileFormat::V2 } else { ServingProfileFormat::V1 },
            name: settings.name.as_deref().unwrap_or(folder_name).to_owned(),
            backend: settings.backend,
            provider: builder.provider,
            precision: if builder.pins_runtime { Some(settings.precision) } else { None },
            batch: settings.batch,
            batched: builder.probes.is_batched,
            instances: settings.instances,
            signature: builder.model.signature.clone(),
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let text = files::read_text(&folder.join(PROFILE))?;
        Ok(serde_json::from_str(&text).map_err(|source| BuildEngineError::MalformedProfile { source })?)
    }

    /// Writes the profile, and Triton's configuration for it.
    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        write_json(&folder.join(PROFILE), self)?;
        fs::write(folder.join(CONFIG), triton::config(self)).doing("write in", folder)
    }

    /// Fixes the axes that the model leaves open and the engine does not. Triton refuses a configuration that
    /// promises more than its engine takes.
    pub(super) fn narrow(&mut self, engine: &Signature) {
        // The batch axis stays open, so that the contract check fails an engine that has fixed it.
        let first_axis = if self.batched { 1 } else { 0 };
        narrow_ports(&mut self.signature.inputs, &engine.inputs, first_axis);
        narrow_ports(&mut self.signature.outputs, &engine.outputs, first_axis);
    }
}

fn narrow_ports(ports: &mut [Port], engine_ports: &[Port], first_axis: usize) {
    for port in ports {
        let Some(built) = engine_ports.iter().find(|built| built.name == port.name && built.fits(port))
        else {
            continue;
        };
        for axis in first_axis..port.dims.len() {
            if port.dims[axis] == ANY {
                port.dims[axis] = built.dims[axis];
            }
        }
    }
}

/// `manifest.json`: what the engine is, and what it was made from.
#[derive(Serialize)]
struct CandidateManifest<'a> {
    format: &'static str,
    engine: ManifestEngine<'a>,
    model: ManifestModel<'a>,
    backend: &'a str,
    provider: &'a str,
    options: &'a Value,
}

#[derive(Serialize)]
struct ManifestEngine<'a> {
    format: &'static str,
    sha256: Digest,
    files: &'a EngineFiles,
}

#[derive(Serialize)]
struct ManifestModel<'a> {
    sha256: Digest,
    weights: &'a BTreeMap<String, Digest>,
}

/// Writes the small files for the engine that is in `folder`, and returns the digests of the engine's own files.
pub(super) fn describe(folder: &Path, profile: &ServingProfile, recipe: &Recipe) -> Result<EngineFiles> {
    let mut files = EngineFiles::new();
    for name in engine_file_names(profile.backend, folder) {
        files.insert(name.to_owned(), hashing::hash_file(&folder.join(name))?.digest);
    }
    let engine_format = match profile.backend {
        EngineBackend::OnnxRuntime => "optimised ONNX",
        EngineBackend::Trtexec => "TensorRT plan",
    };
    let manifest = CandidateManifest {
        format: "stagelog-candidate-v1",
        engine: ManifestEngine { format: engine_format, sha256: engine_hash(&files), files: &files },
        model: ManifestModel { sha256: recipe.model, weights: &recipe.weights },
        backend: &recipe.backend,
        provider: &recipe.provider,
        options: &recipe.options,
    };
    write_json(&folder.join(MANIFEST), &manifest)?;
    profile.write(folder)?;
    Ok(files)
}

/// Returns the names of an engine's own files in a folder. The main file is first.
pub fn engine_file_names(backend: EngineBackend, folder: &Path) -> Vec<&'static str> {
    let mut names = vec![backend.file()];
    if backend == EngineBackend::OnnxRuntime && folder.join(WEIGHTS).exists() {
        names.push(WEIGHTS);
    }
    names
}

/// Returns the hash that identifies an engine. For an engine of one file, it is what `sha256sum` gives.
pub fn engine_hash(files: &EngineFiles) -> Digest {
    let digests: Vec<Digest> = files.values().copied().collect();
    match digests[..] {
        [only] => only,
        _ => Digest::of(canonical::to_string(files)),
    }
}

/// Says whether a folder has all of an engine's files, unchanged.
pub(super) fn holds(folder: &Scan, files: &EngineFiles) -> bool {
    files.iter().all(|(name, &digest)| folder.file(name) == Some(digest))
}

/// Writes a JSON file with its keys sorted, whatever the order of the fields.
pub(super) fn write_json(path: &Path, content: &impl Serialize) -> Result<()> {
    let value = serde_json::to_value(content).expect("a candidate's files are plain JSON");
    fs::write(path, stagelog_replay::snapshot::render(&value)).doing("write", path)
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::DeviceClass;
    use serde_json::json;
    use stagelog_replay::snapshot::render;

    use super::*;

    fn profile_json() -> Value {
        json!({
            "format": "stagelog-profile-v1", "name": "net", "backend": "trtexec", "provider": "tensorrt",
            "batch": 8, "batched": true, "instances": 1,
            "inputs": [{ "name": "x", "dtype": "F32", "dims": [-1, -1, 3] }], "outputs": [],
        })
    }

    #[test]
    fn the_bytes_of_the_manifest_and_the_profile_never_change() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("model.plan"), "plan").unwrap();
        let recipe = Recipe::builder()
            .model(Digest::of("model"))
            .backend("trtexec")
            .provider("tensorrt")
            .options(json!({ "batched": true }))
            .device(DeviceClass::builder().name("card").build())
            .build();
        describe(folder.path(), &serde_json::from_value(profile_json()).unwrap(), &recipe).unwrap();

        let plan = Digest::of("plan");
        let manifest = json!({
            "format": "stagelog-candidate-v1",
            "engine": { "format": "TensorRT plan", "sha256": plan, "files": { "model.plan": plan } },
            "model": { "sha256": recipe.model, "weights": {} },
            "backend": "trtexec", "provider": "tensorrt", "options": { "batched": true },
        });
        let written = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(written(MANIFEST), render(&manifest));
        assert_eq!(written(PROFILE), render(&profile_json()));
    }

    #[test]
    fn narrowing_fixes_open_axes_but_never_the_batch() {
        let mut profile: ServingProfile = serde_json::from_value(profile_json()).unwrap();
        let mut engine = profile.signature.clone();
        engine.inputs[0].dims = vec![8, 32, 3];
        profile.narrow(&engine);
        assert_eq!(profile.signature.inputs[0].dims, [ANY, 32, 3]);
    }
}
