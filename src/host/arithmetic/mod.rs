//! The arithmetic of the built-in stages, in two implementations that give the same bits.
//!
//! Invariant: a mean is the correctly rounded sum of its values, divided once by their count. Either backend
//! only adds integers. The rounding and the division happen here, because a GPU may divide by multiplying.

mod torch;
mod wire;

use std::sync::Mutex;

use ledger_schema::body::Arithmetic;

use self::torch::Worker;
pub use self::torch::find_worker;
use crate::{
    base::{
        error::{Error, Result},
        exact_sum::{self, Sum},
    },
    host::environment::{gpu, gpu::Device},
};

// The digits that the worker sends are added to the limbs of a sum as they are.
const _: () = assert!(wire::DIGIT_BITS == exact_sum::LIMB_BITS);

/// How many values go to the worker at once. A longer window takes several turns.
const BATCH: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Backend {
    /// stagelog's own code, on the CPU
    Native,
    /// libtorch, on the chosen device
    Torch,
}

/// A backend that has shown that it works on its device.
pub struct Calculator {
    worker: Option<Mutex<Worker>>,
    description: Arithmetic,
}

impl Calculator {
    pub fn start(backend: Option<Backend>, device: Option<Device>) -> Result<Self> {
        let description = Arithmetic::builder();
        let device = match (backend, device.unwrap_or(Device::Cpu)) {
            (Some(Backend::Native), _) | (None, Device::Cpu) => {
                let description = description.backend("native").device(Device::Cpu.to_string()).build();
                return Ok(Self { worker: None, description });
            }
            (_, device) => device,
        };
        let card = if let Device::Cuda(number) = device { Some(&gpu::find(number)?.card.name) } else { None };
        let (worker, library) = Worker::start(device)?;
        let description =
            description.backend("torch").device(device.to_string()).maybe_card(card).library(library);
        Ok(Self { worker: Some(worker.into()), description: description.build() })
    }

    pub fn description(&self) -> &Arithmetic {
        &self.description
    }

    /// Of the worker, if there is one.
    pub fn peak_memory_bytes(&self) -> Option<u64> {
        self.worker.as_ref()?.lock().unwrap().peak_memory_bytes()
    }

    /// Any number of these can be at work at once.
    pub fn means(&self) -> Means<'_> {
        let (sum, bits, windows, lengths, means) = Default::default();
        Means { worker: self.worker.as_ref(), sum, bits, windows, lengths, means }
    }
}

/// Takes windows of finite values, and gives their means.
pub struct Means<'a> {
    worker: Option<&'a Mutex<Worker>>,
    sum: Sum,
    /// The next question for the worker.
    bits: Vec<i64>,
    windows: Vec<i64>,
    /// Of the windows that end in that question.
    lengths: Vec<usize>,
    means: Vec<f64>,
}

impl Means<'_> {
    /// The window must not be empty.
    pub fn push(&mut self, window: impl ExactSizeIterator<Item = f64>) -> Result<()> {
        let length = window.len();
        let Some(worker) = self.worker else {
            window.for_each(|value| self.sum.add(value));
            self.divide(length);
            return Ok(());
        };
        for value in window {
            if self.bits.len() == BATCH {
                self.ask(worker)?;
            }
            self.bits.push(value.to_bits().cast_signed());
            self.windows.push(self.lengths.len() as i64);
        }
        self.lengths.push(length);
        Ok(())
    }

    /// A mean is NaN if its window's sum is too large for a double.
    pub fn finish(mut self) -> Result<Vec<f64>> {
        self.worker.map_or(Ok(()), |worker| self.ask(worker))?;
        Ok(self.means)
    }

    fn divide(&mut self, length: usize) {
        self.means.push(self.sum.take().map_or(f64::NAN, |sum| sum / length as f64));
    }

    fn ask(&mut self, worker: &Mutex<Worker>) -> Result<()> {
        let Some(count) = self.windows.last().map(|&last| last as usize + 1) else { return Ok(()) };
        let (lowest, digits) = worker.lock().unwrap().sum(&self.bits, &self.windows)?;
        let malformed = || Error::failed("the torch worker gave a malformed answer");
        let width = Some(digits.len() / count).filter(|&width| width > 0 && width * count == digits.len());
        let mut lengths = std::mem::take(&mut self.lengths).into_iter();
        for digits in digits.chunks(width.ok_or_else(malformed)?) {
            self.sum.add_digits(lowest, digits).ok_or_else(malformed)?;
            // The last window may go on in the next question.
            if let Some(length) = lengths.next() {
                self.divide(length);
            }
        }
        self.bits.clear();
        self.windows.clear();
        Ok(())
    }
}
