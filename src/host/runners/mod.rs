//! Where a stage's command runs.

pub mod local;
pub mod namespace;
mod streams;
pub mod trace;
pub mod worker;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use streams::{Echo, Logs};

use crate::host::{environment, environment::Variables};

/// What a program used, where that is known.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_ms: Option<u64>,
    pub peak_memory_bytes: Option<u64>,
}

/// How a command is started. The default is as the user would start it.
#[derive(Default)]
pub struct Launch {
    /// The whole environment, in place of our own.
    pub variables: Option<Vec<(OsString, OsString)>>,
    pub umask: Option<u32>,
    /// Makes recorded copies appear at live paths.
    pub mounts: Vec<namespace::Mount>,
    /// Absolute paths to replace in the command's text, where no mount could be put.
    pub rewrites: Vec<(String, String)>,
    /// Keeps it to one processor core.
    pub one_core: bool,
    pub trace: Option<trace::Plan>,
}

impl Launch {
    /// The allow-listed variables that the command will have.
    pub fn allowed_variables(&self) -> Variables {
        environment::allowed(self.variables.clone().unwrap_or_else(|| std::env::vars_os().collect()))
    }

    /// Where we find what the command will find at `path`, in a folder that is mounted for it read-only.
    pub fn behind(&self, path: &Path) -> PathBuf {
        let mounted = self.mounts.iter().filter(|mount| mount.read_only);
        let mut sources =
            mounted.filter_map(|mount| Some(mount.source.join(path.strip_prefix(&mount.target).ok()?)));
        sources.next().unwrap_or_else(|| path.to_owned())
    }

    /// Applies the rewrites to whole paths in `text`, the longest first.
    pub fn rewritten(&self, mut text: &str) -> String {
        let in_name = |c: char| c.is_alphanumeric() || "._-".contains(c);
        let mut rewritten = String::new();
        while let Some(slash) = text.find('/') {
            rewritten += &text[..slash];
            text = &text[slash..];
            let starts_path = !rewritten.ends_with(|c| in_name(c) || c == '/');
            let fits = |(from, _): &&(String, String)| {
                starts_path && text.strip_prefix(from).is_some_and(|rest| !rest.starts_with(in_name))
            };
            let found = self.rewrites.iter().filter(fits).max_by_key(|(from, _)| from.len());
            let (from, to) = found.map_or(("/", "/"), |(from, to)| (from, to));
            rewritten += to;
            text = &text[from.len()..];
        }
        rewritten + text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_are_rewritten() {
        let rewrites = vec![("/p".into(), "/m/p".into()), ("/p/big".into(), "/big".into())];
        let launch = Launch { rewrites, ..Launch::default() };
        assert_eq!(
            launch.rewritten("cp /p/a '/p' /pp /x/p a/p --in=/p/big/1"),
            "cp /m/p/a '/m/p' /pp /x/p a/p --in=/big/1"
        );
    }
}
