//! Finds ONNX Runtime's shared library.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ledger_schema::Digest;

use super::Provider;
use crate::base::{
    error::{Error, Result},
    hashing, os,
};

pub const GET_RUNTIME: &str = "run `python3 -m venv .venv && .venv/bin/pip install onnxruntime` in the project \
                               (onnxruntime-gpu for CUDA and TensorRT), or set ORT_DYLIB_PATH";

pub struct Library {
    pub path: PathBuf,
}

impl Library {
    /// Looks at `ORT_DYLIB_PATH`, in the project's virtualenv, in the Python on PATH, and among the
    /// system's libraries.
    pub fn find(project: Option<&Path>) -> Result<Self> {
        if let Some(named) = os::variable("ORT_DYLIB_PATH") {
            let absent = || {
                Error::unavailable(format!("ORT_DYLIB_PATH is {named}, and there is no ONNX Runtime there"))
            };
            let path = Path::new(&named).canonicalize().ok();
            let path = path.and_then(|path| if path.is_dir() { in_folder(&path) } else { Some(path) });
            return Ok(Self { path: path.ok_or_else(|| absent().old_hint(GET_RUNTIME))? });
        }
        let own = project
            .into_iter()
            .flat_map(|root| [".venv", "venv"].map(|name| root.join(name).join("bin/python")));
        let packages = own.chain(["python3".into(), "python".into()]).filter_map(|python| package(&python));
        let conda = os::variable("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
        let system = searched_folders().into_iter().chain(conda).chain(system_folders());
        let path = packages.chain(system).find_map(|folder| in_folder(&folder));
        Ok(Self {
            path: path
                .ok_or_else(|| Error::unavailable("ONNX Runtime is not installed").old_hint(GET_RUNTIME))?,
        })
    }

    /// The digest of each library that builds an engine, by its file's name, which holds its version.
    pub fn toolchain(&self, provider: Provider) -> Result<BTreeMap<String, Digest>> {
        let mut folders = self.search_path().into_iter().chain(system_folders());
        let tensorrt = (provider == Provider::TensorRt)
            .then(|| folders.find_map(|folder| named(&folder, "libnvinfer.so")))
            .flatten();
        let identify = |path: &PathBuf| {
            Ok((
                path.file_name().unwrap_or_default().to_string_lossy().into(),
                hashing::hash_file(path)?.digest,
            ))
        };
        [&self.path].into_iter().chain(&tensorrt).map(identify).collect()
    }

    fn search_path(&self) -> Vec<PathBuf> {
        // pip puts CUDA, cuDNN and TensorRT beside it, where the loader does not look.
        let packages = self.path.ancestors().nth(3).unwrap_or(Path::new("/"));
        let beside = list(&packages.join("nvidia"))
            .map(|package| package.join("lib"))
            .chain([packages.join("tensorrt_libs")]);
        searched_folders().into_iter().chain(beside.filter(|folder| folder.is_dir())).collect()
    }

    /// The variables of a process that loads it.
    pub fn variables(&self) -> Vec<(String, String)> {
        let search_path: Vec<_> =
            self.search_path().iter().map(|folder| folder.to_string_lossy().into_owned()).collect();
        let variables = [
            ("ORT_DISABLE_TELEMETRY", "1"),
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
            ("LD_LIBRARY_PATH", &search_path.join(":")),
        ];
        variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
    }
}

/// The folder in which a Python's onnxruntime package keeps the library.
fn package(python: &Path) -> Option<PathBuf> {
    const SCRIPT: &str =
        "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])";
    // From the root, so that no file of the project is taken for a module.
    let output =
        Command::new(python).args(["-c", SCRIPT]).current_dir("/").stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| Path::new(String::from_utf8_lossy(&output.stdout).trim()).join("capi"))
}

fn searched_folders() -> Vec<PathBuf> {
    std::env::split_paths(&os::variable("LD_LIBRARY_PATH").unwrap_or_default())
        .filter(|folder| folder.is_absolute())
        .collect()
}

fn system_folders() -> [PathBuf; 4] {
    ["/usr/local/lib", &format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH), "/usr/lib64", "/usr/lib"]
        .map(PathBuf::from)
}

fn in_folder(folder: &Path) -> Option<PathBuf> {
    named(folder, "libonnxruntime.so")
}

fn named(folder: &Path, start: &str) -> Option<PathBuf> {
    let is_meant =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start));
    list(folder).filter(is_meant).max()?.canonicalize().ok()
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
