//! Decides whether `--accept-no-gpu` excuses a stage that could not be replayed.

use crate::{base::error::Error, host::environment::gpu, rerun::RerunError};

/// How far a stage needs a GPU, on a host that has none and where the user accepts that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuNeed {
    /// The stage needs no GPU, or this host has one, or the user does not accept its lack.
    None,
    /// The recorded run may have followed `--device` to a GPU. Only a rerun can tell whether it needs one.
    Possible,
    /// The stage's spec asks for a GPU.
    Certain,
}

impl GpuNeed {
    /// Says whether the stage is excused, given the error that kept it from being replayed.
    pub fn excuses(self, error: &Error) -> bool {
        if self == Self::None {
            return false;
        }
        matches!(error.fact(), Some(RerunError::NeedsGpu | RerunError::RecordedOnGpu { .. }))
            || is_absent_gpu(error)
    }
}

/// Says whether a rerun stopped because it looked for a GPU, and this host has none.
///
/// An error that a worker process relayed is only text, so it is never taken for this. Such a stage is not excused.
fn is_absent_gpu(error: &Error) -> bool {
    error.fact().is_some_and(gpu::GpuError::is_absent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_that_needs_an_absent_gpu_is_excused() {
        assert!(GpuNeed::Certain.excuses(&RerunError::NeedsGpu.into()));
        let Err(absent) = gpu::find(u32::MAX) else { panic!("no host has so many GPUs") };
        assert!(GpuNeed::Possible.excuses(&absent));
        assert!(!GpuNeed::None.excuses(&absent));
    }

    #[test]
    fn no_other_trouble_is_excused() {
        for need in [GpuNeed::None, GpuNeed::Possible, GpuNeed::Certain] {
            assert!(!need.excuses(&RerunError::NoOutputs.into()));
        }
        assert!(!GpuNeed::None.excuses(&RerunError::NeedsGpu.into()));
    }
}
