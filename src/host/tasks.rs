//! The list of all tasks that a worker process can do.

use std::path::Path;

use super::{
    docker, onnx,
    runners::worker::{self, Task as _, WorkerError, WorkerStreams},
};
use crate::base::error::Result;

/// Does the task called `name` that `file` describes, and leaves the answer in that file.
pub fn serve(name: &str, file: &Path, streams: WorkerStreams<'_>) -> Result<()> {
    match name {
        docker::Run::NAME => worker::serve::<docker::Run>(file, streams),
        docker::Build::NAME => worker::serve::<docker::Build>(file, streams),
        onnx::Load::NAME => worker::serve::<onnx::Load>(file, streams),
        onnx::Optimize::NAME => worker::serve::<onnx::Optimize>(file, streams),
        onnx::Inference::NAME => worker::serve::<onnx::Inference>(file, streams),
        _ => Err(WorkerError::UnknownTask { name: name.to_owned() }.into()),
    }
}
