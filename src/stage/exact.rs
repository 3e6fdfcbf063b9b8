//! Chooses the device on which an exact stage computes.

use ledger_schema::body::Gpus;

use super::Job;
use crate::host::environment::gpu::{self, Device};

/// The version of exact arithmetic that this build has. `VERSION` in `python/stagelog/_exact` is the same.
pub const EXACT_VERSION: u32 = 1;

/// Puts a program's arithmetic on a device of stagelog's choice. Its tensors then all live on the CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExactPlacement {
    /// What torch tells a program that asks for a GPU. A rerun must take the path that the recorded run took.
    pub sees_gpu: bool,
    pub device: Device,
    /// The program may send tensors to a GPU, and the CPU stands in for that. One that has run on the CPU without this
    /// must not get it, since its autocast for CUDA would then take effect.
    pub stands_in: bool,
}

impl Job {
    /// Returns the placement of an exact stage when the user asks for `device`, or `None` if the program is left to
    /// choose its own devices.
    pub fn placement(&self, device: Option<Device>) -> Option<ExactPlacement> {
        self.spec.exact.as_ref()?;
        let Some(recorded) = &self.recorded_exact else {
            let on_cpu = ExactPlacement { sees_gpu: false, device: Device::Cpu, stands_in: true };
            return if device == Some(Device::Cpu) { Some(on_cpu) } else { None };
        };
        let stands_in = recorded.is_on_gpu() || recorded.placed;
        let placed_on = |device| Some(ExactPlacement { sees_gpu: recorded.sees_gpu, device, stands_in });
        if recorded.is_on_gpu() {
            return if device == Some(Device::Cpu) { placed_on(Device::Cpu) } else { None };
        }
        if let Some(device) = device {
            return placed_on(device);
        }
        // A program that ran on the CPU might choose otherwise if it got another answer from this host.
        let host_has_gpu = !gpu::visible().is_empty();
        if recorded.placed || recorded.sees_gpu != host_has_gpu { placed_on(Device::Cpu) } else { None }
    }

    /// Says whether this job repeats exact arithmetic that ran on a GPU, and is not moved off it.
    pub fn repeats_on_gpu(&self, device: Option<Device>) -> bool {
        let was_on_gpu = self.recorded_exact.as_ref().is_some_and(|recorded| recorded.is_on_gpu());
        was_on_gpu && self.placement(device).is_none()
    }

    /// Returns the GPUs that an exact stage gets in place of those that its spec asks for, if it gets others.
    pub(super) fn exact_gpus(&self, device: Option<Device>) -> Option<Gpus> {
        if let Some(placement) = self.placement(device) {
            return match placement.device {
                Device::Cpu => Some(Gpus::Count(0)),
                Device::Cuda(number) => Some(Gpus::Numbers(vec![number])),
            };
        }
        // A command that asks for no GPUs sees them all, and would take the first. So the chosen one comes first.
        if let Some(Device::Cuda(chosen)) = device
            && self.spec.exact.is_some()
            && self.spec.resources.gpus.is_none()
        {
            let others = gpu::visible().into_iter().map(|card| card.number).filter(|&other| other != chosen);
            return Some(Gpus::Numbers([chosen].into_iter().chain(others).collect()));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::{ExactArithmetic, ExactRun};

    use super::*;
    use crate::stage::testing::{job, spec};

    const CPU: Option<Device> = Some(Device::Cpu);
    const CARD: Option<Device> = Some(Device::Cuda(1));

    fn exact_job() -> Job {
        let mut job = job(spec(&[], &[]));
        job.spec.exact = Some(ExactArithmetic::builder().version(EXACT_VERSION).build());
        job.spec.resources.gpus = Some(Gpus::Count(2));
        job
    }

    fn replay_of(device: &str, sees_gpu: bool, placed: bool) -> Job {
        let recorded = ExactRun::builder().device(device).sees_gpu(sees_gpu).placed(placed).build();
        Job { recorded_exact: Some(recorded), ..exact_job() }
    }

    #[test]
    fn only_an_exact_stage_is_recorded_on_the_cpu_in_spite_of_its_gpus() {
        let mut job = exact_job();
        assert_eq!(
            job.placement(CPU),
            Some(ExactPlacement { sees_gpu: false, device: Device::Cpu, stands_in: true })
        );
        assert_eq!(job.gpu_request(CPU), None);
        assert_eq!(job.placement(CARD), None);

        job.spec.exact = None;
        assert_eq!(job.placement(CPU), None);
        assert_eq!(job.gpu_request(CPU), Some(Gpus::Count(2)));
    }

    #[test]
    fn the_record_of_a_gpu_leaves_it_only_when_the_user_asks() {
        let mut job = replay_of("H100", true, false);
        assert_eq!(
            job.placement(CPU),
            Some(ExactPlacement { sees_gpu: true, device: Device::Cpu, stands_in: true })
        );
        assert_eq!(job.gpu_request(CPU), None);
        assert!(job.repeats_on_gpu(None) && job.repeats_on_gpu(CARD) && !job.repeats_on_gpu(CPU));

        job.spec.resources.gpus = None;
        assert_eq!(job.gpu_request(None), Some(Gpus::Count(1)));
        assert_eq!(job.gpus(CARD)[0], 1);
    }

    #[test]
    fn the_record_of_a_cpu_moves_to_just_the_chosen_card() {
        let job = replay_of(ExactRun::CPU, false, true);
        assert_eq!(
            job.placement(CARD),
            Some(ExactPlacement { sees_gpu: false, device: Device::Cuda(1), stands_in: true })
        );
        assert_eq!(job.gpus(CARD), [1]);
        assert_eq!(job.placement(None), job.placement(CPU));
    }

    #[test]
    fn the_record_of_a_cpu_is_placed_on_a_host_that_would_answer_otherwise() {
        let has_gpu = !gpu::visible().is_empty();
        assert_eq!(replay_of(ExactRun::CPU, has_gpu, false).placement(None), None);
        assert!(!replay_of(ExactRun::CPU, !has_gpu, false).placement(None).unwrap().stands_in);
    }
}
