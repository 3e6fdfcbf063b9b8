//! ONNX Runtime. It is found at run time, and loaded only in a worker.
//!
//! Invariant: a provider that is asked for is the one that runs. Registering it must succeed, and the
//! runtime's own profile must show it at work, because it can fall back to the CPU without a word.

mod error;
mod library;
mod session;
mod settings;
mod tasks;
mod values;

pub use error::OnnxRuntimeError;
pub use library::{Library, version_in};
pub use settings::{OnnxSettings, Optimization, Precision, Provider};
pub use tasks::{Inference, Load, Optimize};
