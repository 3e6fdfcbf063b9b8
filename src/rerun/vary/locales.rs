//! Locales to experiment with. Most servers have only C, so others are built where their sources are there.

use std::{
    collections::BTreeMap,
    process::{Command, Stdio},
    sync::Mutex,
};

use tempfile::TempDir;

use crate::base::os::files;

/// It sorts as a dictionary does, and has a decimal comma.
const FOREIGN: &str = "de_DE.UTF-8";

/// Those that were built, each in a folder for `LOCPATH`. `None` for one that could not be.
#[derive(Default)]
pub struct Locales(Mutex<BTreeMap<String, Option<TempDir>>>);

impl Locales {
    /// Names to try, each with its `LOCPATH` if it needs one. `None` if there is nothing but C.
    pub(super) fn unlike(&self, recorded: Option<&str>) -> Option<Vec<(String, Option<String>)>> {
        let listed = Command::new("locale")
            .arg("-a")
            .stdin(Stdio::null())
            .output()
            .map(|output| output.stdout)
            .unwrap_or_default();
        let listed = String::from_utf8_lossy(&listed);
        let mut installed = listed.lines().filter(|name| name.contains('_'));
        let plain = |name: &str| name.to_lowercase().replace('-', "");
        let is_installed = |name: &str| listed.lines().any(|other| plain(other) == plain(name));

        let foreign = match self.build(FOREIGN) {
            Some(built) => built,
            None => (installed.next()?.to_owned(), None),
        };
        // Where the recorded locale is missing, the rerun has had C in its place.
        let restored = recorded.filter(|name| !is_installed(name)).and_then(|name| self.build(name));
        Some(restored.into_iter().chain([foreign, ("C".to_owned(), None)]).collect())
    }

    fn build(&self, name: &str) -> Option<(String, Option<String>)> {
        let build = || {
            let source = name.split('.').next().filter(|source| source.contains('_'))?;
            name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)).then_some(())?;
            let folder = files::temporary_in(&std::env::temp_dir()).ok()?;
            let mut command = Command::new("localedef");
            command
                .args(["--no-archive", "--charmap=UTF-8", &format!("--inputfile={source}")])
                .arg(folder.path().join(name));
            command.stdin(Stdio::null()).output().ok()?.status.success().then_some(folder)
        };
        let mut built = self.0.lock().unwrap();
        let folder = built.entry(name.to_owned()).or_insert_with(build).as_ref()?;
        Some((name.to_owned(), Some(folder.path().to_str()?.to_owned())))
    }
}
