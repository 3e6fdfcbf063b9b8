//! Finds the source folders that a Python environment imports from in place.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::manifest::RawName;

/// The targets of the editable installs in the environment at `prefix`.
pub fn editable_installs(prefix: &Path) -> BTreeSet<PathBuf> {
    let list =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let versions = list(prefix.join("lib"))
        .filter(|folder| folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python")));
    let entries = versions.flat_map(|version| list(version.join("site-packages")));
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
    Some(crate::objects::os_path(&path).to_owned())
}
