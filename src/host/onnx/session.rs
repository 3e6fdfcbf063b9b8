//! Loads ONNX Runtime into this process, and sets up a session on the provider that was asked for.

use std::fmt::Display;

use ort::{
    ep::{self, cuda::ConvAlgorithmSearch},
    logging::LogLevel,
    session::{
        Session,
        builder::{GraphOptimizationLevel, SessionBuilder},
    },
};

use super::{OnnxRuntimeError, OnnxSettings, Precision, Provider};
use crate::base::error::Result;

impl OnnxSettings {
    /// Starts to build a session that leaves its model as it is.
    pub(super) fn plain_session(&self) -> Result<SessionBuilder> {
        self.session(GraphOptimizationLevel::Disable, |tensorrt| tensorrt)
    }

    /// Starts to build a session. If the provider is TensorRT, `tune` adds to its options.
    pub(super) fn session(
        &self,
        level: GraphOptimizationLevel,
        tune: impl FnOnce(ep::TensorRT) -> ep::TensorRT,
    ) -> Result<SessionBuilder> {
        let loaded = ort::init_from(&self.library).map_err(unusable)?;
        let environment = loaded.with_telemetry(false).build().map_err(unusable)?;
        environment.set_log_level(LogLevel::Error);

        // Without `error_on_failure`, a provider that cannot be registered would be skipped.
        let providers = match self.provider {
            Provider::Cpu => Vec::new(),
            Provider::Cuda => vec![self.cuda().build().error_on_failure()],
            Provider::TensorRt => vec![tune(self.tensorrt()).build().error_on_failure()],
        };
        let builder = Session::builder(&environment).map_err(unusable)?;
        let builder = builder.with_optimization_level(level).map_err(unusable)?;
        let builder = builder.with_intra_threads(self.threads).map_err(unusable)?;
        builder.with_execution_providers(providers).map_err(|error| {
            OnnxRuntimeError::NoProvider { provider: self.provider, cause: error.to_string() }.into()
        })
    }

    fn cuda(&self) -> ep::CUDA {
        // By default, CUDA rounds to TF32 and picks convolutions by timing them.
        ep::CUDA::default()
            .with_device_id(self.gpu.cast_signed())
            .with_tf32(self.precision == Precision::Tf32)
            .with_conv_algorithm_search(ConvAlgorithmSearch::Heuristic)
    }

    fn tensorrt(&self) -> ep::TensorRT {
        let tensorrt = ep::TensorRT::default()
            .with_device_id(self.gpu.cast_signed())
            .with_fp16(self.precision == Precision::Fp16);
        match self.precision {
            Precision::Bf16 => tensorrt.with_bf16(true),
            Precision::Int8 => tensorrt.with_int8(true),
            Precision::Fp32 | Precision::Tf32 | Precision::Fp16 => tensorrt,
        }
    }
}

fn unusable(error: impl Display) -> OnnxRuntimeError {
    OnnxRuntimeError::Unusable { cause: error.to_string() }
}
