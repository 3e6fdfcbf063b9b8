//! Reads Python environments without starting them: their packages, and the folders that they import from in place.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::manifest::RawName;

use super::Variables;

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_python(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python"))
}

/// The folders of packages in the environment at `prefix`. Debian has a name of its own for them.
fn sites(prefix: &Path) -> Vec<PathBuf> {
    let versions = list(&prefix.join("lib")).filter(|folder| is_python(folder));
    let mut sites: Vec<_> = versions
        .flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name)))
        .collect();
    sites.sort();
    sites
}

/// The packages of the Python that one of `programs` is, or starts. Failing that, those of the active environment.
pub fn packages(programs: &[PathBuf], folder: &Path, variables: &Variables) -> BTreeMap<String, String> {
    let started = programs
        .iter()
        .find_map(|program| prefix(&interpreter(program, folder, variables)?, folder, variables));
    let active =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().find_map(|name| variables.get(name)).map(PathBuf::from);
    let Some(prefix) = started.or(active) else { return BTreeMap::new() };

    let settings = fs::read_to_string(prefix.join("pyvenv.cfg")).unwrap_or_default();
    let is_isolated = crate::base::os::field(&settings, "include-system-site-packages") == Some("false");
    let base = crate::base::os::field(&settings, "home")
        .and_then(|programs| Path::new(programs).parent())
        .unwrap_or(&prefix);
    let personal = std::env::home_dir().map(|home| home.join(".local"));
    let shared = personal.into_iter().chain([base.join("local"), base.to_owned()]).filter(|_| !is_isolated);
    let own = (!settings.is_empty()).then(|| prefix.clone());
    let searched = variables
        .get("PYTHONPATH")
        .into_iter()
        .flat_map(std::env::split_paths)
        .map(|entry| folder.join(entry));

    let mut packages = BTreeMap::new();
    for entry in searched
        .chain(own.into_iter().chain(shared).flat_map(|prefix| sites(&prefix)))
        .flat_map(|site| list(&site))
    {
        let name = entry.file_name().unwrap_or_default().to_string_lossy();
        let mut parts =
            name.strip_suffix(".dist-info").or(name.strip_suffix(".egg-info")).unwrap_or_default().split('-');
        if let Some((name, version)) = parts.next().zip(parts.next()) {
            // The first on the path is the one that is imported.
            packages
                .entry(name.to_lowercase().replace(['_', '.'], "-"))
                .or_insert_with(|| version.to_owned());
        }
    }
    packages
}

/// The program itself, or the Python that its first line names.
fn interpreter(program: &Path, folder: &Path, variables: &Variables) -> Option<PathBuf> {
    if is_python(program) {
        return Some(program.to_owned());
    }
    let mut head = [0; 256];
    let length = std::io::Read::read(&mut fs::File::open(program).ok()?, &mut head).ok()?;
    let line = head[..length].strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let named = str::from_utf8(line).ok()?.split_whitespace().find(|word| is_python(word.as_ref()))?;
    super::programs::resolve(named, folder, variables.get("PATH").map(String::as_str))
}

fn prefix(interpreter: &Path, folder: &Path, variables: &Variables) -> Option<PathBuf> {
    let (programs, above) = (interpreter.parent()?, interpreter.ancestors().nth(2)?);
    if programs.ends_with("shims") {
        // pyenv chooses a version when it is started.
        let files =
            folder.ancestors().map(|folder| folder.join(".python-version")).chain([above.join("version")]);
        let chosen = variables
            .get("PYENV_VERSION")
            .cloned()
            .or_else(|| files.into_iter().find_map(|file| fs::read_to_string(file).ok()))?;
        return Some(above.join("versions").join(chosen.split([':', '\n', ' ']).next()?));
    }
    if above.join("pyvenv.cfg").exists() {
        return Some(above.to_owned());
    }
    Some(interpreter.canonicalize().ok()?.ancestors().nth(2)?.to_owned())
}

/// The targets of the editable installs in the environment at `prefix`.
pub fn editable_installs(prefix: &Path) -> BTreeSet<PathBuf> {
    let entries =
        sites(prefix).into_iter().filter(|site| site.ends_with("site-packages")).flat_map(|site| list(&site));
    let targets =
        entries.flat_map(|entry| match entry.extension().and_then(|extension| extension.to_str()) {
            Some("pth" | "egg-link") => {
                fs::read_to_string(entry).unwrap_or_default().lines().map(PathBuf::from).collect()
            }
            Some("dist-info") => Vec::from_iter(declared_source(&entry)),
            _ => Vec::new(),
        });
    // What lies in another environment's `site-packages` is a library too.
    let is_source =
        |target: &PathBuf| !target.starts_with(prefix) && !target.iter().any(|part| part == "site-packages");
    targets.filter(|target| target.is_absolute()).filter(is_source).collect()
}

/// Reads `direct_url.json` (PEP 610).
fn declared_source(dist_info: &Path) -> Option<PathBuf> {
    let origin: serde_json::Value =
        serde_json::from_slice(&fs::read(dist_info.join("direct_url.json")).ok()?).ok()?;
    let url = origin["url"].as_str().filter(|_| origin["dir_info"]["editable"] == true)?;
    let path: RawName = url.strip_prefix("file://")?.parse().ok()?;
    Some(crate::base::os::files::os_path(&path).to_owned())
}
