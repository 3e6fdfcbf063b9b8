//! Decides whether a rerun that failed speaks against its stage.

use ledger_schema::body::Cause;

use crate::rerun::ReplayOn;

/// Says whether a failure is due to this host or its user. The stage is then `not-replayable`, and not `diverged`.
pub fn is_due_to_host(cause: Cause, on: Option<ReplayOn>) -> bool {
    match cause {
        Cause::Unavailable | Cause::Interrupted => true,
        // A cluster's node may be shared, and far slower than the host that the timeout was set for.
        Cause::TimedOut => on == Some(ReplayOn::Slurm),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOT_SLURM: [Option<ReplayOn>; 3] = [None, Some(ReplayOn::Local), Some(ReplayOn::Docker)];

    #[test]
    fn an_interrupt_or_a_lacking_host_is_not_held_against_the_stage() {
        assert!(is_due_to_host(Cause::Interrupted, None));
        assert!(is_due_to_host(Cause::Unavailable, None));
    }

    #[test]
    fn a_timeout_is_forgiven_only_on_slurm() {
        assert!(is_due_to_host(Cause::TimedOut, Some(ReplayOn::Slurm)));
        for on in NOT_SLURM {
            assert!(!is_due_to_host(Cause::TimedOut, on));
        }
    }

    #[test]
    fn a_stage_that_fails_by_itself_is_never_forgiven() {
        assert!(!is_due_to_host(Cause::Failed, Some(ReplayOn::Slurm)));
        for on in NOT_SLURM {
            assert!(!is_due_to_host(Cause::Failed, on));
        }
    }
}
