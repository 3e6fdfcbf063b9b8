//! TensorRT's `trtexec`, in the pinned image.

use std::{fs, path::Path};

use safetensors::Dtype;

use super::{
    Engine,
    backend::{Builder, Inferred},
    candidate::TIMING_CACHE,
    probes::spell_shapes,
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing,
    },
    formats::{
        signature::{Port, Signature},
        tensors::{Tensor, TensorFile},
    },
    host::{onnx::Precision, runners::namespace::Mount},
    stage::{Context, InImage},
};

/// Where the container has a folder to write in, and where it has the plan.
const WORK: &str = "/stagelog/work";
const PLAN: &str = "/stagelog/model.plan";

pub fn program(engine: &Engine) -> &str {
    engine.trtexec.as_deref().unwrap_or("trtexec")
}

pub fn build(builder: &Builder<'_>, folder: &Path, context: &mut Context<'_>) -> Result<()> {
    let (engine, work) = (builder.engine, context.scratch()?);
    let (cache, plan) = (work.path().join(TIMING_CACHE), work.path().join("model.plan"));
    let given = engine.timing_cache.as_deref().map(|path| context.input_at(path)).transpose()?;
    given.iter().try_for_each(|given| context.copy(given, &cache))?;

    let mut flags = vec![
        format!("--onnx={}", context.inside(&context.input(0)?.scan.artifact.path)),
        format!("--saveEngine={WORK}/model.plan"),
        format!("--timingCacheFile={WORK}/{TIMING_CACHE}"),
        "--skipInference".to_owned(),
    ];
    let [least, most] = builder.probes.extremes().map(|tensors| spell_shapes(tensors, builder.model, "'"));
    if !most.is_empty() {
        flags.extend([
            format!("--minShapes={least}"),
            format!("--optShapes={most}"),
            format!("--maxShapes={most}"),
        ]);
    }
    let precision = match engine.precision {
        Precision::Fp32 => Some("--noTF32"),
        Precision::Tf32 => None,
        Precision::Fp16 => Some("--fp16"),
        Precision::Bf16 => Some("--bf16"),
        Precision::Int8 => Some("--int8"),
    };
    flags.extend(precision.map(str::to_owned).into_iter().chain(engine.args.iter().cloned()));
    run(builder, flags, work.path(), None, context)?;

    let is_file = |path: &Path| path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    if !is_file(&plan) {
        return Err(
            Error::failed("trtexec wrote no plan").old_hint("`stagelog show STAGE --stdout` prints its log")
        );
    }
    match given {
        Some(given) if !is_file(&cache) || hashing::hash_file(&cache)? != given.scan.artifact.object() => {
            return Err(Error::failed(format!("the build changed its timing cache, so {} does not pin its tactics", given.scan.artifact.path))
                .old_hint("build once with no `timing_cache` on this kind of GPU, and pin the timing.cache of that candidate"));
        }
        None if is_file(&cache) => context.move_out(&cache, &folder.join(TIMING_CACHE))?,
        _ => {}
    }
    context.move_out(&plan, &folder.join(engine.backend.file()))
}

/// Loads the plan, runs it once on the probes, and reads back what it was bound to.
pub fn infer(
    builder: &Builder<'_>,
    folder: &Path,
    probes: &TensorFile,
    context: &mut Context<'_>,
) -> Result<Inferred> {
    let (work, mut loaded) = (context.scratch()?, Vec::new());
    for (number, (name, tensor)) in probes.iter().enumerate() {
        let file = work.path().join(format!("{number}.bin"));
        fs::write(&file, tensor.bytes()).doing("write", &file)?;
        loaded.push(format!("'{name}':{WORK}/{number}.bin"));
    }
    let mut flags = vec![format!("--loadEngine={PLAN}"), format!("--loadInputs={}", loaded.join(","))];
    flags.extend(
        ["--iterations=1", "--warmUp=0", "--duration=0", "--dumpRawBindingsToFile"].map(str::to_owned),
    );
    let shapes = spell_shapes(probes, builder.model, "'");
    flags.extend((!shapes.is_empty()).then(|| format!("--shapes={shapes}")));
    flags.extend(builder.engine.args.iter().filter(|flag| flag.to_lowercase().contains("plugins=")).cloned());
    let plan =
        Mount { source: folder.join(builder.engine.backend.file()), target: PLAN.into(), read_only: true };
    let (ran, log) = context.logged(|context| run(builder, flags, work.path(), Some(plan), context))?;
    ran?;

    let (mut signature, mut results) = (Signature::default(), TensorFile::default());
    for binding in String::from_utf8_lossy(&log).lines().filter_map(Binding::parse) {
        let Binding { is_input, name, dtype, shape, file } = binding?;
        let path = work.path().join(Path::new(file).file_name().unwrap_or_default());
        let bytes = (!path.is_symlink()).then(|| fs::read(&path).ok()).flatten().unwrap_or_default();
        let tensor = Tensor::from_bytes(dtype, &shape, bytes)
            .map_err(|error| error.at(format_args!("trtexec's {file}")))?;
        if is_input {
            signature.inputs.push(Port::of(name, &tensor));
        } else {
            signature.outputs.push(Port::of(name, &tensor));
            results.insert(name, tensor);
        }
    }
    Ok(Inferred { signature, results, providers: Default::default() })
}

fn run(
    builder: &Builder<'_>,
    flags: Vec<String>,
    work: &Path,
    plan: Option<Mount>,
    context: &mut Context<'_>,
) -> Result<()> {
    let work = Mount { source: work.to_owned(), target: WORK.into(), read_only: false };
    let ran = context.run_in_image(InImage {
        argv: [program(builder.engine).to_owned()].into_iter().chain(flags).collect(),
        folder: Some(WORK),
        mounts: plan.into_iter().chain([work]).collect(),
        variables: Vec::new(),
        gpus: &builder.gpus,
    });
    ran.map_err(|error| error.at("trtexec"))
}

pub struct Binding<'a> {
    is_input: bool,
    name: &'a str,
    dtype: Dtype,
    shape: Vec<usize>,
    file: &'a str,
}

impl<'a> Binding<'a> {
    /// From the line `Writing file for SIDE binding NAME (with datatype T and dimensions 8.3) to FILE`.
    pub fn parse(line: &'a str) -> Option<Result<Self>> {
        let (side, rest) = line.split_once("Writing file for ")?.1.split_once(" binding ")?;
        let (name, rest) = rest.rsplit_once(" (with datatype ")?;
        let (dtype, rest) = rest.split_once(" and dimensions ")?;
        let (dims, file) = rest.split_once(") to ")?;
        let shape = dims.split_terminator('.').map(|length| length.parse().ok()).collect::<Option<_>>();
        let known = [
            ("fp32", Dtype::F32),
            ("fp16", Dtype::F16),
            ("bf16", Dtype::BF16),
            ("int8", Dtype::I8),
            ("uint8", Dtype::U8),
            ("int32", Dtype::I32),
            ("int64", Dtype::I64),
            ("bool", Dtype::BOOL),
        ];
        Some(match (known.iter().find(|(word, _)| *word == dtype), shape) {
            (Some(&(_, dtype)), Some(shape)) => {
                Ok(Self { is_input: side == "input", name, dtype, shape, file: file.trim_end() })
            }
            _ => {
                Err(Error::failed(format!("trtexec binds {name} as {dtype} {dims}, which cannot be checked")))
            }
        })
    }
}
