//! The names that users choose: of stages, and of the files that stages read and write.

use std::{fmt, str::FromStr};

use crate::text::{InvalidText, string_value};

/// A stage's name: 1 to 200 bytes of text with no control characters.
///
/// It is only ever text. Nothing uses it as a file name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StageName(String);

impl StageName {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for StageName {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        if text.is_empty() || text.len() > 200 || text.chars().any(char::is_control) {
            let expected = "a stage name (1 to 200 bytes, no control characters)";
            return Err(InvalidText::new(text, expected));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for StageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

string_value!(StageName, { "minLength": 1, "maxLength": 200 });

/// A path in normal form: relative to the project's folder, or absolute.
///
/// Parts are joined by single slashes. `.` stands only alone, for the project itself, and `..`
/// only at the start of a relative path. So one place has only one spelling.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StagePath(String);

impl StagePath {
    /// The project's own folder.
    pub fn project() -> Self {
        Self(".".to_owned())
    }

    /// Resolves `path` against this folder, by its text alone. An absolute `path` replaces it.
    pub fn join(&self, path: &str) -> Result<Self, InvalidText> {
        if path.is_empty() || path.contains('\0') {
            return Err(InvalidText::new(path, "a path"));
        }
        let base = if path.starts_with('/') { "/" } else { self.as_str() };
        let absolute = base.starts_with('/');
        let mut parts = Vec::new();
        for part in base.split('/').chain(path.split('/')) {
            match (part, parts.last()) {
                ("" | ".", _) => {}
                // Nothing lies above the root.
                ("..", None) if absolute => {}
                ("..", Some(&last)) if last != ".." => {
                    parts.pop();
                }
                _ => parts.push(part),
            }
        }
        if absolute {
            Ok(Self(format!("/{}", parts.join("/"))))
        } else if parts.is_empty() {
            Ok(Self::project())
        } else {
            Ok(Self(parts.join("/")))
        }
    }

    /// The path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is the project's folder or something in it.
    pub fn is_inside(&self) -> bool {
        !matches!(self.0.split('/').next(), Some("" | ".."))
    }

    /// Whether `other` is this path or lies below it.
    pub fn contains(&self, other: &Self) -> bool {
        self == other || self.path_to(other).is_some()
    }

    /// Returns the way from this folder down to `other`, if that lies strictly below it.
    pub fn path_to<'a>(&self, other: &'a Self) -> Option<&'a str> {
        let below = match self.as_str() {
            "." => other.as_str(),
            "/" => other.0.strip_prefix('/')?,
            folder => other.0.strip_prefix(folder)?.strip_prefix('/')?,
        };
        // What is left must lead down. It does not if it is absolute, is the folder itself, or climbs.
        match below.split('/').next() {
            Some("" | "." | "..") => None,
            _ => Some(below),
        }
    }
}

impl Default for StagePath {
    fn default() -> Self {
        Self::project()
    }
}

impl FromStr for StagePath {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        match Self::project().join(text) {
            Ok(normal) if normal.0 == text => Ok(normal),
            _ => Err(InvalidText::new(text, "a path in normal form")),
        }
    }
}

impl fmt::Display for StagePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

string_value!(StagePath, { "minLength": 1 });

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> StagePath {
        text.parse().unwrap()
    }

    #[test]
    fn joining_gives_the_normal_form() {
        for (folder, relative, joined) in [
            (".", "./a//b/", "a/b"),
            ("a/b", "../c", "a/c"),
            ("a", "..", "."),
            ("a", "../../../x", "../../x"),
            ("a", "/data/../../x", "/x"),
            ("/data", "x", "/data/x"),
        ] {
            assert_eq!(path(folder).join(relative).unwrap().as_str(), joined);
        }
    }

    #[test]
    fn other_spellings_are_refused() {
        for text in ["", "a/", "./a", "a//b", "a/../b", "/..", "a\0"] {
            assert!(text.parse::<StagePath>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn containment_goes_by_whole_parts() {
        assert!(path("a").contains(&path("a/b")));
        assert!(path(".").contains(&path("..a")));
        assert!(path("/").contains(&path("/a")));
        assert!(!path("a").contains(&path("ab")));
        assert!(!path(".").contains(&path("../a")));
        assert!(!path(".").contains(&path("/a")));
        assert!(!path("..").contains(&path("../../a")));
        assert_eq!(path(".").path_to(&path(".")), None);
    }
}
