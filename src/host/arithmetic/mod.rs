//! The arithmetic of the built-in stages, in two implementations that give the same bits.
//!
//! Invariant: a mean is the correctly rounded sum of its values, divided once by their count. Either backend
//! only adds integers. The rounding and the division happen here, because a GPU may divide by multiplying.

mod error;
mod torch;
mod wire;

use std::sync::Mutex;

use ledger_schema::body::Arithmetic;

use self::torch::TorchWorker;
pub use self::{error::TorchWorkerError, torch::find_worker};
use crate::{
    base::{
        error::Result,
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
    /// The native backend has no worker.
    worker: Option<Mutex<TorchWorker>>,
    description: Arithmetic,
}

impl Calculator {
    /// Starts a backend. Unless the user chose one, the CPU gets the native backend, and a GPU gets libtorch.
    pub fn start(backend: Option<Backend>, device: Option<Device>) -> Result<Self> {
        let device = device.unwrap_or(Device::Cpu);
        let default_backend = if device == Device::Cpu { Backend::Native } else { Backend::Torch };
        match backend.unwrap_or(default_backend) {
            Backend::Native => Ok(Self::native()),
            Backend::Torch => Self::torch(device),
        }
    }

    fn native() -> Self {
        let description = Arithmetic::builder().backend("native").device(Device::Cpu.to_string()).build();
        Self { worker: None, description }
    }

    fn torch(device: Device) -> Result<Self> {
        let card = match device {
            Device::Cpu => None,
            Device::Cuda(number) => Some(&gpu::find(number)?.card.name),
        };
        let worker = TorchWorker::start(device)?;
        let description = Arithmetic::builder()
            .backend("torch")
            .device(device.to_string())
            .maybe_card(card)
            .library(worker.library.clone())
            .build();
        Ok(Self { worker: Some(Mutex::new(worker)), description })
    }

    pub fn description(&self) -> &Arithmetic {
        &self.description
    }

    /// Returns the most memory that the worker has had, if there is a worker.
    pub fn peak_memory_bytes(&self) -> Option<u64> {
        self.worker.as_ref()?.lock().unwrap().peak_memory_bytes()
    }

    /// Starts a new list of means. Any number of them can be at work at once.
    pub fn means(&self) -> Means<'_> {
        Means {
            worker: self.worker.as_ref(),
            sum: Sum::default(),
            bits: Vec::new(),
            windows: Vec::new(),
            lengths: Vec::new(),
            means: Vec::new(),
        }
    }
}

/// Takes windows of finite values, and gives their means.
pub struct Means<'a> {
    worker: Option<&'a Mutex<TorchWorker>>,
    /// The sum so far of the first window that has no mean yet.
    sum: Sum,
    /// The bits of the values in the next question for the worker.
    bits: Vec<i64>,
    /// For each of those values, the number of its window in that question.
    windows: Vec<i64>,
    /// The lengths of the windows that end in that question.
    lengths: Vec<usize>,
    means: Vec<f64>,
}

impl Means<'_> {
    /// Adds a window, which must not be empty.
    pub fn push(&mut self, window: impl ExactSizeIterator<Item = f64>) -> Result<()> {
        let length = window.len();
        let Some(worker) = self.worker else {
            for value in window {
                self.sum.add(value);
            }
            self.end_window(length);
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

    /// Returns the mean of each window. A mean is NaN if its window's sum is too large for a double.
    pub fn finish(mut self) -> Result<Vec<f64>> {
        if let Some(worker) = self.worker {
            self.ask(worker)?;
        }
        Ok(self.means)
    }

    /// Turns the sum into the mean of a window of this length, and starts a new sum.
    fn end_window(&mut self, length: usize) {
        let mean = match self.sum.take() {
            Some(sum) => sum / length as f64,
            None => f64::NAN,
        };
        self.means.push(mean);
    }

    /// Sends the values that are waiting to the worker, and takes in its sums.
    fn ask(&mut self, worker: &Mutex<TorchWorker>) -> Result<()> {
        let Some(&last_window) = self.windows.last() else { return Ok(()) };
        let window_count = last_window as usize + 1;
        let sums = worker.lock().unwrap().sum(&self.bits, &self.windows)?;
        let digits_per_window = sums.digits.len() / window_count;
        if digits_per_window == 0 || digits_per_window * window_count != sums.digits.len() {
            return Err(TorchWorkerError::MalformedAnswer.into());
        }

        let mut lengths = std::mem::take(&mut self.lengths).into_iter();
        for digits in sums.digits.chunks(digits_per_window) {
            self.sum.add_digits(sums.lowest, digits).ok_or(TorchWorkerError::MalformedAnswer)?;
            // The last window has no length yet if it goes on in the next question.
            if let Some(length) = lengths.next() {
                self.end_window(length);
            }
        }
        self.bits.clear();
        self.windows.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_is_rounded_only_once_and_overflow_does_not_reach_the_next() {
        let calculator = Calculator::start(None, None).unwrap();
        let mut means = calculator.means();
        means.push([f64::MAX, f64::MAX].into_iter()).unwrap();
        means.push([1e300, 3.0, -1e300].into_iter()).unwrap();
        let means = means.finish().unwrap();
        assert!(means[0].is_nan());
        assert_eq!(means[1], 1.0);
    }

    #[test]
    fn the_native_backend_computes_on_the_cpu_whatever_the_device() {
        let calculator = Calculator::start(Some(Backend::Native), Some(Device::Cuda(1))).unwrap();
        assert_eq!(calculator.description().device, "cpu");
    }

    #[test]
    fn a_list_crosses_the_wire_whole_or_not_at_all() {
        let mut bytes = Vec::new();
        wire::send(&mut bytes, &[i64::MIN, 7]).unwrap();
        assert_eq!(wire::receive(&mut &bytes[..]).unwrap(), [i64::MIN, 7]);
        assert!(wire::receive(&mut &bytes[..bytes.len() - 1]).is_err());
    }
}
