//! Names what a traced command used outside its project, and says how to declare that.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use ledger_schema::{StagePath, body::Borrowed};

use crate::{
    base::text,
    host::{
        environment::belongings::Installations,
        runners::trace::{Contact, Traced},
    },
};

/// No more than this many things of one kind are named. Beyond that, folders stand for the files in them.
const MOST_NAMES: usize = 20;

/// A folder of interpreters in the project, and where it really is.
pub type Toolchain = (StagePath, PathBuf);

/// Returns the files and folders that the command found outside its project or in its `toolchains`, and that belong
/// neither to its environment nor to one of the `declared` places.
pub fn files_used(
    traced: &Traced,
    installations: &Installations,
    declared: &[PathBuf],
    toolchains: &[Toolchain],
) -> Vec<Borrowed> {
    let declared: Vec<PathBuf> = declared.iter().flat_map(|place| [place.clone(), real(place)]).collect();
    let mut files = Vec::new();
    for (name, used) in &traced.uses {
        let Some(path) = place_outside(name, toolchains) else { continue };
        // A replay's whole project counts as declared, but for the toolchains that are put into it.
        let covers = |place: &PathBuf| {
            !toolchains.iter().any(|(_, source)| path.starts_with(source) && source.starts_with(place))
        };
        let real_path = real(&path);
        let is_declared = declared
            .iter()
            .any(|place| (path.starts_with(place) || real_path.starts_with(place)) && covers(place));
        // That a file is there can decide a result, too. But any program looks at the folders on its way.
        let has_learnt = used.read || (used.looked && !used.was_folder);
        // LLVM's OpenMP opens this folder in every program, only to see that it is there.
        if has_learnt && !is_declared && path != Path::new("/dev/shm") && !installations.contains(&path) {
            files.push(path);
        }
    }
    named_files(files.iter().map(PathBuf::as_path).collect())
}

/// Returns where a traced path is on this host, unless it is one of the project's own files.
pub fn place_outside(name: &str, toolchains: &[Toolchain]) -> Option<PathBuf> {
    let path = Path::new(name);
    if path.is_absolute() {
        return Some(path.to_owned());
    }
    toolchains.iter().find_map(|(folder, source)| Some(source.join(path.strip_prefix(folder.as_str()).ok()?)))
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// Names the paths, or if they are too many, the fullest folders in place of what lies in them.
pub fn named_files(paths: Vec<&Path>) -> Vec<Borrowed> {
    let mut names: BTreeSet<&Path> = paths.into_iter().collect();
    while names.len() > MOST_NAMES {
        let mut counts: BTreeMap<&Path, usize> = BTreeMap::new();
        for folder in names.iter().flat_map(|name| name.ancestors().skip(1)) {
            *counts.entry(folder).or_default() += 1;
        }
        // Each round takes the deepest folder that removes at least half of the names that are too many. A deep folder
        // says more, and so a few rounds are better than one.
        let wanted = (names.len() - MOST_NAMES).div_ceil(2) + 1;
        let full_enough = counts.into_iter().filter(|&(_, count)| count >= wanted);
        let (folder, _) =
            full_enough.max_by_key(|(folder, _)| folder.iter().count()).expect("the root holds all");
        names.retain(|name| !name.starts_with(folder));
        names.insert(folder);
    }
    names
        .into_iter()
        .map(|path| Borrowed::builder().kind(Borrowed::FILE).name(path.to_string_lossy()).build())
        .collect()
}

pub fn contacts<'c>(contacts: impl Iterator<Item = &'c Contact>) -> Vec<Borrowed> {
    let named: BTreeSet<_> = contacts
        .map(|contact| {
            (if contact.is_on_network { Borrowed::NETWORK } else { Borrowed::SERVICE }, &contact.name)
        })
        .collect();
    named
        .into_iter()
        .take(MOST_NAMES)
        .map(|(kind, name)| Borrowed::builder().kind(kind).name(name).build())
        .collect()
}

/// Lists some of the things in words.
pub fn describe(things: &[Borrowed]) -> String {
    let words = |thing: &Borrowed| match thing.kind.as_str() {
        Borrowed::FILE => thing.name.clone(),
        Borrowed::NETWORK if thing.name.ends_with(":53") => format!("the name server at {}", thing.name),
        kind => format!("the {kind} at {}", thing.name),
    };
    text::some_of(&things.iter().map(words).collect::<Vec<_>>(), 5)
}

/// Returns the lines that would make the things part of the record.
pub fn declarations(things: &[Borrowed]) -> Vec<String> {
    let mut lines = Vec::new();
    let files = things.iter().filter(|thing| thing.kind == Borrowed::FILE);
    let quoted: Vec<String> = files.map(|file| toml::Value::from(file.name.as_str()).to_string()).collect();
    if !quoted.is_empty() {
        lines.push(format!(
            "if that is data, and no credential or cache of results, declare it: in = [{}]",
            quoted.join(", ")
        ));
    }
    if things.iter().any(|thing| thing.kind != Borrowed::FILE) {
        lines.push(
            r#"to declare a download, fetch it in a stage of its own: kind = "acquire", url = "…""#
                .to_owned(),
        );
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_stands_for_its_many_files_and_hides_no_other() {
        let mut paths: Vec<PathBuf> =
            (0..500).map(|n| format!("/home/a/.cache/m/{}/{n}", n % 50).into()).collect();
        paths.push("/home/a/.netrc".into());
        let names: Vec<_> = named_files(paths.iter().map(PathBuf::as_path).collect())
            .into_iter()
            .map(|file| file.name)
            .collect();
        assert_eq!(names, ["/home/a/.cache/m", "/home/a/.netrc"]);
    }
}
