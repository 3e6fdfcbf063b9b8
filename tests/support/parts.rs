//! Finds what some tests need and the repository does not hold.

use std::{
    io::Write as _,
    path::{Path, PathBuf},
};

/// A path in the folder of outside test data: `STAGELOG_TEST_DATA`, or `shared` beside the checkout.
pub fn shared(path: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("STAGELOG_TEST_DATA").map(PathBuf::from);
    let path = folder.unwrap_or_else(|| checkout().join("../shared")).join(path);
    require(&path.display().to_string(), path.exists()).then_some(path)
}

/// The root of the workspace.
pub fn checkout() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("Cargo.lock").exists()).expect("tests run in a checkout")
}

/// Passes on `present`. A missing part is said aloud, and fails the test under `CI=true`.
pub fn require(part: &str, present: bool) -> bool {
    if !present {
        assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI lacks {part}");
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        // Unlike `eprintln!`, this is not captured by the test harness.
        std::io::stderr().write_all(format!("SKIPPED {test}: it needs {part}\n").as_bytes()).unwrap();
    }
    present
}
