//! A Slurm cluster and an S3 server of a test's own, from the scripts in `tests/services`.

use std::{
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use super::{
    parts,
    sandbox::{Sandbox, until},
};

/// It stops when dropped.
pub struct Service {
    script: Child,
    variables: Vec<(&'static str, String)>,
    folder: TempDir,
}

impl Service {
    /// With the nodes `n1` and `n2`, each of 2 processors. The partition `second` has only `n2`.
    pub fn slurm() -> Option<Self> {
        let is_installed =
            ["slurmctld", "slurmd", "munged"].iter().all(|name| Path::new("/usr/sbin").join(name).exists());
        parts::require("slurmctld, slurmd and munge", is_installed).then_some(())?;
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let mut slurm = Self::start(
            "slurm",
            &listeners.map(|listener| listener.local_addr().unwrap().port().to_string()),
        );
        slurm.variables = vec![("SLURM_CONF", format!("{}/slurm.conf", slurm.folder.path().display()))];
        Some(slurm)
    }

    /// With the bucket `lab`.
    pub fn s3() -> Option<Self> {
        parts::require(
            "the SeaweedFS that scripts/test installs",
            parts::checkout().join(".tools/seaweedfs").exists(),
        )
        .then_some(())?;
        let address = format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let port = 4 * fastrand::u16(2500..5000);
        let mut s3 = Self::start("s3", &[address.clone(), port.to_string()]);
        s3.variables = vec![
            ("AWS_ENDPOINT_URL", format!("http://{address}:{port}")),
            ("AWS_ACCESS_KEY_ID", "tester".into()),
            ("AWS_SECRET_ACCESS_KEY", "open-sesame-9".into()),
        ];
        Some(s3)
    }

    fn start(name: &str, arguments: &[String]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut script = Command::new(parts::checkout().join("tests/services").join(name));
        let script = script.arg(folder.path()).args(arguments).stderr(Stdio::null()).spawn().unwrap();
        let service = Self { script, variables: Vec::new(), folder };
        until(name, || service.folder.path().join("ready").exists());
        service
    }

    /// Gives a sandbox's commands the variables that lead to it.
    pub fn serve(&self, mut sandbox: Sandbox) -> Sandbox {
        sandbox.variables.extend(self.variables.clone());
        sandbox
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        rustix::process::kill_process(Pid::from_child(&self.script), Signal::TERM).unwrap();
        self.script.wait().unwrap();
    }
}
