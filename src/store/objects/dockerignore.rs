//! What a folder's `.dockerignore` leaves out.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};

use crate::base::{
    error::{Error, Result},
    os::files,
};

const FILE: &str = ".dockerignore";

/// Each pattern, and whether it leaves out or takes back in.
#[derive(Default)]
pub struct DockerIgnore(Vec<(GlobMatcher, bool)>);

impl DockerIgnore {
    /// With no such file, nothing is left out.
    pub fn of(folder: &Path) -> Result<Self> {
        let file = folder.join(FILE);
        match file.symlink_metadata() {
            Ok(found) if found.is_file() => {
                Self::parse(&files::read_text(&file)?).map_err(|error| error.at(file.display()))
            }
            Ok(_) => Err(Error::bad_input(format!("{} is not a regular file", file.display()))
                .old_hint("copy its target there")),
            Err(_) => Ok(Self::default()),
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let rule = |line: &str| {
            let (pattern, ignores) = line.strip_prefix('!').map_or((line, true), |pattern| (pattern, false));
            let glob = GlobBuilder::new(pattern.trim_start_matches("./").trim_matches('/'))
                .literal_separator(true)
                .build();
            Ok((glob.map_err(Error::bad_input)?.compile_matcher(), ignores))
        };
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        lines.map(rule).collect::<Result<_>>().map(Self)
    }

    /// Whether a build is not given this path.
    pub fn ignores(&self, path: &Path) -> bool {
        let last = self
            .0
            .iter()
            .rfind(|(glob, _)| path.ancestors().any(|above| above != "" && glob.is_match(above)));
        last.is_some_and(|(_, ignores)| *ignores)
    }

    /// Whether it is no input either. Two files steer the build even if it is not given them.
    pub(super) fn hides(&self, path: &Path) -> bool {
        path != FILE && path != "Dockerfile" && self.ignores(path)
    }

    /// Whether something in an ignored folder may count after all.
    pub(super) fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, ignores)| !ignores)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_pattern_decides() {
        let rules = DockerIgnore::parse("# notes\n*.key\n/data/\n!data/small").unwrap();
        let found =
            ["a.key", "sub/a.key", "data/big/1", "data/small"].map(|path| rules.ignores(path.as_ref()));
        assert_eq!(found, [true, false, true, false]);
    }
}
