//! Patterns that choose files, as in a shell: `*`, `?`, `[…]` and `{a,b}` within a name, and `**` for any depth.
//!
//! A folder that matches stands for all in it. A hidden name, or Python's cache, matches only where it is asked
//! for, so that `**` takes neither `.git` nor `.env`.

use std::{collections::BTreeSet, io, path::Path};

use globset::{Glob, GlobMatcher};
use walkdir::WalkDir;

use super::{FilePatternError, Selection};
use crate::base::error::{Doing as _, Result};

pub struct Pattern {
    text: String,
    parts: Vec<PatternPart>,
}

/// What stands between two slashes of a pattern.
enum PatternPart {
    Literal(String),
    Wildcard(GlobMatcher),
    AnyDepth,
}

/// How well a path fits a pattern, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PathFit {
    No,
    /// If the path is a folder, something in it may match.
    Below,
    Yes,
}

impl PatternPart {
    fn parse(text: &str) -> Result<Self, globset::Error> {
        if text == "**" {
            Ok(Self::AnyDepth)
        } else if text.contains(['*', '?', '[', '{', '\\']) {
            Ok(Self::Wildcard(Glob::new(text)?.compile_matcher()))
        } else {
            Ok(Self::Literal(text.to_owned()))
        }
    }
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self> {
        if text.is_empty() || text.starts_with('/') || text.split('/').any(|name| name == "..") {
            return Err(FilePatternError::LeadsOutside { pattern: text.to_owned() }.into());
        }
        let mut parts = Vec::new();
        for name in text.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let part = PatternPart::parse(name)
                .map_err(|source| FilePatternError::Malformed { pattern: text.to_owned(), source })?;
            parts.push(part);
        }
        Ok(Self { text: text.to_owned(), parts })
    }

    /// Says whether a stage that writes `output` must run before the pattern is looked up. That is so if the output
    /// matches, or is a folder in which matches are sought.
    pub fn may_need(&self, output: &str) -> bool {
        let names: Vec<_> = output.split('/').collect();
        match fit(&self.parts, &names) {
            PathFit::Yes => true,
            PathFit::No => false,
            PathFit::Below => {
                // The output may not exist yet, so only its name can tell whether it is a folder. It is one if the
                // pattern spells it out. Under a wildcard, a name with an extension is taken for a file.
                let literals =
                    self.parts.iter().take_while(|part| matches!(part, PatternPart::Literal(_))).count();
                names.len() <= literals || (literals > 0 && Path::new(output).extension().is_none())
            }
        }
    }

    /// Says whether a match could lie in `output`, if that is a folder.
    pub fn may_lie_in(&self, output: &str) -> bool {
        let names: Vec<_> = output.split('/').collect();
        // Such a pattern could lie in anything, and is meant for the project's sources.
        let starts_anywhere = matches!(self.parts.first(), Some(PatternPart::AnyDepth));
        !starts_anywhere && fit(&self.parts, &names) == PathFit::Below
    }

    /// Returns the paths, from `folder`, of the files below it that match. Links are followed.
    pub fn find(&self, folder: &Path, selection: &Selection) -> Result<BTreeSet<String>> {
        let fit_of = |place: &Path| self.fit_of(place, folder, selection);
        let mut found = BTreeSet::new();
        let entries = WalkDir::new(folder).min_depth(1).follow_links(true).into_iter();
        for entry in entries.filter_entry(|entry| fit_of(entry.path()) != PathFit::No) {
            let place = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) => entry.into_path(),
                Err(error) => {
                    // An error with no cause is a loop of links, which leads only to what was seen.
                    let Some(cause) = error.io_error() else { continue };
                    let Some(place) = error.path().map(Path::to_owned) else { continue };
                    if cause.kind() == io::ErrorKind::PermissionDenied && fit_of(&place) != PathFit::No {
                        return Err(error).doing("read", place);
                    }
                    // A link that leads nowhere counts as a file, and is reported by whoever reads it.
                    place
                }
            };
            if fit_of(&place) != PathFit::Yes {
                continue;
            }
            let Some(path) = relative_to(folder, &place).to_str() else {
                return Err(FilePatternError::NameNotUtf8 { path: place }.into());
            };
            found.insert(path.to_owned());
        }
        Ok(found)
    }

    /// Does what [`Self::find`] does, and fails if no file matches.
    pub fn require(&self, folder: &Path, selection: &Selection) -> Result<BTreeSet<String>> {
        let found = self.find(folder, selection)?;
        if found.is_empty() {
            return Err(FilePatternError::NoMatch { pattern: self.text.clone() }.into());
        }
        Ok(found)
    }

    /// Says how well `place`, which lies below `folder`, fits. What `selection` leaves out does not fit at all.
    fn fit_of(&self, place: &Path, folder: &Path, selection: &Selection) -> PathFit {
        let path = relative_to(folder, place);
        if selection.excludes(path) || selection.skips(place) {
            return PathFit::No;
        }
        let path = path.to_string_lossy();
        let names: Vec<_> = path.split('/').collect();
        fit(&self.parts, &names)
    }
}

fn relative_to<'a>(folder: &Path, place: &'a Path) -> &'a Path {
    place.strip_prefix(folder).unwrap_or(place)
}

fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || name == "__pycache__"
}

/// Matches the names of a path against the parts of a pattern, from the left.
fn fit(parts: &[PatternPart], names: &[&str]) -> PathFit {
    let Some((part, later_parts)) = parts.split_first() else {
        // The pattern has matched this path or a folder above it, and stands for all in that which is not hidden.
        return if names.iter().any(|name| is_hidden(name)) { PathFit::No } else { PathFit::Yes };
    };
    let Some((name, later_names)) = names.split_first() else { return PathFit::Below };
    let is_match = match part {
        PatternPart::AnyDepth => {
            let if_it_ends_here = fit(later_parts, names);
            let if_it_goes_on = if is_hidden(name) { PathFit::No } else { fit(parts, later_names) };
            return if_it_ends_here.max(if_it_goes_on);
        }
        PatternPart::Literal(wanted) => wanted == name,
        PatternPart::Wildcard(glob) => {
            let asks_for_hidden = glob.glob().glob().starts_with('.');
            glob.is_match(name) && (asks_for_hidden || !is_hidden(name))
        }
    };
    if is_match { fit(later_parts, later_names) } else { PathFit::No }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidden_names_match_only_where_they_are_asked_for() {
        for (pattern, path, expected) in [
            ("src/**/*.py", "src/a.py", PathFit::Yes),
            ("src/**/*.py", "src/a/b/c.py", PathFit::Yes),
            ("src/**/*.py", "src/a/b", PathFit::Below),
            ("src/**/*.py", "src/.ipynb_checkpoints/a.py", PathFit::No),
            ("./src/", "src/a/b.txt", PathFit::Yes),
            ("src", "src/__pycache__/a.pyc", PathFit::No),
            ("*.{py,toml}", "src/a.py", PathFit::No),
            ("*.{py,toml}", "a.toml", PathFit::Yes),
            ("**", ".env", PathFit::No),
            (".*rc", ".pythonrc", PathFit::Yes),
            ("**/.python-version", "a/.python-version", PathFit::Yes),
        ] {
            let names: Vec<_> = path.split('/').collect();
            assert!(fit(&Pattern::new(pattern).unwrap().parts, &names) == expected, "{pattern} on {path}");
        }
    }

    #[test]
    fn only_outputs_that_may_hold_a_match_come_first() {
        for (pattern, output, expected) in [
            ("data/*.bin", "data/a.bin", true),
            ("data/*.bin", "data", true),
            ("data.v2/*.bin", "data.v2", true),
            ("data/**/*.bin", "data/shards", true),
            ("data/**/*.bin", "data/report.json", false),
            ("**/*.py", "model", false),
        ] {
            assert_eq!(Pattern::new(pattern).unwrap().may_need(output), expected, "{pattern} and {output}");
        }
    }

    #[test]
    fn a_pattern_must_be_well_formed_and_stay_in_its_folder() {
        for text in ["", "/etc/*", "data/../../*"] {
            let error = Pattern::new(text).err().unwrap();
            assert!(matches!(error.fact(), Some(FilePatternError::LeadsOutside { .. })), "{text}");
        }
        let error = Pattern::new("data/[a").err().unwrap();
        assert!(matches!(error.fact(), Some(FilePatternError::Malformed { .. })));
    }
}
