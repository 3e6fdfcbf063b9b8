//! The inputs that an engine is tried on: the user's, or seeded ones at the declared batch.

use ledger_schema::Digest;

use super::Engine;
use crate::{
    base::error::{Error, Result},
    formats::{
        onnx::Model,
        signature::{ANY, Port},
        tensors,
        tensors::{Tensor, TensorFile},
    },
    stage::Context,
};

/// For an axis that may have any length. It suits most sequences, and most strides of images.
const DEFAULT_LENGTH: usize = 32;
const MOST_VALUES: usize = 1 << 29;

pub struct Probes {
    pub tensors: TensorFile,
    /// The same, cut down to the smallest shapes that the engine must take.
    pub smallest: TensorFile,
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
        .chain(engine.min_shapes.keys())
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
        .old_hint("export it with a dynamic first axis, or change `batch`"));
    }
    let is_batched =
        engine.batching != Some(false) && inputs.iter().chain(&model.signature.outputs).all(is_open);

    let (mut tensors, mut smallest) = (TensorFile::default(), TensorFile::default());
    for (port, batch_axes) in inputs.iter().zip(&model.batch_axes) {
        let length = |(axis, &length): (usize, &i64)| match length {
            ANY if axis == 0 || batch_axes.contains(&axis) => batch,
            ANY => DEFAULT_LENGTH,
            fixed => fixed as usize,
        };
        let with_batch = |shape: &Vec<usize>, batch| match is_open(port) && shape.len() + 1 == port.dims.len()
        {
            true => [&[batch], shape.as_slice()].concat(),
            false => shape.clone(),
        };
        let shape = engine.shapes.get(&port.name).map(|shape| with_batch(shape, batch));
        let shape = shape.unwrap_or_else(|| port.dims.iter().enumerate().map(length).collect());
        let tensor = given.get(&port.name).cloned().or_else(|_| seeded(engine, port, &shape))?;
        let found = Port::of(&port.name, &tensor);
        if !found.fits(port) || (is_batched && tensor.shape()[0] != batch) {
            return Err(Error::bad_input(format!(
                "the input {} is given as {found}, but the model takes {port} at batch {batch}",
                port.name
            ))
            .old_hint("correct `shapes` or `probes`; -1 is an axis of any length"));
        }
        let mut least = engine
            .min_shapes
            .get(&port.name)
            .map_or(tensor.shape().to_vec(), |shape| with_batch(shape, batch));
        if is_batched && let Some(batch) = least.first_mut() {
            *batch = 1;
        }
        let is_within = least.len() == tensor.shape().len()
            && least.iter().zip(tensor.shape()).all(|(least, most)| (1..=*most).contains(least));
        let corner =
            is_within.then(|| tensor.corner(&least)).filter(|corner| Port::of(&port.name, corner).fits(port));
        smallest.insert(
            &port.name,
            corner.ok_or_else(|| {
                Error::bad_input(format!(
                    "the input {} cannot range from {least:?} to {:?}, as {port}",
                    port.name,
                    tensor.shape()
                ))
                .old_hint("correct `min_shapes`")
            })?,
        );
        tensors.insert(&port.name, tensor);
    }
    Ok(Probes { tensors, smallest, is_batched })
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
    let is_float = tensors::is_float(port.dtype);
    let [low, high] =
        engine.ranges.get(&port.name).copied().unwrap_or([if is_float { -1.0 } else { 0.0 }, 1.0]);
    let [low, high] = if is_float { [low, high] } else { [low.ceil(), high.floor()] };
    if low > high {
        return Err(Error::bad_input(format!("the range of {} holds no integer", port.name))
            .old_hint("correct `ranges`"));
    }
    let block = |number| *Digest::of(format!("{}:{}:{number}", engine.seed, port.name)).as_bytes();
    let words =
        (0_u64..).map(block).flat_map(|block| std::array::from_fn::<_, 8, _>(|at| block.as_chunks().0[at]));
    let value = |word| {
        let fraction = f64::from(u32::from_be_bytes(word)) / 2_f64.powi(32);
        if is_float { low + fraction * (high - low) } else { (low + fraction * (high - low + 1.0)).floor() }
    };
    Ok(Tensor::cast(port.dtype, shape, words.take(count).map(value)))
}

/// The shapes of a model's inputs, as TensorRT spells them. Those with no open axis must be left out.
pub fn spell_shapes(tensors: &TensorFile, model: &Model, quote: &str) -> String {
    let spell = |port: &Port| {
        let lengths: Vec<_> = tensors.get(&port.name).ok()?.shape().iter().map(usize::to_string).collect();
        Some(format!("{quote}{}{quote}:{}", port.name, lengths.join("x")))
    };
    let open = model.signature.inputs.iter().filter(|port| port.dims.contains(&ANY));
    open.filter_map(spell).collect::<Vec<_>>().join(",")
}

impl Probes {
    /// Whether the smallest shapes are other than the largest.
    pub fn have_a_range(&self) -> bool {
        self.smallest
            .iter()
            .zip(self.tensors.iter())
            .any(|((_, least), (_, most))| least.shape() != most.shape())
    }

    /// The smallest and the largest.
    pub fn extremes(&self) -> [&TensorFile; 2] {
        [&self.smallest, &self.tensors]
    }
}
