//! What must hold after every step.

use std::{collections::BTreeMap, path::Path};

use fastrand::Rng;
use ledger_schema::{Digest, RunId};
use serde_json::Value;

use super::{
    project::{SOURCES, STAGES, SignedRun, World},
    tree::Tree,
};

pub fn check_all(world: &mut World, random: &mut Rng) {
    up_to_date_is_what_a_clean_run_gives(world);
    no_bytes_are_gone(world);
    nothing_of_ours_is_in_the_project(world);
    why_names_the_right_run(world, random);
    the_export_imports(world);
}

/// Returns the word that `status` has for each stage.
pub fn states(world: &World) -> BTreeMap<String, String> {
    let status = world.ask(&["status"]);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    status["stages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|stage| (text(&stage["name"]), text(&stage["state"])))
        .collect()
}

fn up_to_date_is_what_a_clean_run_gives(world: &World) {
    let states = states(world);
    for (stage, output) in STAGES {
        if states[stage] != "up-to-date" {
            continue;
        }
        let place = world.sandbox.path(output);
        assert_eq!(Tree::behind(&place), Some(world.clean_output(stage)), "{stage} is said to be up to date");
        assert!(stage != "publish" || place.is_symlink(), "publish is said to be up to date with no link");
    }
}

fn no_bytes_are_gone(world: &mut World) {
    let at_hand = world.texts_at_hand();
    let collected = std::mem::take(&mut world.memory.collected);
    for text in world.memory.precious.clone() {
        if at_hand.contains(&text) || world.is_stored(&text) {
            continue;
        }
        // A recorded source that was left only in the store comes under the rules of `gc`.
        let was_signed_away =
            collected.contains(&Digest::of(&text)) && !world.memory.last_at_hand.contains(&text);
        assert!(was_signed_away, "{text:?} is gone");
        world.memory.precious.remove(&text);
    }
    world.memory.last_at_hand = at_hand;
}

fn nothing_of_ours_is_in_the_project(world: &World) {
    for place in [".", "../disk"] {
        let tree = Tree::at(&world.sandbox.path(place)).unwrap();
        for (path, _) in tree.entries() {
            assert!(!path.contains(".stagelog"), "{place}/{path} was left behind");
        }
    }
}

/// Asks about one output. If a run wrote what is there, `why` must name such a run, and otherwise say that it is not.
fn why_names_the_right_run(world: &World, random: &mut Rng) {
    let (stage, output) = STAGES[random.usize(..STAGES.len())];
    let successes = &world.memory.successes;
    if !successes.iter().any(|success| success.stage == stage) {
        return;
    }
    let present = Tree::behind(&world.sandbox.path(output)).map(|tree| tree.digest());
    let wrote_it = |success: &&SignedRun| success.stage == stage && Some(success.output) == present;
    let writers: Vec<_> = successes.iter().filter(wrote_it).map(|success| success.run.to_string()).collect();

    let answer = world.ask(&["why", output]);
    if !writers.is_empty() {
        let named = answer["nodes"][1]["run"].as_str().unwrap_or_default().to_owned();
        assert!(answer["present"] == true && writers.contains(&named), "{writers:?} wrote it: {answer}");
    } else if answer["present"] == true {
        // These bytes were recorded under another path, as when the link leads to a newer model.
        assert_eq!(answer["digest"], present.unwrap().to_string(), "{answer}");
    }
}

/// An export depends only on the ledger, so it is tried whenever that has changed.
fn the_export_imports(world: &mut World) {
    if world.memory.exported_events == world.memory.events {
        return;
    }
    world.memory.exported_events = world.memory.events;
    world.ask(&["export", "../site"]);
    world.ask(&["import", "../site", "--trust", &world.memory.founder, "--ledger", "../imported"]);
    std::fs::remove_dir_all(world.sandbox.path("../imported")).unwrap();
}

/// Checks what a `restore` of `run`, or of the latest runs, has reported and put into `folder`.
pub fn check_restored(world: &World, run: Option<RunId>, report: &Value, folder: &Path) {
    let successes = &world.memory.successes;
    let wanted_of = |stage: &str| {
        successes.iter().rfind(|one| one.stage == stage && run.is_none_or(|run| run == one.run))
    };
    let may_be_gone = |wanted: &SignedRun| run.is_some() && world.memory.maybe_dropped.contains(&wanted.run);

    for (stage, path) in STAGES {
        let Some(wanted) = wanted_of(stage) else { continue };
        let mut outputs = report["outputs"].as_array().unwrap().iter();
        let output = outputs.find(|output| output["path"] == path).expect("each output is reported");
        if output["outcome"] != "failed" {
            let digest = Tree::behind(&folder.join(path)).map(|tree| tree.digest());
            assert_eq!(digest, Some(wanted.output), "{path} is not what its run wrote");
        } else if stage == "sweep" {
            check_result_is_gone(world, wanted);
        } else {
            assert!(may_be_gone(wanted), "the store should have {path}");
        }
    }
    for input in report["inputs"].as_array().unwrap() {
        let Some(source) = SOURCES.iter().position(|source| input["path"] == *source) else { continue };
        let wanted = wanted_of(input["stage"].as_str().unwrap()).unwrap();
        if input["outcome"] != "failed" {
            assert_eq!(
                Tree::at(&folder.join(SOURCES[source])).as_ref(),
                Some(&wanted.sources[source]),
                "{input}"
            );
        } else {
            assert!(wanted.stage == "sweep" || may_be_gone(wanted), "the store should have {input}");
        }
    }
}

/// `restore` may fail to give a result that was never stored only if no file has it any more.
fn check_result_is_gone(world: &World, run: &SignedRun) {
    for place in ["runs", ".stagelog/aside"] {
        let Some(tree) = Tree::behind(&world.sandbox.path(place)) else { continue };
        for (path, entry) in tree.entries() {
            let is_result = matches!(entry, Tree::Folder(_)) && entry.digest() == run.output;
            // What came from behind a link that the user has since replaced is of another place.
            let is_from_here = path.is_empty() || path.starts_with("runs.");
            assert!(!(is_result && is_from_here), "restore has not found {place}/{path}");
        }
    }
}
