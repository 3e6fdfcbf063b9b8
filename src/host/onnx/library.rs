//! Finds ONNX Runtime's shared library, and the libraries that it needs.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ledger_schema::Digest;

use super::{OnnxRuntimeError, Provider};
use crate::base::{
    error::Result,
    hashing,
    os::{self, files},
};

/// How the names of the libraries' files start. A version may follow.
const RUNTIME_LIBRARY: &str = "libonnxruntime.so";
const TENSORRT_LIBRARY: &str = "libnvinfer.so";

/// Returns the version in the name of ONNX Runtime's library, such as `1.24.1`. The name may be from a record.
pub fn version_in(file_name: &str) -> Option<&str> {
    let version = file_name.strip_prefix(RUNTIME_LIBRARY)?.strip_prefix('.')?;
    let is_plain = version.chars().all(|c| c.is_ascii_digit() || c == '.');
    // A bare `1` is the number of the library's interface.
    if is_plain && version.contains('.') { Some(version) } else { None }
}

/// ONNX Runtime's shared library.
pub struct Library {
    pub path: PathBuf,
}

impl Library {
    /// Looks at `ORT_DYLIB_PATH`, in the project's virtualenv, in the Python on PATH, and among the
    /// system's libraries.
    pub fn find(project: Option<&Path>) -> Result<Self> {
        if let Some(named) = os::variable("ORT_DYLIB_PATH") {
            let path =
                at_named_path(Path::new(&named)).ok_or(OnnxRuntimeError::NotAtNamedPath { path: named })?;
            return Ok(Self { path });
        }
        let path =
            in_python_package(project).or_else(in_library_folders).ok_or(OnnxRuntimeError::NotInstalled)?;
        Ok(Self { path })
    }

    /// Returns the digest of each library that builds an engine, by its file's name, which holds its version.
    pub fn toolchain(&self, provider: Provider) -> Result<BTreeMap<String, Digest>> {
        let mut libraries = vec![self.path.clone()];
        if provider == Provider::TensorRt {
            let mut folders = self.search_path();
            folders.extend(system_folders());
            libraries.extend(folders.iter().find_map(|folder| library_in(folder, TENSORRT_LIBRARY)));
        }
        let mut digests = BTreeMap::new();
        for path in &libraries {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            digests.insert(name.into_owned(), hashing::hash_file(path)?.digest);
        }
        Ok(digests)
    }

    /// Returns the variables for a process that loads this library.
    pub fn variables(&self) -> Vec<(String, String)> {
        let folders: Vec<_> =
            self.search_path().iter().map(|folder| folder.to_string_lossy().into_owned()).collect();
        vec![
            ("ORT_DISABLE_TELEMETRY".to_owned(), "1".to_owned()),
            // CUDA then numbers the cards as `nvidia-smi` does.
            ("CUDA_DEVICE_ORDER".to_owned(), "PCI_BUS_ID".to_owned()),
            ("LD_LIBRARY_PATH".to_owned(), folders.join(":")),
        ]
    }

    /// Returns the folders in which the loader must look for what this library needs.
    fn search_path(&self) -> Vec<PathBuf> {
        // pip puts the library in `site-packages/onnxruntime/capi`. CUDA, cuDNN and TensorRT go into packages beside
        // that one, where the loader does not look.
        let site_packages = self.path.ancestors().nth(3).unwrap_or(Path::new("/"));
        let nvidia_packages = files::entries_of(&site_packages.join("nvidia"));
        let mut beside: Vec<_> = nvidia_packages.iter().map(|package| package.join("lib")).collect();
        beside.push(site_packages.join("tensorrt_libs"));
        beside.retain(|folder| folder.is_dir());

        let mut folders = users_folders();
        folders.extend(beside);
        folders
    }
}

/// Returns the library at a path that the user gave, which may be that of its folder.
fn at_named_path(path: &Path) -> Option<PathBuf> {
    let path = path.canonicalize().ok()?;
    if path.is_dir() { library_in(&path, RUNTIME_LIBRARY) } else { Some(path) }
}

fn in_python_package(project: Option<&Path>) -> Option<PathBuf> {
    let mut pythons = Vec::new();
    if let Some(root) = project {
        pythons.push(root.join(".venv/bin/python"));
        pythons.push(root.join("venv/bin/python"));
    }
    pythons.push("python3".into());
    pythons.push("python".into());
    pythons.iter().find_map(|python| library_of_python(python))
}

/// Asks a Python where its onnxruntime package is, and returns the library in that.
fn library_of_python(python: &Path) -> Option<PathBuf> {
    const SCRIPT: &str =
        "import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])";
    // It runs in the root folder, so that no file of the project is taken for a module.
    let output =
        Command::new(python).args(["-c", SCRIPT]).current_dir("/").stdin(Stdio::null()).output().ok()?;
    if !output.status.success() {
        return None;
    }
    let package = String::from_utf8_lossy(&output.stdout);
    library_in(&Path::new(package.trim()).join("capi"), RUNTIME_LIBRARY)
}

fn in_library_folders() -> Option<PathBuf> {
    let mut folders = users_folders();
    if let Some(prefix) = os::variable("CONDA_PREFIX") {
        folders.push(Path::new(&prefix).join("lib"));
    }
    folders.extend(system_folders());
    folders.iter().find_map(|folder| library_in(folder, RUNTIME_LIBRARY))
}

/// Returns the folders in `LD_LIBRARY_PATH`. A relative one is left out, because it could lead into the project.
fn users_folders() -> Vec<PathBuf> {
    let listed = os::variable("LD_LIBRARY_PATH").unwrap_or_default();
    std::env::split_paths(&listed).filter(|folder| folder.is_absolute()).collect()
}

fn system_folders() -> [PathBuf; 4] {
    let debian = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    ["/usr/local/lib", &debian, "/usr/lib64", "/usr/lib"].map(PathBuf::from)
}

/// Returns the real path of the file in `folder` whose name has this start. Of several, it takes the last by name.
fn library_in(folder: &Path, name_start: &str) -> Option<PathBuf> {
    let is_meant =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(name_start));
    let last = files::entries_of(folder).into_iter().filter(is_meant).max()?;
    last.canonicalize().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_named_folder_stands_for_the_versioned_library_in_it() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(at_named_path(folder.path()), None);
        for name in ["libonnxruntime.so", "libonnxruntime.so.1.24", "libonnxruntime_providers_shared.so"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        assert!(at_named_path(folder.path()).unwrap().ends_with("libonnxruntime.so.1.24"));
    }

    #[test]
    fn the_libraries_that_pip_puts_beside_the_runtime_are_on_the_loaders_path() {
        let site = tempfile::tempdir().unwrap();
        // CUDA 12 has a package for each library, and CUDA 13 has one folder for most of them.
        let beside = ["nvidia/cublas/lib", "nvidia/cu13/lib", "nvidia/cudnn/lib", "tensorrt_libs"];
        for folder in beside {
            fs::create_dir_all(site.path().join(folder)).unwrap();
        }
        let library = Library { path: site.path().join("onnxruntime/capi/libonnxruntime.so.1.24.1") };
        let variables = BTreeMap::from_iter(library.variables());
        let searched: Vec<PathBuf> = std::env::split_paths(&variables["LD_LIBRARY_PATH"]).collect();
        for folder in beside {
            assert!(searched.contains(&site.path().join(folder)), "{folder}");
        }
    }
}
