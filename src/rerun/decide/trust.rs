//! Decides whether a stage that someone else signed may run without the user's leave.

use std::fmt;

use ledger_schema::body::Spec;

/// Where the programs of a stage run.
#[derive(Clone, Copy)]
pub enum ProgramPlace {
    /// The stage's own command runs on this host.
    Host,
    /// The stage's own command runs in a container.
    Container,
    /// The stage is built in, and starts a worker of ours.
    BuiltInWorker,
}

/// How a stage could reach something of the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForeignRisk {
    HostCommand,
    Network,
    Secrets,
    Variables,
}

/// Returns how a stage that starts programs could reach something of the user's, or `None` if it cannot.
pub fn risk(spec: &Spec, programs: ProgramPlace) -> Option<ForeignRisk> {
    match programs {
        ProgramPlace::Host => Some(ForeignRisk::HostCommand),
        _ if spec.resources.network => Some(ForeignRisk::Network),
        _ if !spec.secrets.is_empty() => Some(ForeignRisk::Secrets),
        // A built-in stage's worker runs on the host, where a variable can make it load any library.
        ProgramPlace::BuiltInWorker if !spec.variables.is_empty() => Some(ForeignRisk::Variables),
        ProgramPlace::BuiltInWorker | ProgramPlace::Container => None,
    }
}

/// Writes the words that come before "was signed by someone else's key".
impl fmt::Display for ForeignRisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::HostCommand => "its command",
            Self::Network => "it asks for a network, and",
            Self::Secrets => "it asks for secrets, and",
            Self::Variables => "it sets variables, and",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{ProgramPlace::*, *};
    use crate::rerun::{RerunError, fixtures::success};

    fn plain_spec() -> Spec {
        success("train", 1, &[], &[]).started.spec
    }

    #[test]
    fn a_command_on_the_host_is_always_a_risk() {
        assert_eq!(risk(&plain_spec(), Host), Some(ForeignRisk::HostCommand));
        assert_eq!(risk(&plain_spec(), Container), None);
        assert_eq!(risk(&plain_spec(), BuiltInWorker), None);
    }

    #[test]
    fn a_network_or_a_secret_is_a_risk_anywhere() {
        let mut networked = plain_spec();
        networked.resources.network = true;
        let mut secretive = plain_spec();
        secretive.secrets.push("TOKEN".into());
        for place in [Container, BuiltInWorker] {
            assert_eq!(risk(&networked, place), Some(ForeignRisk::Network));
            assert_eq!(risk(&secretive, place), Some(ForeignRisk::Secrets));
        }
    }

    #[test]
    fn a_variable_is_a_risk_only_outside_a_container() {
        let mut spec = plain_spec();
        spec.variables.insert("LD_PRELOAD".into(), Some("library.so".into()));
        assert_eq!(risk(&spec, BuiltInWorker), Some(ForeignRisk::Variables));
        assert_eq!(risk(&spec, Container), None);
    }

    #[test]
    fn a_refusal_names_its_risk() {
        let refusal = RerunError::Untrusted { risk: ForeignRisk::Secrets };
        assert_eq!(refusal.to_string(), "it asks for secrets, and was signed by someone else's key");
    }
}
