//! Reads a folder's `.dockerignore`, which says what a build is not given.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};

use super::FilePatternError;
use crate::base::{error::Result, os::files};

const FILE: &str = ".dockerignore";

/// The rules of a `.dockerignore`. The last one that matches a path decides.
#[derive(Default)]
pub struct DockerIgnore {
    rules: Vec<IgnoreRule>,
}

struct IgnoreRule {
    glob: GlobMatcher,
    /// The line starts with `!`, and so takes back in what an earlier one left out.
    is_exception: bool,
}

impl IgnoreRule {
    fn parse(line: &str) -> Result<Self> {
        let pattern = line.strip_prefix('!').unwrap_or(line);
        let pattern = pattern.trim_start_matches("./").trim_matches('/');
        let glob = GlobBuilder::new(pattern)
            .literal_separator(true)
            .build()
            .map_err(|source| FilePatternError::MalformedDockerIgnore { source })?;
        Ok(Self { glob: glob.compile_matcher(), is_exception: line.starts_with('!') })
    }

    /// Says whether the rule names this path, or a folder above it.
    fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|above| above != "" && self.glob.is_match(above))
    }
}

impl DockerIgnore {
    /// Reads the rules of a folder. If it has no such file, nothing is left out.
    pub fn of(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let Ok(metadata) = path.symlink_metadata() else { return Ok(Self::default()) };
        if !metadata.is_file() {
            return Err(FilePatternError::IrregularDockerIgnore { path }.into());
        }
        Self::parse(&files::read_text(&path)?).map_err(|error| error.at(path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for line in text.lines().map(str::trim) {
            if !line.is_empty() && !line.starts_with('#') {
                rules.push(IgnoreRule::parse(line)?);
            }
        }
        Ok(Self { rules })
    }

    /// Says whether a build is not given this path.
    pub fn ignores(&self, path: &Path) -> bool {
        let last_match = self.rules.iter().rfind(|rule| rule.covers(path));
        last_match.is_some_and(|rule| !rule.is_exception)
    }

    /// Says whether this path is no input of the build either. Two files steer a build even if it is not given
    /// them.
    pub(super) fn hides(&self, path: &Path) -> bool {
        path != FILE && path != "Dockerfile" && self.ignores(path)
    }

    /// Says whether something in an ignored folder may count after all.
    pub(super) fn has_exceptions(&self) -> bool {
        self.rules.iter().any(|rule| rule.is_exception)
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
