//! Gives the members whose names a library makes up the same names in every run.
//!
//! TensorBoard's writers name a file `events.out.tfevents.TIME.HOST.PID.COUNT`, and by default its folder
//! `Dec31_12-00-00_HOST`. Here the files of a folder are numbered in the order in which they were started, and that
//! folder is called `#run`. In the name of a part of a Parquet data set, a random id becomes `#id`.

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
    rename_event_files(members, packaging);
    rename_parquet_parts(members, packaging);
}

fn rename_one(members: &mut ContentFields, name: &str, new_name: String, packaging: &mut Packaging) {
    if !members.contains_key(&new_name)
        && let Some(node) = members.remove(name)
    {
        packaging.note("name", &new_name, name);
        members.insert(new_name, node);
    }
}

fn rename_parquet_parts(members: &mut ContentFields, packaging: &mut Packaging) {
    let mut by_new_name: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for name in members.keys().filter(|name| name.ends_with(".parquet")) {
        if let Some(new_name) = without_random_id(name) {
            by_new_name.entry(new_name).or_default().push(name.clone());
        }
    }
    for (new_name, names) in by_new_name {
        // Parts that only their ids tell apart cannot be paired, and keep their names.
        if let [name] = &names[..] {
            rename_one(members, name, new_name, packaging);
        }
    }
}

/// pyarrow names a part `ID-0.parquet`, and Spark `part-00000-ID-c000.snappy.parquet`, with dashes in the id.
fn without_random_id(name: &str) -> Option<String> {
    let file_start = name.rfind('/').map_or(0, |slash| slash + 1);
    let is_sparks = name[file_start..].starts_with("part-");
    let (start, length) = if is_sparks { (file_start + "part-00000-".len(), 36) } else { (file_start, 32) };
    let id = name.get(start..start + length)?;
    let rest = &name[start + length..];
    let is_id = id.chars().filter(char::is_ascii_hexdigit).count() == 32 && rest.starts_with(['-', '.']);
    is_id.then(|| format!("{}#id{rest}", &name[..start]))
}

fn rename_event_files(members: &mut ContentFields, packaging: &mut Packaging) {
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
            rename_one(members, &file.whole, new_name, packaging);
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
    // `add_hparams` names a folder by the Unix time alone.
    if folder.split_once('.').is_some_and(|(seconds, _)| seconds.len() == 10) && folder.parse::<f64>().is_ok()
    {
        return Some("");
    }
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
    fn only_a_random_id_is_taken_out_of_the_name_of_a_part() {
        let id = "0123456789abcdef0123456789abcdef";
        assert_eq!(without_random_id(&format!("c=u/{id}-0.parquet")).unwrap(), "c=u/#id-0.parquet");
        let sparks = "part-00003-01234567-89ab-cdef-0123-456789abcdef-c000.snappy.parquet";
        assert_eq!(without_random_id(sparks).unwrap(), "part-00003-#id-c000.snappy.parquet");
        assert_eq!(without_random_id(&format!("{id}/a.parquet")), None);
        assert_eq!(without_random_id("scores-of-the-model-with-a-long-name-0.parquet"), None);
    }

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
