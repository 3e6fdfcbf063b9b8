//! Says how two recordings of a file or folder differ.

use std::fmt;

use ledger_schema::{
    Artifact, ObjectRef, ObjectType,
    manifest::{Manifest, Node},
};

/// One path that is not as it was.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The path, from the project's folder.
    pub path: String,
    /// What happened to it, as words that follow the path.
    pub what: &'static str,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.path, self.what)
    }
}

/// Lists what changed from `old` to `new`, entry by entry for folders whose manifests can be had.
/// The list is empty only if they are the same.
pub fn changes(
    old: &Artifact,
    new: Option<&Artifact>,
    manifest: impl Fn(&ObjectRef) -> Option<Manifest>,
) -> Vec<Change> {
    let whole = |what| vec![Change { path: old.path.to_string(), what }];
    let Some(new) = new else { return whole("is missing") };
    if old.is_same_as(new) {
        return Vec::new();
    }
    match (old.r#type, new.r#type) {
        (ObjectType::File, ObjectType::File) if old.digest == new.digest => whole(MODE),
        (ObjectType::File, ObjectType::File) => whole(CHANGED),
        (ObjectType::Tree, ObjectType::Tree) => {
            let entries = match (manifest(&old.object()), manifest(&new.object())) {
                (Some(before), Some(after)) => entry_changes(old, &before, &after),
                _ => Vec::new(),
            };
            // The digests differ, so something must be said even if no entry can be named.
            if entries.is_empty() { whole(CHANGED) } else { entries }
        }
        _ => whole(TYPE),
    }
}

/// What is said of an entry that is new.
pub const ADDED: &str = "was added";
/// What is said of an entry that is gone.
pub const REMOVED: &str = "was removed";
/// What is said of a file that has other bytes.
pub const CHANGED: &str = "changed";
const MODE: &str = "changed its executable bit";
const TYPE: &str = "changed its type";

fn entry_changes(folder: &Artifact, old: &Manifest, new: &Manifest) -> Vec<Change> {
    let names: std::collections::BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let mut changes = Vec::new();
    for name in names {
        let what = match (old.get(name), new.get(name)) {
            (old, new) if old == new => continue,
            (None, _) => ADDED,
            (_, None) => REMOVED,
            (Some(Node::File { digest: a, .. }), Some(Node::File { digest: b, .. })) if a == b => MODE,
            (Some(Node::File { .. }), Some(Node::File { .. })) => CHANGED,
            (Some(Node::Link { .. }), Some(Node::Link { .. })) => "links elsewhere",
            _ => TYPE,
        };
        changes.push(Change { path: format!("{}/{name}", folder.path), what });
    }
    changes
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Digest, manifest};

    use super::*;

    fn shards(files: &[(&str, &str)]) -> (Artifact, Manifest) {
        let file = |content| Node::File { digest: Digest::of(content), size: 1, executable: false };
        let entries = files.iter().map(|(name, content)| (name.parse().unwrap(), file(content))).collect();
        let object = ObjectRef::of(ObjectType::Tree, &manifest::encode(&entries));
        (Artifact::new("shards".parse().unwrap(), object), entries)
    }

    #[test]
    fn swapped_removed_and_added_shards_are_each_named() {
        let old = shards(&[("a", "1"), ("b", "2"), ("c", "3"), ("same", "4")]);
        let new = shards(&[("a", "2"), ("b", "1"), ("d", "3"), ("same", "4")]);
        let lookup =
            |object: &ObjectRef| Some(if *object == old.0.object() { old.1.clone() } else { new.1.clone() });
        let said = |changes: Vec<Change>| changes.iter().map(Change::to_string).collect::<Vec<_>>();

        assert_eq!(
            said(changes(&old.0, Some(&new.0), lookup)),
            ["shards/a changed", "shards/b changed", "shards/c was removed", "shards/d was added"]
        );
        assert_eq!(said(changes(&old.0, Some(&new.0), |_| None)), ["shards changed"]);
        assert_eq!(changes(&old.0, Some(&old.0), lookup), []);
    }

    #[test]
    fn a_mode_a_link_and_a_type_are_each_told_from_other_bytes() {
        let plain = crate::testing::file(&("tool", "1"));
        let mut executable = plain.clone();
        executable.executable = true;
        assert_eq!(changes(&plain, Some(&executable), |_| None)[0].what, MODE);

        let what = |old: Node, new: Node| {
            let folder_with = |node| Manifest::from([("entry".parse().unwrap(), node)]);
            entry_changes(&plain, &folder_with(old), &folder_with(new))[0].what
        };
        let file = |executable| Node::File { digest: Digest::of("1"), size: 1, executable };
        let link = |target: &str| Node::Link { target: target.parse().unwrap() };
        assert_eq!(what(file(false), file(true)), MODE);
        assert_eq!(what(link("a"), link("b")), "links elsewhere");
        assert_eq!(what(link("a"), Node::Folder), TYPE);
    }
}
