//! Finds locales to experiment with. Most servers have only C, so others are built if their sources are installed.

use std::{
    collections::BTreeMap,
    process::{Command, Stdio},
    sync::Mutex,
};

use tempfile::TempDir;

use crate::base::os::files;

/// This locale sorts as a dictionary does, and has a decimal comma.
const FOREIGN: &str = "de_DE.UTF-8";

/// The locales that were built for experiments. All stages of a replay share them.
#[derive(Default)]
pub struct Locales {
    /// The folder of each locale, or `None` if it could not be built.
    built: Mutex<BTreeMap<String, Option<TempDir>>>,
}

/// A locale that a rerun can be given.
pub(super) struct LocaleChoice {
    pub name: String,
    /// The folder for `LOCPATH`. An installed locale needs none.
    pub folder: Option<String>,
}

impl LocaleChoice {
    fn installed(name: &str) -> Self {
        Self { name: name.to_owned(), folder: None }
    }
}

impl Locales {
    /// Returns the locales to try for a stage, or `None` if this host has nothing but C.
    pub(super) fn choices(&self, recorded: Option<&str>) -> Option<Vec<LocaleChoice>> {
        let installed = installed_names();
        let foreign = match self.built_once(FOREIGN) {
            Some(built) => built,
            // Every locale but C and POSIX has a country in its name.
            None => LocaleChoice::installed(installed.iter().find(|name| name.contains('_'))?),
        };
        let mut choices = Vec::new();
        // If the recorded locale is not installed, the rerun has had C in its place.
        if let Some(recorded) = recorded
            && !installed.iter().any(|name| is_same_locale(name, recorded))
            && let Some(restored) = self.built_once(recorded)
        {
            choices.push(restored);
        }
        choices.push(foreign);
        choices.push(LocaleChoice::installed("C"));
        Some(choices)
    }

    fn built_once(&self, name: &str) -> Option<LocaleChoice> {
        let mut built = self.built.lock().unwrap();
        let folder = built.entry(name.to_owned()).or_insert_with(|| build(name)).as_ref()?;
        Some(LocaleChoice { name: name.to_owned(), folder: Some(folder.path().to_str()?.to_owned()) })
    }
}

fn installed_names() -> Vec<String> {
    match Command::new("locale").arg("-a").stdin(Stdio::null()).output() {
        Ok(output) => String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect(),
        Err(_) => Vec::new(),
    }
}

/// `locale -a` writes `de_DE.utf8` for what users call `de_DE.UTF-8`.
fn is_same_locale(one: &str, other: &str) -> bool {
    one.to_lowercase().replace('-', "") == other.to_lowercase().replace('-', "")
}

/// Compiles a locale into a new folder.
fn build(name: &str) -> Option<TempDir> {
    let source = source_name(name)?;
    let folder = files::temporary_in(&std::env::temp_dir()).ok()?;
    let output = Command::new("localedef")
        .args(["--no-archive", "--charmap=UTF-8", &format!("--inputfile={source}")])
        .arg(folder.path().join(name))
        .stdin(Stdio::null())
        .output()
        .ok()?;
    output.status.success().then_some(folder)
}

/// Returns `de_DE` for `de_DE.UTF-8`. The name may come from someone else's ledger and becomes part of a path, so
/// one with any unusual character is refused.
fn source_name(name: &str) -> Option<&str> {
    let source = name.split('.').next()?;
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    (is_plain && source.contains('_')).then_some(source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_name_with_a_country_is_built() {
        assert_eq!(source_name("de_DE.UTF-8"), Some("de_DE"));
        assert_eq!(source_name("C.UTF-8"), None);
        assert_eq!(source_name("de_DE/../other"), None);
    }

    #[test]
    fn the_spelling_of_the_character_set_does_not_count() {
        assert!(is_same_locale("de_DE.utf8", "de_DE.UTF-8"));
        assert!(!is_same_locale("de_AT.utf8", "de_DE.UTF-8"));
    }
}
