//! Patterns that choose files, as in a shell: `*`, `?`, `[…]` and `{a,b}` within a name, and `**` for any depth.
//!
//! A folder that matches stands for all in it. A hidden name, or Python's cache, matches only where it is asked
//! for, so that `**` takes neither `.git` nor `.env`.

use std::{collections::BTreeSet, io, path::Path};

use globset::{Glob, GlobMatcher};
use walkdir::WalkDir;

use super::Selection;
use crate::base::error::{Doing as _, Error, Result};

pub struct Pattern {
    text: String,
    parts: Vec<Part>,
}

enum Part {
    Name(String),
    Wild(GlobMatcher),
    AnyDepth,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    /// If the path is a folder, something in it may match.
    Below,
    Yes,
}

fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || name == "__pycache__"
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self> {
        let refusal = |why: &dyn std::fmt::Display| Error::bad_input(format!("the pattern {text:?} {why}"));
        if text.is_empty() || text.starts_with('/') || text.split('/').any(|name| name == "..") {
            return Err(refusal(&"must lead down from the pipeline's folder; link other folders into it"));
        }
        let part = |name: &str| match name {
            "**" => Ok(Part::AnyDepth),
            _ if !name.contains(['*', '?', '[', '{', '\\']) => Ok(Part::Name(name.to_owned())),
            _ => Glob::new(name).map(|glob| Part::Wild(glob.compile_matcher())),
        };
        let parts =
            text.split('/').filter(|name| !matches!(*name, "" | ".")).map(part).collect::<Result<_, _>>();
        let parts = parts.map_err(|error| refusal(&format_args!("is malformed: {}", error.kind())))?;
        Ok(Self { text: text.to_owned(), parts })
    }

    /// Whether a stage that writes `output` must come first: that matches, or is a folder in which matches are
    /// sought. Under a wildcard, a name with an extension is taken for a file.
    pub fn may_need(&self, output: &str) -> bool {
        let names: Vec<_> = output.split('/').collect();
        let literal = self.parts.iter().take_while(|part| matches!(part, Part::Name(_))).count();
        let is_folder = names.len() <= literal || (literal > 0 && Path::new(output).extension().is_none());
        fit(&self.parts, &names) >= if is_folder { Fit::Below } else { Fit::Yes }
    }

    /// The paths of the files below `folder` that match. Links are followed.
    pub fn find(&self, folder: &Path, selection: &Selection) -> Result<BTreeSet<String>> {
        let below = |place: &Path| place.strip_prefix(folder).unwrap_or(place).to_owned();
        let fits = |place: &Path| match below(place) {
            path if selection.excludes(&path) || selection.skips(place) => Fit::No,
            path => fit(&self.parts, &Vec::from_iter(path.to_string_lossy().split('/'))),
        };
        let mut found = BTreeSet::new();
        let entries = WalkDir::new(folder).min_depth(1).follow_links(true).into_iter();
        for entry in entries.filter_entry(|entry| fits(entry.path()) != Fit::No) {
            let place = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) => entry.into_path(),
                Err(error) => match (error.path(), error.io_error().map(io::Error::kind)) {
                    (Some(place), Some(io::ErrorKind::PermissionDenied)) if fits(place) != Fit::No => {
                        let place = place.to_owned();
                        return Err(error).doing("read", place);
                    }
                    // A link that leads nowhere is reported by whoever reads it.
                    (Some(place), Some(_)) => place.to_owned(),
                    // A loop leads only to what was seen.
                    _ => continue,
                },
            };
            if fits(&place) == Fit::Yes {
                found.insert(below(&place).into_os_string().into_string().map_err(|_| {
                    Error::bad_input(format!("the name of {} is not UTF-8", place.display()))
                        .old_hint("rename or exclude it")
                })?);
            }
        }
        Ok(found)
    }

    /// Like [`Self::find`], for a pattern of which something is expected.
    pub fn require(&self, folder: &Path, selection: &Selection) -> Result<BTreeSet<String>> {
        Some(self.find(folder, selection)?).filter(|found| !found.is_empty()).ok_or_else(|| {
            Error::bad_input(format!("no file matches {}", self.text))
                .old_hint("check its spelling; if another stage writes the files, name that stage in `after`")
        })
    }
}

fn fit(parts: &[Part], names: &[&str]) -> Fit {
    match (parts, names) {
        ([], rest) if rest.iter().any(|name| is_hidden(name)) => Fit::No,
        ([], _) => Fit::Yes,
        (_, []) => Fit::Below,
        ([Part::AnyDepth, after @ ..], [name, rest @ ..]) => {
            fit(after, names).max(if is_hidden(name) { Fit::No } else { fit(parts, rest) })
        }
        ([Part::Name(wanted), after @ ..], [name, rest @ ..]) if wanted == name => fit(after, rest),
        ([Part::Wild(glob), after @ ..], [name, rest @ ..])
            if glob.is_match(name) && (!is_hidden(name) || glob.glob().glob().starts_with('.')) =>
        {
            fit(after, rest)
        }
        _ => Fit::No,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidden_names_match_only_where_they_are_asked_for() {
        for (pattern, path, expected) in [
            ("src/**/*.py", "src/a.py", Fit::Yes),
            ("src/**/*.py", "src/a/b/c.py", Fit::Yes),
            ("src/**/*.py", "src/a/b", Fit::Below),
            ("src/**/*.py", "src/.ipynb_checkpoints/a.py", Fit::No),
            ("./src/", "src/a/b.txt", Fit::Yes),
            ("src", "src/__pycache__/a.pyc", Fit::No),
            ("*.{py,toml}", "src/a.py", Fit::No),
            ("*.{py,toml}", "a.toml", Fit::Yes),
            ("**", ".env", Fit::No),
            (".*rc", ".pythonrc", Fit::Yes),
            ("**/.python-version", "a/.python-version", Fit::Yes),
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
}
