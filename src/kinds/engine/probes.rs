//! The inputs that an engine is tried on: the user's, or seeded ones at the declared batch.

use ledger_schema::Digest;

use super::{BuildEngineError, EngineKind, EngineProbeError, settings::EngineBackend};
use crate::{
    base::error::Result,
    formats::{
        onnx::OnnxModel,
        signature::{ANY, Port},
        tensors::{self, Tensor, TensorFile},
    },
    stage::Context,
};

/// The length of an axis that may have any. It suits most sequences, and most strides of images.
const DEFAULT_LENGTH: usize = 32;
/// The most values that one seeded input may have.
const MOST_VALUES: usize = 1 << 29;

pub struct Probes {
    /// A tensor for each of the model's inputs, in the largest shape that the engine must take.
    pub largest: TensorFile,
    /// The same tensors, cut down to the smallest shapes that the engine must take.
    pub smallest: TensorFile,
    /// The first axis of every input and output is the batch, as Triton needs in order to batch.
    pub is_batched: bool,
}

impl Probes {
    pub fn make(settings: &EngineKind, model: &OnnxModel, context: &Context<'_>) -> Result<Self> {
        let given = match &settings.probes {
            Some(path) => {
                TensorFile::read_all(&context.input_at(path)?.place).map_err(|error| error.at(path))?
            }
            None => TensorFile::default(),
        };
        let inputs = &model.signature.inputs;
        let batch = settings.batch.get() as usize;
        check_input_names(settings, &given, inputs)?;
        check_batch_is_possible(inputs, batch)?;

        let all_are_open = inputs.iter().chain(&model.signature.outputs).all(has_open_first_axis);
        let is_batched = all_are_open && settings.batching != Some(false);
        let mut probes = Self { largest: TensorFile::default(), smallest: TensorFile::default(), is_batched };
        for (port, batch_axes) in inputs.iter().zip(&model.batch_axes) {
            let maker = ProbeMaker { settings, port, batch_axes, batch, is_batched };
            let largest = maker.largest(&given)?;
            probes.smallest.insert(&port.name, maker.smallest(&largest)?);
            probes.largest.insert(&port.name, largest);
        }
        Ok(probes)
    }

    /// Says whether the smallest shapes differ from the largest.
    pub fn have_a_range(&self) -> bool {
        let mut pairs = self.smallest.iter().zip(self.largest.iter());
        pairs.any(|((_, smallest), (_, largest))| smallest.shape() != largest.shape())
    }
}

/// Refuses settings or given probes that name an input which the model does not have.
fn check_input_names(
    settings: &EngineKind,
    given: &TensorFile,
    inputs: &[Port],
) -> Result<(), EngineProbeError> {
    let in_settings = settings.shapes.keys().chain(settings.min_shapes.keys()).chain(settings.ranges.keys());
    let in_file = given.iter().map(|(name, _)| name);
    for name in in_settings.map(String::as_str).chain(in_file) {
        if Port::find(inputs, name).is_none() {
            let known = inputs.iter().map(|input| input.name.clone()).collect();
            return Err(EngineProbeError::NoSuchInput { name: name.to_owned(), known });
        }
    }
    Ok(())
}

/// Refuses a batch above 1 for a model whose first axes are all fixed, unless the first input has that very batch.
fn check_batch_is_possible(inputs: &[Port], batch: usize) -> Result<(), EngineProbeError> {
    let Some(first) = inputs.first() else { return Ok(()) };
    let is_fixed_at_batch = first.dims.first() == Some(&(batch as i64));
    if batch == 1 || is_fixed_at_batch || inputs.iter().any(has_open_first_axis) {
        return Ok(());
    }
    Err(EngineProbeError::FixedBatch { input: first.name.clone(), port: first.to_string(), batch })
}

fn has_open_first_axis(port: &Port) -> bool {
    port.dims.first() == Some(&ANY)
}

/// Makes the probes for one of the model's inputs.
struct ProbeMaker<'a> {
    settings: &'a EngineKind,
    port: &'a Port,
    /// The axes, besides the first, that the model names as it names the batch.
    batch_axes: &'a [usize],
    batch: usize,
    is_batched: bool,
}

impl ProbeMaker<'_> {
    fn largest(&self, given: &TensorFile) -> Result<Tensor, EngineProbeError> {
        let name = &self.port.name;
        let tensor = match given.get(name) {
            Ok(tensor) => tensor.clone(),
            Err(_) => self.seeded(&self.largest_shape())?,
        };
        let found = Port::of(name, &tensor);
        if !found.fits(self.port) || (self.is_batched && tensor.shape()[0] != self.batch) {
            return Err(EngineProbeError::WrongShape {
                input: name.clone(),
                given_port: found.to_string(),
                port: self.port.to_string(),
                batch: self.batch,
            });
        }
        Ok(tensor)
    }

    fn smallest(&self, largest: &Tensor) -> Result<Tensor, EngineProbeError> {
        let name = &self.port.name;
        let mut shape = match self.settings.min_shapes.get(name) {
            Some(shape) => self.with_batch(shape),
            None => largest.shape().to_vec(),
        };
        if self.is_batched
            && let Some(batch) = shape.first_mut()
        {
            *batch = 1;
        }
        if is_within(&shape, largest.shape()) {
            let corner = largest.corner(&shape);
            if Port::of(name, &corner).fits(self.port) {
                return Ok(corner);
            }
        }
        Err(EngineProbeError::WrongSmallestShape {
            input: name.clone(),
            smallest: shape,
            largest: largest.shape().to_vec(),
            port: self.port.to_string(),
        })
    }

    fn largest_shape(&self) -> Vec<usize> {
        if let Some(shape) = self.settings.shapes.get(&self.port.name) {
            return self.with_batch(shape);
        }
        let mut shape = Vec::new();
        for (axis, &length) in self.port.dims.iter().enumerate() {
            shape.push(match length {
                ANY if axis == 0 || self.batch_axes.contains(&axis) => self.batch,
                ANY => DEFAULT_LENGTH,
                fixed => fixed as usize,
            });
        }
        shape
    }

    /// Puts the batch before a shape from the settings, if the user has left it out.
    fn with_batch(&self, shape: &[usize]) -> Vec<usize> {
        let mut whole = shape.to_vec();
        if has_open_first_axis(self.port) && shape.len() + 1 == self.port.dims.len() {
            whole.insert(0, self.batch);
        }
        whole
    }

    /// Makes a tensor that is the same on every machine and in every release.
    fn seeded(&self, shape: &[usize]) -> Result<Tensor, EngineProbeError> {
        let name = &self.port.name;
        let count = shape.iter().fold(1_usize, |count, &length| count.saturating_mul(length));
        if !(1..=MOST_VALUES).contains(&count) {
            return Err(EngineProbeError::ValueCount { input: name.clone(), shape: shape.to_vec() });
        }
        let fractions = seeded_fractions(self.settings.seed, name).take(count);
        let range = self.settings.ranges.get(name).copied();

        if tensors::is_float(self.port.dtype) {
            let [low, high] = range.unwrap_or([-1.0, 1.0]);
            let values = fractions.map(|fraction| low + fraction * (high - low));
            return Ok(Tensor::cast(self.port.dtype, shape, values));
        }
        // Integers are 0 or 1 by default, which any table of embeddings has.
        let [low, high] = range.unwrap_or([0.0, 1.0]);
        let low = low.ceil();
        let high = high.floor();
        if low > high {
            return Err(EngineProbeError::NoInteger { input: name.clone() });
        }
        let values = fractions.map(|fraction| (low + fraction * (high - low + 1.0)).floor());
        Ok(Tensor::cast(self.port.dtype, shape, values))
    }
}

/// Says whether `inner` is the shape of a corner of `outer` that is not empty.
fn is_within(inner: &[usize], outer: &[usize]) -> bool {
    inner.len() == outer.len() && inner.iter().zip(outer).all(|(inner, &outer)| (1..=outer).contains(inner))
}

/// Returns endless numbers from 0 to below 1. The digest of each `SEED:INPUT:BLOCK` gives eight of them, one for each
/// big-endian 32-bit word.
fn seeded_fractions(seed: u32, input: &str) -> impl Iterator<Item = f64> {
    (0_u64..).flat_map(move |block| {
        let digest = Digest::of(format!("{seed}:{input}:{block}"));
        let (words, _) = digest.as_bytes().as_chunks();
        let fractions: [f64; 8] =
            std::array::from_fn(|at| f64::from(u32::from_be_bytes(words[at])) / 2_f64.powi(32));
        fractions
    })
}

/// Refuses an input whose name TensorRT would misread. Neither backend has a way to escape a character.
pub fn check_spellable(model: &OnnxModel, backend: EngineBackend) -> Result<(), BuildEngineError> {
    for port in &model.signature.inputs {
        let separators: &[char] = match backend {
            // Every input is named in `--loadInputs`. Its quotes protect a colon, but not a comma.
            EngineBackend::Trtexec => &[',', '\''],
            // ONNX Runtime is told only of inputs that have an open axis, and knows no quotes.
            EngineBackend::OnnxRuntime if port.dims.contains(&ANY) => &[',', ':'],
            EngineBackend::OnnxRuntime => &[],
        };
        if let Some(character) = port.name.chars().find(|c| separators.contains(c)) {
            return Err(BuildEngineError::UnspellableInput { name: port.name.clone(), character });
        }
    }
    Ok(())
}

/// Spells the shapes of a model's inputs as TensorRT takes them, as in `x:8x3,y:8`, with `quote` around each name.
pub fn spell_shapes(tensors: &TensorFile, model: &OnnxModel, quote: &str) -> String {
    let mut shapes = Vec::new();
    for port in &model.signature.inputs {
        // TensorRT refuses a shape for an input that has no open axis.
        if port.dims.contains(&ANY)
            && let Ok(tensor) = tensors.get(&port.name)
        {
            let lengths: Vec<String> = tensor.shape().iter().map(usize::to_string).collect();
            shapes.push(format!("{quote}{}{quote}:{}", port.name, lengths.join("x")));
        }
    }
    shapes.join(",")
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;

    /// Returns the largest and the smallest probe for an input of any two lengths, at a batch of 4.
    fn probes(dtype: Dtype, settings: &str) -> Result<(Tensor, Tensor), EngineProbeError> {
        let port = Port { name: "x".to_owned(), dtype, dims: vec![ANY, ANY] };
        let settings = EngineKind::with(settings);
        let maker =
            ProbeMaker { settings: &settings, port: &port, batch_axes: &[], batch: 4, is_batched: true };
        let largest = maker.largest(&TensorFile::default())?;
        let smallest = maker.smallest(&largest)?;
        Ok((largest, smallest))
    }

    #[test]
    fn a_shape_may_leave_the_batch_out() {
        let (largest, smallest) =
            probes(Dtype::F32, "shapes = { x = [9] }\nmin_shapes = { x = [2] }").unwrap();
        assert_eq!(largest.shape(), [4, 9]);
        assert_eq!(smallest.shape(), [1, 2]);
    }

    #[test]
    fn impossible_shapes_and_ranges_are_refused() {
        let refusal = |settings| probes(Dtype::I64, settings).err().unwrap();
        assert!(matches!(refusal("shapes = { x = [5, 9] }"), EngineProbeError::WrongShape { .. }));
        assert!(matches!(refusal("shapes = { x = [0] }"), EngineProbeError::ValueCount { .. }));
        assert!(matches!(refusal("min_shapes = { x = [33] }"), EngineProbeError::WrongSmallestShape { .. }));
        assert!(matches!(refusal("ranges = { x = [0.2, 0.8] }"), EngineProbeError::NoInteger { .. }));
    }

    #[test]
    fn seeded_values_never_change() {
        // The SHA-256 of `7:x:0` starts with the first word, and that of `7:x:1` with the ninth.
        let words: Vec<u32> =
            seeded_fractions(7, "x").take(9).map(|part| (part * 2_f64.powi(32)) as u32).collect();
        assert_eq!([words[0], words[8]], [0x2403_0b43, 0x4be4_f1df]);
    }
}
