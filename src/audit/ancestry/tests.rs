//! Holds the archive against a lineage of all runs in memory, on seeded random histories.

use std::{collections::BTreeSet, ops::Range};

use fastrand::Rng;
use ledger_schema::{
    Artifact, Digest, ObjectRef, ObjectType, PrivateKey, RunId,
    body::{Evidence, ImageResolved, KeptBecause, KeptOutput, OciDigest, Spec, StageFinished, StageStarted},
    manifest::{self, Manifest, Node},
};
use stagelog_replay::lineage::{Lineage, Step, Successes};

use super::{RunArchive, RunCollector, RunSelection, links::MOST_FILES_OF_SMALL_FOLDER};
use crate::{
    base::os,
    store::{ledger::testing::environment, objects::Objects},
};

const HISTORIES: u64 = 40;
const STEPS: u64 = 25;
/// These are few, so that the same bytes come up at many paths and times.
const CONTENTS: [&str; 4] = ["", "1", "2", "3"];

fn file(path: &str, content: &str) -> Artifact {
    Artifact::new(path.parse().unwrap(), ObjectRef::of(ObjectType::File, content.as_bytes()))
}

/// Returns a step whose `stage.started` and `stage.finished` have the indices at the two ends of `events`.
fn step(name: &str, events: Range<u64>, inputs: Vec<Artifact>, outputs: Vec<Artifact>) -> Step {
    let spec = Spec::builder()
        .kind("command")
        .params(Default::default())
        .inputs(Vec::new())
        .outputs(Vec::new())
        .build();
    let evidence = Evidence::builder().wall_ms(1).build();
    // Outside its own crate, a `Step` can only be deserialised.
    let run = serde_json::json!({
        "name": name,
        "run": RunId::from(os::random()),
        "signer": PrivateKey::from_seed([1; 32]).public().id(),
        "index": events.end,
        "started": StageStarted::builder().spec(spec).inputs(inputs).environment(environment()).build(),
        "reports": [],
        "finished": StageFinished::builder().outputs(outputs).evidence(evidence).build(),
    });
    serde_json::from_value(serde_json::json!({ "run": run, "began": events.start, "time": os::now() }))
        .unwrap()
}

/// Returns a folder of some of the files `a` and `b`. Some are large, and a few have no manifest in the store.
fn random_folder(random: &mut Rng, path: &str, objects: &Objects) -> Artifact {
    let mut files = Vec::new();
    for name in ["a", "b"] {
        if random.u8(..4) > 0 {
            files.push((name.to_owned(), random.choice(CONTENTS).unwrap().to_owned()));
        }
    }
    if random.u8(..3) == 0 {
        files.extend(
            (0..=MOST_FILES_OF_SMALL_FOLDER).map(|number| (number.to_string(), format!("part {number}"))),
        );
    }
    let is_lost = random.u8(..12) == 0;
    if is_lost {
        files.push(("lost".to_owned(), String::new()));
    }

    let mut listing = Manifest::new();
    for (name, content) in files {
        let node = Node::File { digest: Digest::of(&content), size: content.len() as u64, executable: false };
        listing.insert(name.as_bytes().into(), node);
    }
    let bytes = manifest::encode(&listing);
    let object = ObjectRef::of(ObjectType::Tree, bytes.as_ref());
    if !is_lost && !objects.has(&object) {
        objects.store_all([bytes.as_ref()]).unwrap();
    }
    Artifact::new(path.parse().unwrap(), object)
}

/// Returns up to two files or folders, of which none lies in the other.
fn random_artifacts(random: &mut Rng, objects: &Objects) -> Vec<Artifact> {
    let mut artifacts = Vec::new();
    for top in ["x", "y"] {
        let content = random.choice(CONTENTS).unwrap();
        match random.u8(..4) {
            0 => artifacts.push(random_folder(random, top, objects)),
            1 => artifacts.push(file(&format!("{top}/a"), content)),
            2 => artifacts.push(file(&format!("{top}.txt"), content)),
            _ => {}
        }
    }
    artifacts
}

/// Has some steps start from what lay at their outputs, give an image, or run in one.
fn add_kept_outputs_and_images(step: &mut Step, random: &mut Rng, objects: &Objects) {
    if random.u8(..4) == 0 {
        for artifact in random_artifacts(random, objects) {
            let reason = random.choice([KeptBecause::Persist, KeptBecause::Unfinished]).unwrap();
            step.run
                .started
                .started_from
                .push(KeptOutput::builder().artifact(artifact).reason(reason).build());
        }
    }
    let id = OciDigest(Digest::of(random.choice(CONTENTS).unwrap()));
    let image = ImageResolved::builder().reference("tooling").id(id).build();
    match random.u8(..4) {
        0 => step.run.started.image = Some(image),
        1 => {
            let report = serde_json::json!({ "kind": ImageResolved::KIND, "body": image });
            step.run.reports.push(serde_json::from_value(report).unwrap());
        }
        _ => {}
    }
}

/// Returns steps that overlap in time, as those of several operators do.
fn random_history(seed: u64, objects: &Objects) -> Vec<Step> {
    let mut random = Rng::with_seed(seed);
    let mut steps = Vec::new();
    for number in 0..STEPS {
        let finished = 100 + 10 * number;
        let began = finished - 10 * random.u64(..4) - 1;
        let name = format!("stage{}", random.u8(..5));
        let inputs = random_artifacts(&mut random, objects);
        let outputs = random_artifacts(&mut random, objects);
        let mut step = step(&name, began..finished, inputs, outputs);
        add_kept_outputs_and_images(&mut step, &mut random, objects);
        steps.push(step);
    }
    steps
}

fn for_each_history(check: impl Fn(&RunArchive, &Lineage, u64)) {
    let folder = tempfile::tempdir().unwrap();
    let objects = Objects::of(folder.path());
    for seed in 0..HISTORIES {
        let steps = random_history(seed, &objects);
        let mut collector = RunCollector::default();
        for step in &steps {
            collector.add_step(step).unwrap();
        }
        let whole = Successes::from_iter(steps).link(|tree| objects.manifest(tree).ok());
        check(&collector.finish(&objects), &whole, seed);
    }
}

fn parents_in(lineage: &Lineage, step: &Step) -> BTreeSet<u64> {
    lineage.parents(step).into_iter().map(|parent| lineage.steps()[parent].run.index).collect()
}

#[test]
fn the_links_give_each_step_the_parents_that_all_runs_in_memory_do() {
    for_each_history(|runs, whole, seed| {
        let mut search = runs.parent_search().unwrap();
        for step in whole.steps() {
            let found = search.of_step(&step.run, step.began).unwrap().writers;
            assert_eq!(found, parents_in(whole, step), "seed {seed}, step {}", step.run.index);
        }
    });
}

#[test]
fn a_selection_gives_a_step_the_ancestry_that_all_runs_do() {
    for_each_history(|runs, whole, seed| {
        let last = whole.steps().last().unwrap().run.index;
        let mut selection = RunSelection::of(runs).unwrap();
        selection.add_with_ancestors(last).unwrap();
        let picked = selection.into_lineage().unwrap();

        let mut waiting = BTreeSet::from([last]);
        while let Some(index) = waiting.pop_last() {
            let in_whole = whole.position_of(index).unwrap();
            let in_picked = picked.position_of(index).unwrap();
            let parents = parents_in(whole, &whole.steps()[in_whole]);
            assert_eq!(parents_in(&picked, &picked.steps()[in_picked]), parents, "seed {seed}, step {index}");
            assert_eq!(picked.is_latest(in_picked), whole.is_latest(in_whole), "seed {seed}, step {index}");
            waiting.extend(parents);
        }
    });
}
