//! Random kills among 64 writers.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::{fs::MetadataExt as _, process::ExitStatusExt as _},
    process::{Child, Stdio},
    time::Duration,
};

use ledger_schema::{Checkpoint, VerifierKey};

use crate::{effort, forge, sandbox::Sandbox};

const WRITERS: usize = 64;

/// Half of them record a stage, and half append.
fn start(sandbox: &Sandbox, number: usize) -> (usize, Child) {
    sandbox.write(
        &format!("{number}.in"),
        format!(r#"{{"kind":"x.said","stage":"s{number}","body":{number}}}"#),
    );
    let command = match number % 2 {
        0 => format!("exec stagelog record s{number} --out {number}.out -- cp {number}.in {number}.out"),
        _ => format!("exec stagelog append {number}.in"),
    };
    (number, sandbox.command(&command).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap())
}

/// Most writers only wait, and a kill means most to the one that has the lock.
fn lock_holder(sandbox: &Sandbox) -> Option<u32> {
    let file = format!(":{}", sandbox.path(".stagelog/lock").metadata().ok()?.ino());
    fs::read_to_string("/proc/locks").ok()?.lines().find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "FLOCK", _, _, pid, locked, ..] if locked.ends_with(&file) => pid.parse().ok(),
            _ => None,
        }
    })
}

#[test]
fn no_acknowledged_event_is_lost_and_no_two_checkpoints_conflict() {
    let sandbox = Sandbox::new();
    let mut random = effort::random();
    let key: VerifierKey = sandbox.ok("stagelog init").trim().parse().unwrap();
    let wanted = if effort::is_long() { 1000 } else { 30 };
    let mut numbers = 0..;
    let mut checkpoints = BTreeSet::new();
    let mut writers = Vec::new();
    let mut acknowledged = Vec::new();
    let mut kills = 0;
    let mut of_holders = 0;

    while kills < wanted || !writers.is_empty() {
        let room = if kills < wanted { WRITERS - writers.len() } else { 0 };
        writers.extend(numbers.by_ref().take(room).map(|number| start(&sandbox, number)));
        std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
        checkpoints.insert(sandbox.read(".stagelog/checkpoint"));
        // The writers must get somewhere between the kills.
        if kills < wanted && kills < 10 + 2 * acknowledged.len() {
            // Three kills in four aim at the holder of the lock.
            let holder = match lock_holder(&sandbox) {
                Some(holder) if random.u8(..4) > 0 => Some(holder),
                _ => None,
            };
            let holder = writers.iter().position(|(_, child)| Some(child.id()) == holder);
            let victim = holder.unwrap_or_else(|| random.usize(..writers.len()));
            let (_, child) = &mut writers[victim];
            if child.kill().and_then(|()| child.wait()).unwrap().signal().is_some() {
                kills += 1;
                of_holders += usize::from(holder.is_some());
                writers.swap_remove(victim);
            }
        }
        for (number, child) in writers.extract_if(.., |(_, child)| child.try_wait().unwrap().is_some()) {
            let ended = child.wait_with_output().unwrap();
            assert!(ended.status.success(), "writer {number}: {}", String::from_utf8_lossy(&ended.stderr));
            acknowledged.push(number);
        }
    }

    sandbox.ok("stagelog record last -- true; stagelog verify --objects");
    let events = sandbox.events("");
    let stages_with = |kinds: &[&str]| -> BTreeSet<_> {
        let meant = events.iter().filter(|event| kinds.iter().any(|kind| event["kind"] == *kind));
        meant.map(|event| event["stage"].as_str().unwrap().to_owned()).collect()
    };
    let ended = stages_with(&["stage.finished", "x.said"]);
    acknowledged
        .iter()
        .for_each(|number| assert!(ended.contains(&format!("s{number}")), "writer {number} is lost"));
    let status = sandbox.json("stagelog status --json");
    let interrupted = status["stages"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|stage| stage["reasons"].to_string().contains("interrupted"));
    let interrupted: BTreeSet<_> =
        interrupted.map(|stage| stage["name"].as_str().unwrap().to_owned()).collect();
    assert_eq!(interrupted, &stages_with(&["stage.started"]) - &ended);
    let tree = forge::tree(&sandbox.lines());
    for checkpoint in &checkpoints {
        assert!(
            tree.extends(&Checkpoint::open(&checkpoint.parse().unwrap(), &key).unwrap().head),
            "{checkpoint}"
        );
    }
    effort::report(format_args!(
        "{kills} kills, {of_holders} of the lock's holder; {} writers acknowledged, {} stages interrupted, {} checkpoints",
        acknowledged.len(),
        interrupted.len(),
        checkpoints.len()
    ));
}
