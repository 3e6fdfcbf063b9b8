//! Gives TensorBoard's event files the same names in every run.
//!
//! A writer names its file `events.out.tfevents.TIME.HOST.PID.COUNT`, and by default its folder `Dec31_12-00-00_HOST`.
//! Here the files of a folder are numbered in the order in which they were started, and that folder is called `#run`.

use std::collections::BTreeMap;

use crate::formats::diff::{
    document::{ContentFields, ContentNode},
    packaging::Packaging,
};

const FILE_START: &str = "events.out.tfevents.";
/// The name of a default folder starts so, with `A` for a letter and 0 for a digit.
const FOLDER_FORM: &str = "AAA00_00-00-00_";

/// The parts of a name. Files of one folder sort by the time at which they were started.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EventFileName {
    seconds: u64,
    /// The numbers after the host's name: the process, and how many files it had started.
    counters: Vec<u64>,
    whole: String,
}

pub fn rename(members: &mut ContentFields, packaging: &mut Packaging) {
    let mut by_folder: BTreeMap<String, Vec<EventFileName>> = BTreeMap::new();
    for (name, node) in &*members {
        if let (ContentNode::File(_), Some((folder, parts))) = (node, parse(name)) {
            by_folder.entry(folder).or_default().push(parts);
        }
    }
    for (folder, mut files) in by_folder {
        files.sort();
        for (number, file) in files.into_iter().enumerate() {
            let new_name = format!("{folder}{FILE_START}#{}", number + 1);
            if !members.contains_key(&new_name)
                && let Some(node) = members.remove(&file.whole)
            {
                packaging.note("name", &new_name, &file.whole);
                members.insert(new_name, node);
            }
        }
    }
}

/// Returns the new name of an event file's folder, with its slash, and the parts of the file's own name.
fn parse(name: &str) -> Option<(String, EventFileName)> {
    let mut steps: Vec<_> = name.split('/').collect();
    let (seconds, rest) = steps.pop()?.strip_prefix(FILE_START)?.split_once('.')?;
    let mut counters: Vec<u64> = rest.rsplit('.').map_while(|part| part.parse().ok()).collect();
    counters.reverse();

    let mut folder = String::new();
    for step in steps {
        match after_time_and_host(step, rest) {
            Some(comment) => folder += &format!("#run{comment}/"),
            None => folder += &format!("{step}/"),
        }
    }
    Some((folder, EventFileName { seconds: seconds.parse().ok()?, counters, whole: name.to_owned() }))
}

/// If a folder has the default name, returns what the user has added to it. `from_host` starts with the host's name.
fn after_time_and_host<'a>(folder: &'a str, from_host: &str) -> Option<&'a str> {
    let (time, rest) = folder.split_at_checked(FOLDER_FORM.len())?;
    let form = time.chars().map(|c| match c {
        '0'..='9' => '0',
        'a'..='z' | 'A'..='Z' => 'A',
        other => other,
    });
    if !form.eq(FOLDER_FORM.chars()) {
        return None;
    }
    // The host's name may have dots of its own, so the longest that fits is taken.
    let mut host = from_host;
    loop {
        if let Some(comment) = rest.strip_prefix(host) {
            return Some(comment);
        }
        (host, _) = host.rsplit_once('.')?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::blob::Blob;

    #[test]
    fn files_are_numbered_in_their_order_and_what_a_user_named_stays() {
        let mut members = ContentFields::new();
        for name in [
            "runs/Dec31_12-00-00_a.b-lr0.1/events.out.tfevents.1700000000.a.b.77.10",
            "runs/Dec31_12-00-00_a.b-lr0.1/events.out.tfevents.1700000000.a.b.77.9",
            "seed1/events.out.tfevents.1700000000.host",
            "seed1/events.out.tfevents.old",
        ] {
            members
                .insert(name.to_owned(), ContentNode::embedded_file(name.as_bytes(), &Blob::of("")).unwrap());
        }
        rename(&mut members, &mut Packaging::default());
        let first = "runs/#run-lr0.1/events.out.tfevents.#1";
        let second = "runs/#run-lr0.1/events.out.tfevents.#2";
        assert_eq!(
            members.keys().collect::<Vec<_>>(),
            [first, second, "seed1/events.out.tfevents.#1", "seed1/events.out.tfevents.old"]
        );
        let ContentNode::File(file) = &members[first] else { panic!("it is a file") };
        assert!(file.source.head(100).unwrap().ends_with(b".9"));
    }
}
