//! Builds and runs an engine with TensorRT's `trtexec`, in the pinned image.
//!
//! It works with TensorRT 10 and 11. Where the two differ, a comment says how.

use std::{collections::BTreeMap, fs, path::Path};

use safetensors::Dtype;

use super::{
    BuildEngineError, EngineKind,
    builder::{EngineBuilder, Inferred},
    candidate::TIMING_CACHE,
    probes::spell_shapes,
};
use crate::{
    base::error::{Doing as _, ErrorKind, Result},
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
/// The number that trtexec prints for TensorRT 11.0.0. From that version on, the model alone decides its types.
const FIRST_STRONGLY_TYPED: u32 = 110_000;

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

    check_can_convert(builder, work.path(), context)?;
    let model = context.inside(&context.input(0)?.scan.artifact.path);
    let flags = build_flags(builder, &model, context.recording().is_some());
    let (ran, log) = context.logged(|context| run(builder, flags, work.path(), None, context))?;
    if let Some(pinned) = pinned_cache
        && reports_a_cache_miss(&String::from_utf8_lossy(&log))
    {
        return Err(BuildEngineError::TimingCacheChanged { cache: pinned.path.clone() }.into());
    }
    ran?;
    if !was_written(&plan) {
        return Err(BuildEngineError::NoPlan.into());
    }

    if let Some(pinned) = pinned_cache {
        // trtexec writes the cache again after every build, so its bytes may change. It never replaces an entry, and
        // adds one for whatever it had to time anew. So the same length means the same entries.
        let length = cache.symlink_metadata().map_or(0, |file| file.len());
        if !was_written(&cache) || length != pinned.object().size {
            return Err(BuildEngineError::TimingCacheChanged { cache: pinned.path.clone() }.into());
        }
    } else if was_written(&cache) {
        context.move_out(&cache, &folder.join(TIMING_CACHE))?;
    }
    context.move_out(&plan, &folder.join(settings.backend.file()))
}

/// Refuses a precision that this TensorRT has no flag for. To leave the flag out would build a plan of another
/// precision than its recipe says.
fn check_can_convert(builder: &EngineBuilder<'_>, work: &Path, context: &mut Context<'_>) -> Result<()> {
    let Some(flag) = conversion_flag(builder.settings.precision) else { return Ok(()) };
    let help = vec!["--help".to_owned()];
    let (ran, log) = context.logged(|context| run(builder, help, work, None, context))?;
    context.check_running()?;
    // A wrapper may not know `--help`. The build then goes ahead, and trtexec itself refuses a flag that it lacks.
    if let Err(error) = ran
        && error.kind() != ErrorKind::Failed
    {
        return Err(error);
    }
    match version_in(&String::from_utf8_lossy(&log)) {
        Some(version) if version >= FIRST_STRONGLY_TYPED => {
            Err(BuildEngineError::StronglyTyped { major: version / 10_000, flag }.into())
        }
        _ => Ok(()),
    }
}

/// Reads the number in the first line of trtexec's log, which has `[TensorRT v100300]` for version 10.3.0.
fn version_in(log: &str) -> Option<u32> {
    let (_, rest) = log.split_once("[TensorRT v")?;
    let (number, _) = rest.split_once(']')?;
    number.parse().ok()
}

/// Returns the flag with which TensorRT 10 converts a model to a precision, if the precision needs one.
fn conversion_flag(precision: Precision) -> Option<&'static str> {
    match precision {
        Precision::Fp32 | Precision::Tf32 => None,
        Precision::Fp16 => Some("--fp16"),
        Precision::Bf16 => Some("--bf16"),
        Precision::Int8 => Some("--int8"),
    }
}

/// Says whether a build's log has the error that `--errorOnTimingCacheMiss` asks for.
fn reports_a_cache_miss(log: &str) -> bool {
    log.lines().any(|line| line.contains("[E]") && line.to_lowercase().contains("timing cache"))
}

/// Returns the flags of a build. `model` is the ONNX file's path in the container.
fn build_flags(builder: &EngineBuilder<'_>, model: &str, is_recorded: bool) -> Vec<String> {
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

    let settings = builder.settings;
    let mut switches = Vec::new();
    // TF32 is TensorRT's default.
    if settings.precision == Precision::Fp32 {
        switches.push("--noTF32");
    }
    switches.extend(conversion_flag(settings.precision));
    // A cache from another kind of GPU is left as it was, although the build has timed layers anew. A replay may
    // well be on another kind, and is judged by its plan.
    if settings.timing_cache.is_some() && is_recorded {
        switches.push("--errorOnTimingCacheMiss");
    }
    for switch in switches {
        // trtexec refuses a switch that it is given twice.
        if !settings.args.iter().any(|flag| flag == switch) {
            flags.push(switch.to_owned());
        }
    }
    flags.extend_from_slice(&settings.args);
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
    // TensorRT 11 copies the outputs back from the GPU only if it is asked to show or export them. Without this flag,
    // it would dump a buffer that was never filled. The dump is what is read, because the export rounds its numbers.
    flags.push(format!("--exportOutput={WORK}/outputs.json"));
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
    if signature.outputs.is_empty() {
        return Err(BuildEngineError::NoOutputs.into());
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

    #[test]
    fn a_log_that_names_no_output_is_refused() {
        let work = tempfile::tempdir().unwrap();
        let refusal = read_bindings("&&&& PASSED TensorRT.trtexec", work.path()).err().unwrap();
        assert!(matches!(refusal.fact(), Some(BuildEngineError::NoOutputs)));
    }

    #[test]
    fn the_version_is_read_from_the_first_line() {
        assert_eq!(version_in("&&&& RUNNING TensorRT.trtexec [TensorRT v110201] [b3] # x"), Some(110_201));
        assert_eq!(version_in("usage: wrapper"), None);
    }
}
