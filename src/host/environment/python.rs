//! Reads Python environments without starting them: their packages, and the folders that they import from in place.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs::{self, File},
    io::Read as _,
    path::{Path, PathBuf},
};

use ledger_schema::manifest::RawName;

use super::{Variables, programs};
use crate::{
    base::os::{self, files},
    host::python::Interpreter,
};

/// What is installed in a Python environment, by the names of its packages.
#[derive(Clone, Default)]
pub struct PythonPackages {
    pub versions: BTreeMap<String, String>,
    /// The top-level modules that are not named as their package is, such as `yaml` of `pyyaml`.
    pub modules: BTreeMap<String, Vec<String>>,
}

/// Returns the packages of the Python that one of `programs` is, or starts. Failing that, it describes the active
/// environment.
pub fn packages(programs: &[PathBuf], folder: &Path, variables: &Variables) -> PythonPackages {
    match prefix_in_use(programs, folder, variables) {
        Some(prefix) => packages_at(&prefix, folder, variables),
        None => PythonPackages::default(),
    }
}

/// Returns the packages of the environment at `prefix`, when its Python is started in `folder`.
pub fn packages_at(prefix: &Path, folder: &Path, variables: &Variables) -> PythonPackages {
    let mut packages = PythonPackages::default();
    for site in import_path(prefix, folder, variables) {
        for entry in files::entries_of(&site) {
            let Some(package) = InstalledPackage::described_by(&entry) else { continue };
            // The first on the path is the one that is imported.
            if packages.versions.contains_key(&package.name) {
                continue;
            }
            let modules = package.other_modules(&site, &entry);
            if !modules.is_empty() {
                packages.modules.insert(package.name.clone(), modules);
            }
            packages.versions.insert(package.name, package.version);
        }
    }
    packages
}

pub struct InstalledPackage {
    /// The name as package indexes spell it: in lower case, with hyphens.
    pub name: String,
    pub version: String,
}

impl InstalledPackage {
    /// Reads the name of a folder such as `Foo_Bar-1.0.dist-info`.
    pub fn described_by(entry: &Path) -> Option<Self> {
        let file_name = entry.file_name()?.to_string_lossy();
        let stem = file_name.strip_suffix(".dist-info").or(file_name.strip_suffix(".egg-info"))?;
        let mut parts = stem.split('-');
        let name = parts.next()?.to_lowercase().replace(['_', '.'], "-");
        let version = parts.next()?.to_owned();
        Some(Self { name, version })
    }

    /// Returns the package's public top-level modules, apart from the one with its own name. `description` is its
    /// folder of metadata in `site`.
    fn other_modules(&self, site: &Path, description: &Path) -> Vec<String> {
        let own_module = self.name.replace('-', "_");
        let listing = match fs::read_to_string(description.join("top_level.txt")) {
            Ok(listing) => listing,
            // The list of all files can have megabytes, and most packages have just the one module.
            Err(_) if site.join(&own_module).is_dir() => return Vec::new(),
            Err(_) => fs::read_to_string(description.join("RECORD")).unwrap_or_default(),
        };
        let mut modules = BTreeSet::new();
        for line in listing.lines() {
            let top = line.split(['/', ',']).next().unwrap_or_default();
            let (module, extension) = top.split_once('.').unwrap_or((top, ""));
            let is_code = matches!(extension, "" | "py") || top.ends_with(".so");
            let is_public = module.starts_with(char::is_alphabetic) && !module.contains('-');
            if is_code && is_public && module.to_lowercase() != own_module {
                modules.insert(module.to_owned());
            }
        }
        modules.into_iter().collect()
    }
}

/// Returns the top folder of the environment that one of `programs` runs in, or else of the active one.
fn prefix_in_use(programs: &[PathBuf], folder: &Path, variables: &Variables) -> Option<PathBuf> {
    for program in programs {
        if let Some(interpreter) = interpreter(program, folder, variables)
            && let Some(prefix) = prefix_of(&interpreter, folder, variables)
        {
            return Some(prefix);
        }
    }
    if let Some(of_uv) = Interpreter::of_uv_project(programs, folder) {
        return Some(of_uv.prefix);
    }
    let active = variables.get("VIRTUAL_ENV").or(variables.get("CONDA_PREFIX"))?;
    Some(active.into())
}

/// Returns the folders in which the Python at `prefix` looks for packages, in its order.
pub fn import_path(prefix: &Path, folder: &Path, variables: &Variables) -> Vec<PathBuf> {
    let mut path = Vec::new();
    if let Some(entries) = variables.get("PYTHONPATH") {
        path.extend(std::env::split_paths(entries).map(|entry| folder.join(entry)));
    }

    let virtualenv_settings = fs::read_to_string(prefix.join("pyvenv.cfg")).unwrap_or_default();
    if !virtualenv_settings.is_empty() {
        path.extend(sites(prefix));
    }
    if os::field(&virtualenv_settings, "include-system-site-packages") == Some("false") {
        return path;
    }

    if let Some(home) = std::env::home_dir() {
        path.extend(sites(&home.join(".local")));
    }
    // In a virtualenv, `home` is the `bin` folder of the Python that it was made from.
    let base_programs = os::field(&virtualenv_settings, "home").map(Path::new);
    let base = base_programs.and_then(Path::parent).unwrap_or(prefix);
    path.extend(sites(&base.join("local")));
    path.extend(sites(base));
    path
}

/// Returns the folders of packages in the environment at `prefix`.
fn sites(prefix: &Path) -> Vec<PathBuf> {
    let mut sites = Vec::new();
    for version in files::entries_of(&prefix.join("lib")) {
        if is_python(&version) {
            sites.push(version.join("site-packages"));
            // Debian has a name of its own for the folder.
            sites.push(version.join("dist-packages"));
        }
    }
    sites.sort();
    sites
}

/// Returns the program itself if it is a Python, or else the Python that its first line names.
pub fn interpreter(program: &Path, folder: &Path, variables: &Variables) -> Option<PathBuf> {
    if is_python(program) {
        return Some(program.to_owned());
    }
    let mut head = [0; 256];
    let length = File::open(program).ok()?.read(&mut head).ok()?;
    let first_line = head[..length].split(|&byte| byte == b'\n').next()?;
    let command = str::from_utf8(first_line.strip_prefix(b"#!")?).ok()?;
    // The Python need not be the first word, as in `#!/usr/bin/env python3`.
    let python = command.split_whitespace().find(|word| is_python(Path::new(word)))?;
    programs::resolve(python, folder, variables.get("PATH").map(String::as_str))
}

/// Returns the top folder of the environment that an interpreter belongs to.
pub fn prefix_of(interpreter: &Path, folder: &Path, variables: &Variables) -> Option<PathBuf> {
    let programs = interpreter.parent()?;
    let above = programs.parent()?;
    if programs.ends_with("shims") {
        return pyenv_prefix(above, folder, variables);
    }
    // A virtualenv's interpreter is a link that leads out of it, so it must not be followed.
    if above.join("pyvenv.cfg").exists() {
        return Some(above.to_owned());
    }
    let real = interpreter.canonicalize().ok()?;
    Some(real.parent()?.parent()?.to_owned())
}

/// Returns the installation that pyenv would choose when it is started in `folder`.
fn pyenv_prefix(pyenv_root: &Path, folder: &Path, variables: &Variables) -> Option<PathBuf> {
    let versions = match variables.get("PYENV_VERSION") {
        Some(versions) => versions.clone(),
        None => {
            let local_files = folder.ancestors().map(|folder| folder.join(".python-version"));
            let mut files = local_files.chain([pyenv_root.join("version")]);
            files.find_map(|file| fs::read_to_string(file).ok())?
        }
    };
    let first = versions.split([':', '\n', ' ']).next()?;
    Some(pyenv_root.join("versions").join(first))
}

/// Returns the source folders of the editable installs in the environment at `prefix`.
pub fn editable_installs(prefix: &Path) -> BTreeSet<PathBuf> {
    let mut targets = BTreeSet::new();
    for site in sites(prefix) {
        if site.ends_with("site-packages") {
            targets.extend(files::entries_of(&site).iter().flat_map(|entry| targets_of(entry)));
        }
    }
    targets.retain(|target| {
        // What lies in another environment's `site-packages` is a library too.
        let is_library = target.starts_with(prefix) || target.iter().any(|part| part == "site-packages");
        target.is_absolute() && !is_library
    });
    targets
}

/// Returns the paths that an entry of `site-packages` points to.
fn targets_of(entry: &Path) -> Vec<PathBuf> {
    match entry.extension().and_then(OsStr::to_str) {
        Some("pth" | "egg-link") => {
            let text = fs::read_to_string(entry).unwrap_or_default();
            text.lines().map(PathBuf::from).collect()
        }
        Some("dist-info") => editable_source(entry).into_iter().collect(),
        _ => Vec::new(),
    }
}

/// Returns the source folder that a package's `direct_url.json` names (PEP 610), if the install is editable.
fn editable_source(dist_info: &Path) -> Option<PathBuf> {
    let text = fs::read(dist_info.join("direct_url.json")).ok()?;
    let origin: serde_json::Value = serde_json::from_slice(&text).ok()?;
    if origin["dir_info"]["editable"] != true {
        return None;
    }
    // A `RawName` is written with the same percent escapes as a URL.
    let path: RawName = origin["url"].as_str()?.strip_prefix("file://")?.parse().ok()?;
    Some(files::os_path(&path).to_owned())
}

/// Returns the paths that a package's `RECORD` lists. Its hashes are not believed, because an edit of a file leaves
/// them as they were.
pub fn paths_in_record(record: &[u8]) -> Vec<String> {
    let rows = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(record);
    let mut paths = Vec::new();
    for row in rows.into_byte_records().flatten() {
        paths.push(String::from_utf8_lossy(&row[0]).into_owned());
    }
    paths
}

pub fn is_python(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python"))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    #[test]
    fn a_path_in_a_record_may_be_quoted() {
        let record = b"a.py,sha256=x,1\r\n\"b,\"\"c\"\".py\",,\n\n";
        assert_eq!(paths_in_record(record), ["a.py", "b,\"c\".py"]);
    }

    /// Makes an isolated virtualenv, with these files in its `site-packages`.
    fn virtualenv(files: &[(&str, &str)]) -> TempDir {
        let prefix = TempDir::new().unwrap();
        fs::write(prefix.path().join("pyvenv.cfg"), "include-system-site-packages = false\n").unwrap();
        for (name, text) in files {
            let path = prefix.path().join("lib/python3.12/site-packages").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        prefix
    }

    #[test]
    fn a_package_on_pythonpath_hides_the_installed_one() {
        let prefix =
            virtualenv(&[("Foo_Bar-1.0.dist-info/RECORD", ""), ("old-2-py3.egg-info", ""), ("a-b.py", "")]);
        let root = prefix.path();
        fs::create_dir_all(root.join("vendor/foo.bar-3.dist-info")).unwrap();
        let variables = Variables::from([("PYTHONPATH".into(), "vendor".into())]);
        let found = packages(&[root.join("bin/python")], root, &variables).versions;
        assert_eq!(found, BTreeMap::from([("foo-bar".into(), "3".into()), ("old".into(), "2".into())]));
    }

    #[test]
    fn modules_are_listed_only_where_they_have_another_name_than_their_package() {
        let record = "PIL/Image.py,,\n_private.py,,\nfast.abi3.so,,\npillow.libs/a.so,,\n../../bin/x,,\npillow-1.dist-info/RECORD,,\n";
        let prefix = virtualenv(&[
            ("pillow-1.dist-info/RECORD", record),
            ("attrs-2.dist-info/top_level.txt", "attr\nattrs\n"),
            ("Plain_One-3.dist-info/RECORD", "plain_one.py,,\n"),
        ]);
        let found = packages(&[prefix.path().join("bin/python")], prefix.path(), &Variables::new()).modules;
        assert_eq!(
            serde_json::json!(found),
            serde_json::json!({"attrs": ["attr"], "pillow": ["PIL", "fast"]})
        );
    }

    #[test]
    fn only_source_folders_count_as_editable_installs() {
        let prefix = virtualenv(&[
            ("a.pth", "/src/a\nimport b\n/other/site-packages\n"),
            ("c-1.dist-info/direct_url.json", r#"{"url":"file:///src/c","dir_info":{"editable":true}}"#),
            ("d-1.dist-info/direct_url.json", r#"{"url":"file:///src/d","dir_info":{}}"#),
        ]);
        assert_eq!(editable_installs(prefix.path()), BTreeSet::from(["/src/a".into(), "/src/c".into()]));
    }
}
