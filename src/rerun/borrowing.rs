//! Finds what a rerun took from outside the record.
//!
//! Invariant: a rerun is called sealed only if all that it could reach was watched, or was out of its reach. And a
//! borrowed file is only named. It is never read or hashed, since it may be a credential.

use std::path::{Path, PathBuf};

use ledger_schema::body::Borrowed;
use serde::{Deserialize, Serialize};
use stagelog_replay::{history::Success, protocol};

use crate::{
    host::{
        environment::belongings::{Installations, is_named_as_site},
        runners::trace::Traced,
    },
    stage::{
        RunOptions,
        outside::{self, Toolchain},
    },
};

/// What one rerun took from outside the record, or tried to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Borrowing {
    pub borrowed: Vec<Borrowed>,
    /// What it sought under a seal, and did not find.
    pub denied: Vec<Borrowed>,
    /// Why this host cannot tell whether that is all.
    pub unknown_because: Option<String>,
}

impl Borrowing {
    /// Returns `None` if the host cannot tell.
    pub fn is_sealed(&self) -> Option<bool> {
        if !self.borrowed.is_empty() {
            return Some(false);
        }
        if self.unknown_because.is_some() { None } else { Some(true) }
    }

    /// Adds what another rerun of the same stage took.
    pub fn add(&mut self, other: Self) {
        for (ours, theirs) in [(&mut self.borrowed, other.borrowed), (&mut self.denied, other.denied)] {
            for thing in theirs {
                if !ours.contains(&thing) {
                    ours.push(thing);
                }
            }
        }
        if self.unknown_because.is_none() {
            self.unknown_because = other.unknown_because;
        }
    }

    pub fn unknown(reason: impl Into<String>) -> Self {
        Self { unknown_because: Some(reason.into()), ..Self::default() }
    }

    /// Describes a built-in stage or a command in a container. Each is given nothing but its inputs, and a network
    /// only if it asks for one.
    pub fn of_contained(run: &Success, run_options: &RunOptions) -> Self {
        let spec = run.spec();
        if run_options.refetch && protocol::downloads(spec) {
            let url = spec.params.get("url").and_then(|url| url.as_str()).unwrap_or_default();
            let download = Borrowed::builder().kind(Borrowed::NETWORK).name(url).build();
            return Self { borrowed: vec![download], ..Self::default() };
        }
        if spec.resources.network {
            return Self::unknown("its container has a network, which is not watched");
        }
        Self::default()
    }
}

/// What a command on the host may use without borrowing.
pub struct Allowance {
    pub installations: Installations,
    /// The rerun's own folder, and the other paths of its project and its inputs.
    pub recorded_places: Vec<PathBuf>,
    pub toolchains: Vec<Toolchain>,
}

impl Allowance {
    pub fn judge(&self, traced: &Traced) -> Borrowing {
        let mut borrowed =
            outside::files_used(traced, &self.installations, &self.recorded_places, &self.toolchains);
        borrowed.extend(outside::contacts(traced.contacts.iter().filter(|contact| contact.may_answer)));
        let unknown_because = traced.blind.first().map(|what| format!("the trace cannot see {what}"));
        Borrowing { borrowed, denied: Vec::new(), unknown_because }
    }

    /// Says whether the command used any package of Python that is not the system's own.
    pub fn has_used_packages(&self, traced: &Traced) -> bool {
        let mut read = traced.uses.iter().filter(|(_, used)| used.read && !used.was_folder);
        read.any(|(name, _)| {
            outside::place_outside(name, &self.toolchains)
                .is_some_and(|file| file.ancestors().any(is_named_as_site))
        })
    }

    /// Under a seal, what the trace cannot see can reach only the environment, and does not count against the rerun.
    /// `last_lines` are what the command printed last.
    pub fn judge_sealed(&self, traced: &Traced, last_lines: &[String]) -> Borrowing {
        let mut sought = Vec::new();
        for (name, used) in &traced.uses {
            let path = Path::new(name);
            if path.is_relative() || used.before.is_some() || used.touched || self.is_recorded(path) {
                continue;
            }
            // Programs look in vain for many things. This one was missed if the host has it, or the command says so.
            let is_on_this_host = path.exists() && !self.installations.contains(path);
            if is_on_this_host || last_lines.iter().any(|line| line.contains(name.as_str())) {
                sought.push(path);
            }
        }
        let mut denied = outside::named_files(innermost(&sought));
        denied.extend(outside::contacts(traced.contacts.iter()));
        let borrowed =
            outside::files_used(traced, &self.installations, &self.recorded_places, &self.toolchains);
        Borrowing { borrowed, denied, unknown_because: None }
    }

    fn is_recorded(&self, path: &Path) -> bool {
        self.recorded_places.iter().any(|place| path.starts_with(place))
    }
}

/// A program that seeks a file often seeks the folders above it too, which says no more.
fn innermost<'p>(paths: &[&'p Path]) -> Vec<&'p Path> {
    let holds_another = |path: &Path| paths.iter().any(|other| *other != path && other.starts_with(path));
    paths.iter().copied().filter(|path| !holds_another(path)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rerun_that_was_not_wholly_watched_is_never_sealed() {
        assert_eq!(Borrowing::default().is_sealed(), Some(true));
        let mut blind = Borrowing::unknown("no trace");
        assert_eq!(blind.is_sealed(), None);
        blind.borrowed.push(Borrowed::builder().kind(Borrowed::FILE).name("/a").build());
        assert_eq!(blind.is_sealed(), Some(false));
    }
}
