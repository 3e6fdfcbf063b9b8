//! Hints for the errors of the layer `host`.

use crate::{
    base::error::Hint,
    host::{
        arithmetic::TorchWorkerError,
        docker::{DockerError, archive::ImageArchiveError, dockerfile::DockerfileError},
        download::DownloadError,
        environment::gpu::{Device, GpuError},
        onnx::{OnnxRuntimeError, Provider},
        runners::{namespace::LaunchTrialError, trace::TracerError, worker::WorkerError},
        slurm::{JobFailure, SlurmError},
    },
};

impl Hint for DownloadError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Refused { .. } => "check the URL; it must lead to the file itself, and need no login",
            Self::GaveUp { .. } => "check the network, and run the stage again: it takes up what has arrived",
            Self::BadUrl | Self::SecretInUrl | Self::NoRuntime(_) | Self::Untrusted { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for DockerError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Unreachable { .. } => "start it and check that you may use its socket, or set DOCKER_HOST",
            Self::NoContext { .. } | Self::RemoteContext { .. } => {
                "choose another with `docker context use` or DOCKER_CONTEXT, or set DOCKER_HOST"
            }
            Self::BadImageName { .. } => "write it as NAME:TAG",
            Self::NoImage { .. } => "stagelog pulls nothing; use `docker pull` or `docker load` first",
            Self::NoPinnedImage { .. } => {
                "bring that image here with `docker save` and `docker load`, under that name, or pull it by its digest"
            }
            Self::CannotLimitMemory => "enable the memory cgroup",
            Self::WithGpus { .. } => "a container gets GPUs only through the NVIDIA Container Toolkit",
            Self::DockerfileRejected { .. } => {
                "the classic builder does not know BuildKit's syntax, such as `<<EOF` and `--mount`"
            }
            Self::NoRuntime(_)
            | Self::NoParentDeathSignal(_)
            | Self::Refused { .. }
            | Self::ContainerStopped
            | Self::NoExitCode
            | Self::BuildFailed { .. }
            | Self::BuildStopped
            | Self::BuildGaveNoImage => return None,
        };
        Some(hint.into())
    }
}

impl Hint for DockerfileError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::OtherImage { .. } => "write `FROM $BASE`; no other image is fetched",
            Self::QuotedCopyFlag => "write it plainly",
            Self::AddCouldDownload => "put it into the context, and `COPY` it",
            Self::OnBuild => "put the instruction into the Dockerfile that needs it",
            Self::BaseUnused { .. } => "write `FROM $BASE`",
        };
        Some(hint.into())
    }
}

impl Hint for ImageArchiveError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotOneImage { .. } => "choose with `ref` and `platform`",
            Self::Unreadable(_)
            | Self::NoIndex
            | Self::MissingDocument { .. }
            | Self::MalformedDocument { .. }
            | Self::MissingConfig { .. }
            | Self::MissingLayer { .. } => "it must be an OCI layout, or the whole output of `docker save`",
        };
        Some(hint.into())
    }
}

impl Hint for GpuError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoDriver { .. } | Self::NotVisible { .. } => {
                "run this on a GPU host, or ask for the CPU; `stagelog doctor` lists the cards"
            }
            Self::CannotList { .. } | Self::NoCards => {
                "it needs an NVIDIA card and its driver; CPU stages do without"
            }
        };
        Some(hint.into())
    }
}

impl Hint for TorchWorkerError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotInstalled | Self::CannotCompute { device: Device::Cpu, .. } => {
                "set LIBTORCH to the folder of PyTorch 2.10 or 2.11, and install stagelog with `--features torch`"
            }
            Self::CannotCompute { device: Device::Cuda(_), .. } => {
                "give it a libtorch with CUDA in LD_LIBRARY_PATH, or pass `--backend native`"
            }
            Self::Ended { .. } | Self::MalformedAnswer => return None,
        };
        Some(hint.into())
    }
}

impl Hint for OnnxRuntimeError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotInstalled | Self::NotAtNamedPath { .. } | Self::Unusable { .. } => {
                "run `python3 -m venv .venv && .venv/bin/pip install onnxruntime` in this folder \
                 ('onnxruntime-gpu[cuda,cudnn]' for a GPU), or set ORT_DYLIB_PATH"
            }
            Self::NoProvider { provider: Provider::TensorRt, .. } => {
                "install 'onnxruntime-gpu[cuda,cudnn]' in place of onnxruntime, and beside it the package tensorrt, \
                 in the version that this ONNX Runtime was built for"
            }
            Self::NoProvider { .. } => {
                "install 'onnxruntime-gpu[cuda,cudnn]' in place of onnxruntime; its extras bring CUDA and cuDNN"
            }
            Self::FellBack { .. } => {
                "its log above says why; CUDA, cuDNN and TensorRT must have the versions that it was built for"
            }
            Self::CannotLoad { .. } => "check it with `onnx.checker`, or use a later runtime",
            Self::OptionRefused { .. }
            | Self::CannotRun { .. }
            | Self::NotNumbers { .. }
            | Self::UnreadableOutput { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for WorkerError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::UnknownTask { .. } | Self::NoAnswer { .. } => None,
        }
    }
}

impl Hint for LaunchTrialError {
    fn hint(&self) -> Option<String> {
        match self {
            Self::Unstarted(_) | Self::Failed { .. } => None,
        }
    }
}

impl Hint for TracerError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotAllowed { .. } => {
                "it needs Linux 5.3, ptrace, and no debugger around stagelog; or declare the files with --in \
                 and --out"
            }
            Self::EndedAtOnce | Self::Refused { .. } => return None,
        };
        Some(hint.into())
    }
}

impl Hint for SlurmError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoController { is_configured: true, .. } => "check that its controller is up",
            Self::NoController { is_configured: false, .. } => {
                "use a login node of the cluster, or set SLURM_CONF"
            }
            Self::NotSubmitted { .. } => "change the stage's `slurm`, or override it with --sbatch",
            Self::AlreadyWatched => "wait for it, or end it first",
            Self::LeftRunning { .. } => "the jobs go on; the same command picks them up",
            Self::JobFailed { failure, .. } => match failure {
                JobFailure::NodeLost | JobFailure::Cancelled => "try again",
                JobFailure::TimedOut => "raise `time` in the stage's `slurm`, or pass --sbatch=--time=…",
                JobFailure::Preempted => "try again, perhaps in another partition",
                JobFailure::OutOfMemory => "raise `memory` in the stage's `slurm`, or pass --sbatch=--mem=…",
                JobFailure::NoAnswer => "its nodes must share the project's folder, and this stagelog",
            },
            Self::NotInstalled { .. }
            | Self::CommandFailed { .. }
            | Self::NoJobId { .. }
            | Self::UnwritableAnswer(_) => return None,
        };
        Some(hint.into())
    }
}

impl Hint for crate::host::runners::local::KeeperLost {
    fn hint(&self) -> Option<String> {
        Some("check that nothing of the command is still running, and run the stage again".into())
    }
}
