//! Where a stage ran. It explains a divergence, and is no part of a stage's identity.

use std::{collections::BTreeMap, fmt};

use super::PythonEnvironment;
use crate::{Digest, StagePath, text::is_default};

record! {
    /// The machine and the software around a stage.
    Environment {
        /// The version of stagelog.
        pub stagelog: String,
        /// The host's name.
        pub host: String,
        /// The operating system.
        pub os: Os,
        /// The processor.
        pub cpu: Cpu,
        /// The host's NVIDIA cards.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub gpus: Vec<Gpu>,
        /// What did the arithmetic of a built-in stage.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub arithmetic: Option<Arithmetic>,
        /// How many threads the stage could run at once.
        pub threads: u32,
        /// The permission bits that new files lacked.
        pub umask: u32,
        /// The absolute path of the project's folder.
        pub project: String,
        /// The user's home folder, if an input outside the project lay in it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub home: Option<String>,
        /// The programs that the command named, as they were resolved.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub executables: Vec<Executable>,
        /// Folders in the project that hold interpreters and their libraries, such as a virtualenv.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub toolchains: Vec<StagePath>,
        /// The version of each Python package that the command could import.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub packages: BTreeMap<String, String>,
        /// The top-level modules of each of those packages that has some under another name than its own.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub modules: BTreeMap<String, Vec<String>>,
        /// The Python that the command ran in, with the lock of its packages.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub python: Option<PythonEnvironment>,
        /// Those variables of a fixed allow-list that were set.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub variables: BTreeMap<String, String>,
        /// The command's standard input was a pipe or a file. What came through is not recorded.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub piped_stdin: bool,
        /// The commit that was checked out.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub git_commit: Option<String>,
        /// Whether any tracked file differed from that commit. It is absent where that was not asked.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub git_dirty: Option<bool>,
        /// The Slurm job that the stage ran in.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub slurm: Option<SlurmJob>,
    }
}

record! {
    /// An implementation of the built-in arithmetic, on a device. All give the same bits.
    Arithmetic {
        /// `native` or `torch`.
        pub backend: String,
        /// `cpu` or `cuda:N`.
        pub device: String,
        /// The model of that GPU.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub card: Option<String>,
        /// The path of the libtorch that was loaded.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub library: Option<String>,
    }
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.backend, self.device)?;
        if let Some(card) = &self.card {
            write!(f, " ({card})")?;
        }
        Ok(())
    }
}

record! {
    /// An operating system.
    Os {
        /// The distribution and its version.
        pub name: String,
        /// The kernel and its release.
        pub kernel: String,
    }
}

record! {
    /// A processor.
    Cpu {
        /// Such as `x86_64`.
        pub architecture: String,
        /// The maker's name for it.
        pub model: String,
        /// Its vector extensions, which decide the kernels that numeric libraries pick.
        pub features: Vec<String>,
    }
}

record! {
    /// A graphics card. What its driver does not report is absent.
    Gpu {
        /// Its number, as `nvidia-smi` counts.
        pub index: u32,
        /// Its model.
        pub name: String,
        /// Its unique id.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub uuid: Option<String>,
        /// Such as `9.0`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub compute_capability: Option<String>,
        /// Whether it is divided into instances.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub mig: Option<bool>,
        /// The size of its memory.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub memory_bytes: Option<u64>,
        /// The driver's version.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub driver: Option<String>,
    }
}

record! {
    /// A program that a command named.
    Executable {
        /// Where it was found.
        pub path: String,
        /// The SHA-256 of the file, after links. Absent if it could be run but not read.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub digest: Option<Digest>,
    }
}

record! {
    /// A Slurm job, as its environment describes it.
    SlurmJob {
        /// The job's id.
        pub job_id: String,
        /// The step's id, under `srun`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub step_id: Option<String>,
        /// The index in a job array.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub array_task_id: Option<String>,
        /// The cluster's name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cluster: Option<String>,
        /// The partition's name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub partition: Option<String>,
        /// The nodes of the allocation, in Slurm's notation.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub nodes: Option<String>,
    }
}
