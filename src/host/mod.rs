//! The machine that stagelog runs on: its processes, Docker, Slurm, ONNX Runtime, GPUs and network.

pub mod arithmetic;
pub mod docker;
pub mod download;
pub mod environment;
pub mod http;
pub mod onnx;
pub mod runners;
pub mod slurm;
pub mod survey;
pub mod tasks;
