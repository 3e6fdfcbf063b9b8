//! Hints for the errors of Python environments.

use crate::{base::error::Hint, cli::pasted, host::python::PythonError};

impl Hint for PythonError {
    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotAPython { .. } => "name an interpreter, such as .venv/bin/python",
            Self::NoWheelFolder { .. } => "`pip download --dest DIR` fills a folder with wheels",
            Self::BadLock { .. } => "upgrade stagelog",
            Self::NoLock => {
                "a run has one if its command starts Python or has an environment active, unless an earlier release recorded it"
            }
            Self::NotConda => "use --format pylock",
            Self::NoCacheFolder => "set STAGELOG_CACHE to a folder",
            Self::NoInstaller { program: "uv" } => "install it, as with `pip install uv`",
            Self::NoInstaller { .. } => "install it, or mamba or conda",
            Self::NoInterpreter { .. } => "install that version, or choose another with --python",
            Self::CondaFailed { .. } => "put the packages' archives into a folder, and pass it as --wheels",
            Self::NotAsLocked { built, .. } => {
                let built = built.to_string_lossy();
                return Some(format!(
                    "pass a folder with the recorded wheels as --wheels, or replay in what was built with --python {}",
                    pasted::word(&built)
                ));
            }
        };
        Some(hint.into())
    }
}
