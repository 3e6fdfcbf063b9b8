//! Reads the repository's files for the other tests.

use std::{
    fs,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

/// A Rust file, without its comments.
pub struct SourceFile {
    /// The path from the root of the checkout, such as `src/store/keys.rs`.
    pub path: String,
    pub code: String,
}

impl SourceFile {
    pub fn new(path: &str, text: &str) -> Self {
        let lines: Vec<&str> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        Self { path: path.to_owned(), code: lines.join("\n") }
    }

    /// Returns the code before the file's unit tests, which stand at its end.
    pub fn without_tests(&self) -> &str {
        if self.path.ends_with("/tests.rs")
            || self.path.ends_with("/testing.rs")
            || self.path.contains("/tests/")
        {
            return "";
        }
        match self.code.split_once("mod tests {") {
            Some((before, _)) => before,
            None => &self.code,
        }
    }
}

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Returns the files below `folder` that have this extension, as paths from the root of the checkout.
pub fn files_in(folder: &str, extension: &str) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in WalkDir::new(checkout().join(folder)).sort_by_file_name() {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|own| own == extension) {
            paths.push(path.strip_prefix(checkout()).unwrap().to_owned());
        }
    }
    assert!(!paths.is_empty(), "{folder} has no .{extension} file");
    paths
}

pub fn read(path: &Path) -> String {
    fs::read_to_string(checkout().join(path)).unwrap()
}

pub fn rust_files_in(folder: &str) -> Vec<SourceFile> {
    let paths = files_in(folder, "rs");
    paths.iter().map(|path| SourceFile::new(path.to_str().unwrap(), &read(path))).collect()
}
