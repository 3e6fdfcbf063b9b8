//! ONNX files, and ONNX Runtime. The runtime is found at run time, and loaded only in a worker.

mod library;
mod model;
mod session;

pub use library::Library;
pub use model::Model;
pub use session::{Inference, Load, Optimization, Optimize, Precision, Provider, Settings};
