//! Writes a lock in the formats that other tools install from: `pylock.toml`, and conda's explicit list.

use std::path::Path;

use ledger_schema::body::{LockedPackage, OriginKind, PythonLock};
use reqwest::Url;
use toml::{Table, Value};

use super::{PythonError, installers::PackageSource, label, minor_version};
use crate::base::{error::Result, hashing, os::files::entries_of, text};

/// A lock in a standard format.
pub struct StandardLock {
    pub text: String,
    /// What the text lacks, in sentences.
    pub gaps: Vec<String>,
}

/// Returns the list that `conda create --file` and `micromamba create --file` take.
pub fn conda_list(lock: &PythonLock) -> Result<StandardLock> {
    let mut urls = Vec::new();
    let mut left_out = Vec::new();
    for package in &lock.packages {
        match (&package.origin.url, &package.origin.sha256) {
            (Some(url), Some(sha256)) if package.origin.kind == OriginKind::Conda => {
                urls.push(format!("{url}#{sha256}\n"));
            }
            (Some(url), None) if package.origin.kind == OriginKind::Conda => urls.push(format!("{url}\n")),
            _ => left_out.push(label(package)),
        }
    }
    if urls.is_empty() {
        return Err(PythonError::NotConda.into());
    }
    let gaps = Vec::from_iter(gap("this format has no place for", &left_out));
    Ok(StandardLock { text: format!("@EXPLICIT\n{}", urls.concat()), gaps })
}

/// Returns a `pylock.toml`. An installed package does not know its wheel, so that is looked up in `source`.
pub fn pylock(lock: &PythonLock, source: &PackageSource) -> Result<StandardLock> {
    let mut gaps = Vec::new();
    let mut indexed: Vec<_> = lock.packages.iter().collect();
    indexed.retain(|package| package.origin.kind == OriginKind::Index);
    let mut resolved = Vec::new();
    if source.wheels.is_none() && !indexed.is_empty() {
        match ask_index(&indexed, lock, source) {
            Ok(entries) => resolved = entries,
            Err(why) => gaps.push(format!("the index was not asked for the wheels: {why}")),
        }
    }

    let mut entries = Vec::new();
    let mut left_out = Vec::new();
    let mut without_files = Vec::new();
    for package in &lock.packages {
        if matches!(package.origin.kind, OriginKind::Conda | OriginKind::PathFile | OriginKind::Unlisted) {
            left_out.push(label(package));
            continue;
        }
        let mut files = match &source.wheels {
            Some(folder) => wheels_in(folder, package)?,
            None => files_on_index(package, &resolved),
        };
        if files.is_empty() {
            files = direct_reference(package);
        }
        if files.is_empty() {
            without_files.push(label(package));
        }
        entries.push(Value::Table(entry(package, files)));
    }
    gaps.extend(gap("this format has no place for", &left_out));
    gaps.extend(gap("installers will refuse the file, because it names no wheel of", &without_files));

    let mut top = strings([("lock-version", Some("1.0")), ("created-by", Some("stagelog"))]);
    if let Some(version) = &lock.version {
        top.insert("requires-python".into(), format!("=={}.*", minor_version(version)).into());
    }
    top.insert("packages".into(), entries.into());
    Ok(StandardLock { text: top.to_string(), gaps })
}

fn gap(words: &str, packages: &[String]) -> Option<String> {
    if packages.is_empty() { None } else { Some(format!("{words} {}", text::some_of(packages, 10))) }
}

/// Returns a table of those `values` that are present.
fn strings<const N: usize>(values: [(&str, Option<&str>); N]) -> Table {
    let mut table = Table::new();
    for (key, value) in values {
        if let Some(value) = value {
            table.insert(key.into(), value.into());
        }
    }
    table
}

fn table_of(key: &str, value: impl Into<Value>) -> Table {
    Table::from_iter([(key.to_owned(), value.into())])
}

fn entry(package: &LockedPackage, files: Table) -> Table {
    // The standard forbids a version for a source tree.
    let is_source_tree = files.contains_key("vcs") || files.contains_key("directory");
    let version = if is_source_tree { None } else { Some(package.version.as_str()) };
    let mut entry = strings([("name", Some(&package.name)), ("version", version)]);
    entry.extend(files);
    if let Some(digest) = package.files {
        entry.insert("tool".into(), table_of("stagelog", table_of("files", digest.to_string())).into());
    }
    entry
}

/// Returns the entries of the `pylock.toml` that uv makes for `packages`, or why there is none.
fn ask_index(
    packages: &[&LockedPackage],
    lock: &PythonLock,
    source: &PackageSource,
) -> Result<Vec<Value>, String> {
    let text = source.resolve(packages, lock.version.as_deref()).map_err(|error| error.to_string())??;
    let mut resolved = text.parse::<Table>().map_err(|error| error.to_string())?;
    match resolved.remove("packages") {
        Some(Value::Array(entries)) => Ok(entries),
        _ => Err("uv listed no packages".to_owned()),
    }
}

fn files_on_index(package: &LockedPackage, resolved: &[Value]) -> Table {
    let is_its_entry = |entry: &&Value| entry.get("name").and_then(Value::as_str) == Some(&package.name);
    let mut files = Table::new();
    if let Some(entry) = resolved.iter().find(is_its_entry) {
        for key in ["sdist", "wheels"] {
            if let Some(value) = entry.get(key) {
                files.insert(key.into(), value.clone());
            }
        }
    }
    files
}

/// Returns the wheels in `folder` that have the package's name and version.
fn wheels_in(folder: &Path, package: &LockedPackage) -> Result<Table> {
    let mut places = entries_of(folder);
    places.sort();
    let mut wheels = Vec::new();
    for place in places {
        let file_name = place.file_name().unwrap_or_default().to_string_lossy();
        let mut parts = file_name.split('-');
        let name = parts.next().unwrap_or_default().to_lowercase().replace(['_', '.'], "-");
        if file_name.ends_with(".whl") && name == package.name && parts.next() == Some(&package.version) {
            let mut wheel = strings([("name", Some(&file_name)), ("path", Some(&place.to_string_lossy()))]);
            let digest = hashing::hash_file(&place)?.digest;
            wheel.insert("hashes".into(), table_of("sha256", digest.to_string()).into());
            wheels.push(wheel);
        }
    }
    Ok(if wheels.is_empty() { Table::new() } else { table_of("wheels", wheels) })
}

/// Returns the repository, folder or archive that a package was installed from, if the standard can express it.
fn direct_reference(package: &LockedPackage) -> Table {
    let origin = &package.origin;
    let Some(url) = origin.url.as_deref() else { return Table::new() };
    let subdirectory = ("subdirectory", origin.subdirectory.as_deref());
    if origin.kind == OriginKind::Vcs {
        let commit = ("commit-id", origin.commit.as_deref());
        return table_of(
            "vcs",
            strings([("type", origin.vcs.as_deref()), ("url", Some(url)), commit, subdirectory]),
        );
    }
    if let Some(sha256) = &origin.sha256 {
        let mut archive = strings([("url", Some(url)), subdirectory]);
        archive.insert("hashes".into(), table_of("sha256", sha256.as_str()).into());
        return table_of("archive", archive);
    }
    if origin.kind != OriginKind::Archive
        && let Ok(url) = Url::parse(url)
        && let Ok(path) = url.to_file_path()
    {
        let mut directory = strings([("path", Some(&path.to_string_lossy())), subdirectory]);
        directory.insert("editable".into(), (origin.kind == OriginKind::Editable).into());
        return table_of("directory", directory);
    }
    // An archive must have a hash, and uv keeps none of one that it has installed.
    Table::new()
}
