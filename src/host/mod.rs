//! The machine that stagelog runs on: its processes, Docker, Slurm, ONNX Runtime, GPUs and network.
//!
//! A program that only audits needs just `http`.

#[cfg(feature = "cli")]
pub mod arithmetic;
#[cfg(feature = "cli")]
pub mod docker;
#[cfg(feature = "cli")]
pub mod download;
#[cfg(feature = "cli")]
pub mod environment;
pub mod http;
#[cfg(feature = "cli")]
pub mod onnx;
#[cfg(feature = "cli")]
pub mod python;
#[cfg(feature = "cli")]
pub mod runners;
#[cfg(feature = "cli")]
pub mod slurm;
#[cfg(feature = "cli")]
pub mod survey;
#[cfg(feature = "cli")]
pub mod tasks;
