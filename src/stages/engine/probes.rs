//! The inputs that an engine is tried on: the user's, or seeded ones at the declared batch.

use ledger_schema::Digest;
use safetensors::Dtype;

use super::Engine;
use crate::{
    data::{
        signature::{ANY, Port},
        tensors::{Tensor, TensorFile},
    },
    error::{Error, Result},
    executor::Context,
    onnx::Model,
};

/// For an axis that may have any length. It suits most sequences, and most strides of images.
const DEFAULT_LENGTH: usize = 32;
const MOST_VALUES: usize = 1 << 29;

pub struct Probes {
    pub tensors: TensorFile,
    /// Whether the first axis of every input and output is the batch, as Triton needs to batch.
    pub is_batched: bool,
}

pub fn make(engine: &Engine, model: &Model, context: &Context<'_>) -> Result<Probes> {
    let (inputs, batch) = (&model.signature.inputs, engine.batch.get() as usize);
    let given = engine
        .probes
        .as_ref()
        .map(|path| TensorFile::read_all(&context.input_at(path)?.place).map_err(|error| error.at(path)));
    let given = given.transpose()?.unwrap_or_default();
    let mut named = engine
        .shapes
        .keys()
        .chain(engine.ranges.keys())
        .map(String::as_str)
        .chain(given.iter().map(|(name, _)| name));
    if let Some(name) = named.find(|&name| inputs.iter().all(|input| input.name != name)) {
        return Err(Error::bad_input(format!("the model has no input {name}"))
            .suggest(name, inputs.iter().map(|input| &input.name)));
    }
    let is_open = |port: &Port| port.dims.first() == Some(&ANY);
    if let Some(first) = inputs.first().filter(|first| {
        batch > 1 && !inputs.iter().any(is_open) && first.dims.first() != Some(&(batch as i64))
    }) {
        return Err(Error::bad_input(format!(
            "the model's input {} is fixed at {first}, so it cannot take a batch of {batch}",
            first.name
        ))
        .hint("export it with a dynamic first axis, or change `batch`"));
    }
    let is_batched =
        engine.batching != Some(false) && inputs.iter().chain(&model.signature.outputs).all(is_open);

    let mut tensors = TensorFile::default();
    for (port, batch_axes) in inputs.iter().zip(&model.batch_axes) {
        let length = |(axis, &length): (usize, &i64)| match length {
            ANY if axis == 0 || batch_axes.contains(&axis) => batch,
            ANY => DEFAULT_LENGTH,
            fixed => fixed as usize,
        };
        let shape = match engine.shapes.get(&port.name) {
            Some(shape) if is_open(port) && shape.len() + 1 == port.dims.len() => {
                [&[batch], shape.as_slice()].concat()
            }
            Some(shape) => shape.clone(),
            None => port.dims.iter().enumerate().map(length).collect(),
        };
        let tensor = given.get(&port.name).cloned().or_else(|_| seeded(engine, port, &shape))?;
        let found = Port::of(&port.name, &tensor);
        if !found.fits(port) || (is_batched && tensor.shape()[0] != batch) {
            return Err(Error::bad_input(format!(
                "the input {} is given as {found}, but the model takes {port} at batch {batch}",
                port.name
            ))
            .hint("correct `shapes` or `probes`; -1 is an axis of any length"));
        }
        tensors.insert(&port.name, tensor);
    }
    Ok(Probes { tensors, is_batched })
}

/// The same on every machine and in every release. Integers are 0 or 1 by default, which any table of
/// embeddings has.
fn seeded(engine: &Engine, port: &Port, shape: &[usize]) -> Result<Tensor> {
    let count = shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length));
    let count = count.filter(|count| (1..=MOST_VALUES).contains(count)).ok_or_else(|| {
        Error::bad_input(format!(
            "the input {} would have the shape {shape:?}, and must have from 1 to 2^29 values",
            port.name
        ))
    })?;
    let is_float = matches!(port.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64);
    let [low, high] =
        engine.ranges.get(&port.name).copied().unwrap_or([if is_float { -1.0 } else { 0.0 }, 1.0]);
    let block = |number| *Digest::of(format!("{}:{}:{number}", engine.seed, port.name)).as_bytes();
    let words =
        (0_u64..).map(block).flat_map(|block| std::array::from_fn::<_, 8, _>(|at| block.as_chunks().0[at]));
    let value = |word| {
        let fraction = f64::from(u32::from_be_bytes(word)) / 2_f64.powi(32);
        if is_float { low + fraction * (high - low) } else { (low + fraction * (high - low + 1.0)).floor() }
    };
    Ok(Tensor::cast(port.dtype, shape, words.take(count).map(value)))
}

impl Probes {
    /// The input shapes of a TensorRT profile, at the smallest batch and at the declared one. Inputs
    /// with no open axis must be left out.
    pub fn profile(&self, model: &Model, quote: &str) -> [String; 2] {
        [self.is_batched, false].map(|is_smallest| {
            let spell = |port: &Port| {
                let mut shape =
                    self.tensors.get(&port.name).map(|tensor| tensor.shape().to_vec()).unwrap_or_default();
                shape.iter_mut().take(is_smallest.into()).for_each(|batch| *batch = 1);
                format!(
                    "{quote}{}{quote}:{}",
                    port.name,
                    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
                )
            };
            let open = model.signature.inputs.iter().filter(|port| port.dims.contains(&ANY));
            open.map(spell).collect::<Vec<_>>().join(",")
        })
    }
}
