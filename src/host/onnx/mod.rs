//! ONNX Runtime. It is found at run time, and loaded only in a worker.

mod library;
mod session;

pub use library::Library;
pub use session::{Inference, Load, Optimization, Optimize, Precision, Provider, Settings};
