//! Decides on which execution provider an engine is built and run.

use ledger_schema::body::Gpus;
use stagelog_replay::history::Success;

use super::{BuildEngineError, EngineKind, RecordedEngine, settings::EngineBackend};
use crate::{
    base::error::Result,
    host::{environment::gpu::Device, onnx::Provider},
    stage::Context,
};

impl EngineKind {
    /// Returns the provider that the settings alone decide, if they do.
    pub(super) fn fixed_provider(&self) -> Option<Provider> {
        match self.backend {
            EngineBackend::Trtexec => Some(Provider::TensorRt),
            EngineBackend::OnnxRuntime => self.provider,
        }
    }

    /// Returns the provider that the settings ask for, or else the stage's `gpus`, or else `--device`.
    pub(super) fn asked_provider(&self, gpus: Option<&Gpus>, device: Option<Device>) -> Option<Provider> {
        if let Some(provider) = self.fixed_provider() {
            return Some(provider);
        }
        let wants_cpu = match gpus {
            Some(gpus) => *gpus == Gpus::Count(0),
            None => device? == Device::Cpu,
        };
        Some(if wants_cpu { Provider::Cpu } else { Provider::Cuda })
    }

    /// Returns the provider of this run. A replay has the recorded one, and never uses another in its place.
    pub(super) fn provider_in(&self, context: &Context<'_>) -> Result<Provider> {
        let device = context.run_options().device;
        let recorded = context.replayed().and_then(|(run, _)| recorded_provider(run));
        let asked = self.asked_provider(context.spec().resources.gpus.as_ref(), device);
        let Some(provider) = recorded.or(asked) else {
            return default_provider(context);
        };
        if let Some(device) = device {
            let device_is_cpu = device == Device::Cpu;
            let provider_is_cpu = provider == Provider::Cpu;
            if device_is_cpu != provider_is_cpu {
                return Err(BuildEngineError::OtherDevice { provider }.into());
            }
        }
        Ok(provider)
    }
}

fn recorded_provider(run: &Success) -> Option<Provider> {
    let name = RecordedEngine::of(run)?.candidate.recipe.provider;
    serde_json::from_value(name.into()).ok()
}

/// The default is the CPU, unless the ledger has an engine for CUDA. This run then most likely resumes one that had
/// `--device`, so the user is asked.
fn default_provider(context: &Context<'_>) -> Result<Provider> {
    if let Some(recording) = context.recording() {
        for model in recording.models()? {
            if model.candidate.recipe.provider == Provider::Cuda.name() {
                return Err(BuildEngineError::ProviderUnclear { candidate: model.candidate.path }.into());
            }
        }
    }
    Ok(Provider::Cpu)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_come_before_gpus_and_gpus_before_the_device() {
        let open = EngineKind::with("");
        let device = Some(Device::Cuda(0));
        assert_eq!(open.asked_provider(None, None), None);
        assert_eq!(open.asked_provider(None, device), Some(Provider::Cuda));
        assert_eq!(open.asked_provider(Some(&Gpus::Count(0)), device), Some(Provider::Cpu));

        let fixed = EngineKind::with("provider = 'cpu'");
        assert_eq!(fixed.asked_provider(Some(&Gpus::Count(1)), device), Some(Provider::Cpu));
    }
}
