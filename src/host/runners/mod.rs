//! Starts the processes that do a stage's work: its command, or a worker.

mod attach;
pub mod intercept;
pub mod keeper;
pub mod local;
pub mod namespace;
mod ptrace;
mod streams;
pub mod trace;
mod tree;
pub mod view;
pub mod worker;

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use streams::{Echo, Logs, OutputStream, Passthrough};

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
    /// The command's whole environment, in place of our own.
    pub variables: Option<Vec<(OsString, OsString)>>,
    pub umask: Option<u32>,
    /// Makes recorded copies appear at live paths.
    pub mounts: Vec<namespace::Mount>,
    /// What the command sees of the rest of the file system.
    pub view: namespace::FileSystemView,
    /// Absolute paths to replace in the command's text, each with its replacement. They stand in where no mount
    /// could be put.
    pub rewrites: Vec<(String, String)>,
    /// Keeps the command to one processor core.
    pub one_core: bool,
    /// Has a tracer note the files that the command opens.
    pub trace: Option<trace::Plan>,
    /// Has a tracer change what the kernel tells the command. A command has one tracer, so this excludes `trace`.
    pub interception: Option<intercept::Interception>,
    /// Files that a tracer gives the command in place of others, where no mount can be made. This excludes `trace` too.
    pub redirects: Vec<namespace::Mount>,
    pub channel: Option<ChannelPlace>,
}

/// The folder through which a command's processes talk to stagelog.
#[derive(Clone, Serialize, Deserialize)]
pub struct ChannelPlace {
    pub folder: PathBuf,
    /// The channel has the hook that watches steps, which every Python of the command must load.
    pub has_hook: bool,
}

impl ChannelPlace {
    /// The hook's folder in a channel.
    pub const HOOK_FOLDER: &str = "python";

    /// Returns the variables that lead a command to this channel. `python_path` is what it would have without it.
    pub fn variables(&self, python_path: Option<&OsStr>) -> Vec<(OsString, OsString)> {
        let mut variables = vec![("STAGELOG_CHANNEL".into(), self.folder.clone().into())];
        if self.has_hook {
            let mut entries = self.folder.join(Self::HOOK_FOLDER).into_os_string();
            // An empty entry would stand for the working folder.
            if let Some(others) = python_path.filter(|others| !others.is_empty()) {
                entries.push(":");
                entries.push(others);
            }
            variables.push(("PYTHONPATH".into(), entries));
        }
        variables
    }
}

impl Launch {
    /// Returns the allow-listed variables that the command will have.
    pub fn allowed_variables(&self) -> Variables {
        let variables = match &self.variables {
            Some(variables) => variables.clone(),
            None => std::env::vars_os().collect(),
        };
        environment::allowed(variables)
    }

    /// Returns where we find what the command will find at `path`. That differs in a folder that is mounted for the
    /// command read-only.
    pub fn behind(&self, path: &Path) -> PathBuf {
        for mount in &self.mounts {
            if mount.read_only
                && let Ok(inside) = path.strip_prefix(&mount.target)
            {
                return mount.source.join(inside);
            }
        }
        path.to_owned()
    }

    /// Applies the rewrites to whole paths in `text`.
    pub fn rewritten(&self, text: &str) -> String {
        let mut done = String::new();
        let mut rest = text;
        while let Some(slash) = rest.find('/') {
            done += &rest[..slash];
            rest = &rest[slash..];
            let is_inside_path = done.ends_with(|c| is_part_of_name(c) || c == '/');
            if !is_inside_path && let Some((from, to)) = self.longest_rewrite_at(rest) {
                done += to;
                rest = &rest[from.len()..];
            } else {
                done.push('/');
                rest = &rest[1..];
            }
        }
        done + rest
    }

    /// Returns the rewrite of the longest whole path that `text` starts with.
    fn longest_rewrite_at(&self, text: &str) -> Option<&(String, String)> {
        let fitting = self.rewrites.iter().filter(|(from, _)| starts_with_path(text, from));
        fitting.max_by_key(|(from, _)| from.len())
    }
}

/// Says whether `text` starts with `path`, and not with a longer name: `/p/a` starts with `/p`, and `/pp` does not.
fn starts_with_path(text: &str, path: &str) -> bool {
    text.strip_prefix(path).is_some_and(|rest| !rest.starts_with(is_part_of_name))
}

fn is_part_of_name(c: char) -> bool {
    c.is_alphanumeric() || "._-".contains(c)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_read_only_mount_is_looked_behind() {
        let mount = |target: &str, read_only| namespace::Mount {
            source: "/copy".into(),
            target: target.into(),
            read_only,
        };
        let launch = Launch { mounts: vec![mount("/p", false), mount("/p/venv", true)], ..Launch::default() };
        assert_eq!(launch.behind(Path::new("/p/venv/bin")), Path::new("/copy/bin"));
        assert_eq!(launch.behind(Path::new("/p/data")), Path::new("/p/data"));
    }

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
