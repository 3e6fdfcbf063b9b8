//! Builds and runs an engine with TensorRT's `trtexec`, in the pinned image.

use std::{collections::BTreeMap, fs, path::Path};

use safetensors::Dtype;

use super::{
    BuildEngineError, EngineKind,
    builder::{EngineBuilder, Inferred},
    candidate::TIMING_CACHE,
    probes::spell_shapes,
};
use crate::{
    base::{
        error::{Doing as _, Result},
        hashing,
    },
    formats::{
        signature::{Port, Signature},
        tensors::{Tensor, TensorFile},
    },
    host::{onnx::Precision, runners::namespace::Mount},
    stage::{Context, InImage},
};

/// Where the container has a folder to write in.
const WORK: &str = "/stagelog/work";
/// Where the container has the plan that it is to run.
const PLAN: &str = "/stagelog/model.plan";

pub fn program(settings: &EngineKind) -> &str {
    settings.trtexec.as_deref().unwrap_or("trtexec")
}

/// Builds a plan in `folder`. Unless a timing cache is pinned, the build's own cache is kept beside it.
pub fn build(builder: &EngineBuilder<'_>, folder: &Path, context: &mut Context<'_>) -> Result<()> {
    let settings = builder.settings;
    let work = context.scratch()?;
    let cache = work.path().join(TIMING_CACHE);
    let plan = work.path().join("model.plan");
    let mut pinned_cache = None;
    if let Some(path) = &settings.timing_cache {
        let input = context.input_at(path)?;
        context.copy(&input, &cache)?;
        pinned_cache = Some(&input.scan.artifact);
    }

    let model = context.inside(&context.input(0)?.scan.artifact.path);
    run(builder, build_flags(builder, &model), work.path(), None, context)?;
    if !was_written(&plan) {
        return Err(BuildEngineError::NoPlan.into());
    }

    if let Some(pinned) = pinned_cache {
        // TensorRT adds to the cache whatever it had to time anew.
        if !was_written(&cache) || hashing::hash_file(&cache)? != pinned.object() {
            return Err(BuildEngineError::TimingCacheChanged { cache: pinned.path.clone() }.into());
        }
    } else if was_written(&cache) {
        context.move_out(&cache, &folder.join(TIMING_CACHE))?;
    }
    context.move_out(&plan, &folder.join(settings.backend.file()))
}

/// Returns the flags of a build. `model` is the ONNX file's path in the container.
fn build_flags(builder: &EngineBuilder<'_>, model: &str) -> Vec<String> {
    let mut flags = vec![
        format!("--onnx={model}"),
        format!("--saveEngine={WORK}/model.plan"),
        format!("--timingCacheFile={WORK}/{TIMING_CACHE}"),
        "--skipInference".to_owned(),
    ];
    let smallest = spell_shapes(&builder.probes.smallest, builder.model, "'");
    let largest = spell_shapes(&builder.probes.largest, builder.model, "'");
    if !largest.is_empty() {
        flags.push(format!("--minShapes={smallest}"));
        flags.push(format!("--optShapes={largest}"));
        flags.push(format!("--maxShapes={largest}"));
    }
    match builder.settings.precision {
        Precision::Fp32 => flags.push("--noTF32".to_owned()),
        // TF32 is TensorRT's default.
        Precision::Tf32 => {}
        Precision::Fp16 => flags.push("--fp16".to_owned()),
        Precision::Bf16 => flags.push("--bf16".to_owned()),
        Precision::Int8 => flags.push("--int8".to_owned()),
    }
    flags.extend_from_slice(&builder.settings.args);
    flags
}

/// Says whether the container left a regular file with some content. A link could lead to a file of this host.
fn was_written(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
}

/// Loads the plan in `folder`, runs it once on `inputs`, and reads back what it was bound to.
pub fn infer(
    builder: &EngineBuilder<'_>,
    folder: &Path,
    inputs: &TensorFile,
    context: &mut Context<'_>,
) -> Result<Inferred> {
    let work = context.scratch()?;
    let mut loaded = Vec::new();
    for (number, (name, tensor)) in inputs.iter().enumerate() {
        let file = work.path().join(format!("{number}.bin"));
        fs::write(&file, tensor.bytes()).doing("write", &file)?;
        loaded.push(format!("'{name}':{WORK}/{number}.bin"));
    }

    let mut flags = vec![format!("--loadEngine={PLAN}"), format!("--loadInputs={}", loaded.join(","))];
    flags.extend(
        ["--iterations=1", "--warmUp=0", "--duration=0", "--dumpRawBindingsToFile"].map(str::to_owned),
    );
    let shapes = spell_shapes(inputs, builder.model, "'");
    if !shapes.is_empty() {
        flags.push(format!("--shapes={shapes}"));
    }
    // Of the user's flags, only those that load plugins matter once the plan is built.
    for flag in &builder.settings.args {
        if flag.to_lowercase().contains("plugins=") {
            flags.push(flag.clone());
        }
    }

    let plan =
        Mount { source: folder.join(builder.settings.backend.file()), target: PLAN.into(), read_only: true };
    let (ran, log) = context.logged(|context| run(builder, flags, work.path(), Some(plan), context))?;
    ran?;
    read_bindings(&String::from_utf8_lossy(&log), work.path())
}

/// Reads the tensors that trtexec's log says it has written into `work`.
fn read_bindings(log: &str, work: &Path) -> Result<Inferred> {
    let mut signature = Signature::default();
    let mut results = TensorFile::default();
    for binding in log.lines().filter_map(Binding::parse) {
        let binding = binding?;
        let tensor = binding.read(work)?;
        let port = Port::of(binding.name, &tensor);
        if binding.is_input {
            signature.inputs.push(port);
        } else {
            signature.outputs.push(port);
            results.insert(binding.name, tensor);
        }
    }
    Ok(Inferred { signature, results, providers: BTreeMap::new() })
}

fn run(
    builder: &EngineBuilder<'_>,
    flags: Vec<String>,
    work: &Path,
    plan: Option<Mount>,
    context: &mut Context<'_>,
) -> Result<()> {
    let mut argv = vec![program(builder.settings).to_owned()];
    argv.extend(flags);
    let mut mounts = Vec::new();
    mounts.extend(plan);
    mounts.push(Mount { source: work.to_owned(), target: WORK.into(), read_only: false });
    let command = InImage { argv, folder: Some(WORK), mounts, variables: Vec::new(), gpus: &builder.gpus };
    context.run_in_image(command).map_err(|error| error.at("trtexec"))
}

/// An input or an output of a plan, and the file into which trtexec has dumped its bytes.
pub struct Binding<'a> {
    is_input: bool,
    name: &'a str,
    dtype: Dtype,
    shape: Vec<usize>,
    file: &'a str,
}

impl<'a> Binding<'a> {
    /// Reads the line `Writing file for SIDE binding NAME (with datatype T and dimensions 8.3) to FILE`. Returns `None`
    /// for any other line.
    pub fn parse(line: &'a str) -> Option<Result<Self>> {
        let (_, rest) = line.split_once("Writing file for ")?;
        let (side, rest) = rest.split_once(" binding ")?;
        let (name, rest) = rest.rsplit_once(" (with datatype ")?;
        let (dtype, rest) = rest.split_once(" and dimensions ")?;
        let (dims, file) = rest.split_once(") to ")?;
        if let Some(dtype) = parse_dtype(dtype)
            && let Some(shape) = parse_dims(dims)
        {
            return Some(Ok(Self { is_input: side == "input", name, dtype, shape, file: file.trim_end() }));
        }
        let unknown = BuildEngineError::UnknownBinding {
            name: name.to_owned(),
            dtype: dtype.to_owned(),
            dims: dims.to_owned(),
        };
        Some(Err(unknown.into()))
    }

    fn read(&self, work: &Path) -> Result<Tensor> {
        // The container chose the name and made the file, so neither may lead out of `work`. A file that is a link
        // or is absent counts as empty, and is then refused for its size.
        let path = work.join(Path::new(self.file).file_name().unwrap_or_default());
        let bytes = if path.is_symlink() { Vec::new() } else { fs::read(&path).unwrap_or_default() };
        Tensor::from_bytes(self.dtype, &self.shape, bytes)
            .map_err(|error| error.at(format_args!("trtexec's {}", self.file)))
    }
}

fn parse_dtype(word: &str) -> Option<Dtype> {
    match word {
        "fp32" => Some(Dtype::F32),
        "fp16" => Some(Dtype::F16),
        "bf16" => Some(Dtype::BF16),
        "int8" => Some(Dtype::I8),
        "uint8" => Some(Dtype::U8),
        "int32" => Some(Dtype::I32),
        "int64" => Some(Dtype::I64),
        "bool" => Some(Dtype::BOOL),
        _ => None,
    }
}

fn parse_dims(dims: &str) -> Option<Vec<usize>> {
    dims.split_terminator('.').map(|length| length.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(dtype: &str) -> String {
        format!(
            "[I] Starting\n[I] Writing file for output binding y (with datatype {dtype} and dimensions 1.2) to y.raw\n"
        )
    }

    #[test]
    fn a_dumped_output_is_read_with_the_logged_type_and_shape() {
        let work = tempfile::tempdir().unwrap();
        fs::write(work.path().join("y.raw"), [3, 4]).unwrap();
        let inferred = read_bindings(&log("uint8"), work.path()).unwrap();
        assert_eq!(inferred.signature.outputs[0].to_string(), "U8[1, 2]");
        assert_eq!(inferred.results.get("y").unwrap().bytes(), [3, 4]);
    }

    #[test]
    fn an_unknown_type_and_a_missing_dump_are_refused() {
        let work = tempfile::tempdir().unwrap();
        let refusal = |dtype| read_bindings(&log(dtype), work.path()).err().unwrap().to_string();
        assert_eq!(refusal("int4"), "trtexec binds y as int4 1.2, which cannot be checked");
        assert!(refusal("uint8").starts_with("trtexec's y.raw: "));
    }
}
