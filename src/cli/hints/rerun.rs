//! Hints for the errors of the layer `rerun`.

use crate::{
    base::error::Hint,
    cli::pasted,
    rerun::{RerunError, snapshot::SnapshotError},
};

impl Hint for RerunError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::OnlyInSpool { .. } => "run `stagelog push` first",
            Self::RecordedOnGpu { .. } => "its arithmetic is exact, so `--device cpu` replays it here",
            Self::NotOnDevice { .. } => "give it a torch that is built for CUDA, or pass `--device cpu`",
            Self::RefusedInRerun { .. } => {
                "replay it with the recorded torch, as --rebuild does, or on another device"
            }
            Self::NoOutputs => "declare what it writes",
            Self::CannotSeal { .. } => {
                "replay on a host that allows user namespaces and ptrace, or leave out --sealed"
            }
            Self::NotSealed { .. } => "have the stage declare all that it needs, or leave out --sealed",
            Self::NoStepsToCheck { .. } => "replay it whole",
            Self::NoKeptStates => {
                "replay it whole; a stored stage keeps states if its loop uses `stagelog.steps` or `stagelog.TrainerCallback`"
            }
            Self::NoSuchSteps { .. } => "name steps among those",
            Self::NoImage => "leave out `--on docker`",
            Self::Untrusted { .. } => {
                "read it with --dry-run, and pass --allow-commands to run it with your rights"
            }
            Self::BehindLink { .. } => "declare the link's target instead",
            Self::NoCopy { .. } => "put the recorded data back, or record the stage again",
            Self::CannotHide { .. } | Self::InputNamesLivePaths { .. } => {
                "replay on a host that allows user namespaces, or have the stage use relative paths and declared inputs"
            }
            Self::WouldHideMirror { .. } => "set TMPDIR to a folder outside it",
            Self::ProgramMissing { .. } => "install it, or put it on PATH",
            Self::PackageMissing { package } => {
                let requirement = format!("{}=={}", package.name, package.version);
                return Some(format!(
                    "install it, as with `pip install {}`, or pass --rebuild",
                    pasted::word(&requirement)
                ));
            }
            Self::NoPython { .. } => {
                "pass --rebuild, or activate an environment that has those packages, or name a Python with --python"
            }
            Self::ModuleMissing { .. } => {
                "install its package; if it was a file of the project, declare that as an input"
            }
            Self::ModuleOfImageMissing { .. } => "install it, or leave out `--on local`",
            Self::ToolchainMissing { .. } => "make that environment again",
            Self::RuntimeMissing { version, is_for_gpu, .. } => {
                let package = if *is_for_gpu {
                    format!("'onnxruntime-gpu[cuda,cudnn]=={version}'")
                } else {
                    format!("onnxruntime=={version}")
                };
                return Some(format!(
                    "run `python3 -m venv .venv && .venv/bin/pip install {package}` in this folder, \
                     and put .venv/bin on PATH; or set ORT_DYLIB_PATH"
                ));
            }
            Self::Incomparable { source, .. } => return source.hint(),
            Self::NeedsGpu | Self::InputsChanged { .. } | Self::ThreadPool(_) | Self::Unsignable(_) => {
                return None;
            }
        };
        Some(hint.into())
    }
}

impl Hint for SnapshotError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NoSuccess | Self::Stale => "`stagelog run` comes first",
            Self::InTheWay { .. } => "give the snapshot a folder of its own",
            Self::Unreadable { .. } => "`stagelog snapshot write` makes a snapshot",
            Self::Malformed { .. } | Self::AlteredCopy { .. } => {
                "restore the file from git, or write the snapshot again"
            }
            Self::NoProjections { .. } | Self::Differs { .. } => {
                "if the change is intended, run `stagelog snapshot write` and commit the result"
            }
            Self::UnknownProjection { .. } => "upgrade stagelog",
        };
        Some(hint.into())
    }
}
