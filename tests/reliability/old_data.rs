//! `tests/frozen/format-1.tar.xz` is a project with its ledger, key, pipeline files and snapshots. Its first
//! events were written by the first release. It is never made again: a later kind of event gets a fixture of its own.

use std::collections::BTreeSet;

use ledger_schema::Body;

use crate::{
    parts,
    sandbox::{JOURNAL, Sandbox, has_python, has_torch},
};

fn unpacked(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("tar -xJf $TESTS/frozen/{name} --no-same-owner; mkdir -p ~/.config/stagelog; install -m 600 key.pem ~/.config/stagelog"));
    sandbox
}

#[test]
fn every_kind_of_event_is_frozen() {
    let fixtures = std::fs::read_dir(parts::checkout().join("tests/frozen")).unwrap();
    let names = fixtures.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let kinds: Vec<_> =
        names.filter(|name| name.ends_with(".tar.xz")).map(|name| unpacked(&name).kinds("")).collect();
    let kinds: BTreeSet<_> = kinds.iter().flat_map(|kinds| kinds.split(' ')).collect();
    for kind in Body::KINDS {
        assert!(kinds.contains(kind), "no fixture has {kind}");
    }
}

#[test]
fn format_1_verifies_projects_replays_and_grows() {
    let sandbox = unpacked("format-1.tar.xz");
    let signed = sandbox.read(JOURNAL);
    let report =
        sandbox.json("stagelog verify --json --objects --trust founder.key --since first.checkpoint");
    assert_eq!((report["events"].as_u64(), report["flags"].as_array().map(Vec::len)), (Some(147), Some(2)));
    sandbox.expect("stagelog why prepared/summary.json", 0, "stage source: event 4");
    sandbox.expect("stagelog models", 0, "version 1 of triton/toy");
    if !has_python() {
        return;
    }

    // An engine's bytes may depend on the processor, and its contract allows that.
    let verdicts = sandbox.verdicts("", 0).replace("same-behaviour", "identical");
    assert_eq!(
        verdicts.replace(":identical", ""),
        "source features split summary handoff engine engine-twice adopted install repeat profile audit protocol \
         held-out:observed train note metrics:same-content traced:same-content"
    );
    sandbox.ok(
        "stagelog run; stagelog snapshot check; rm -r prepared; stagelog restore; stagelog snapshot check",
    );
    sandbox.ok("stagelog verify --objects --since first.checkpoint");
    assert!(sandbox.read(JOURNAL).starts_with(&signed));
}

#[test]
fn its_keys_exports_cosignatures_and_proofs_open_too() {
    let sandbox = unpacked("format-1-keys.tar.xz");
    let anchors = "--trust founder.key --witness witness.key";
    for source in ["", "site", "site.zip"] {
        sandbox.expect(
            &format!("stagelog verify {source} {anchors} --objects --since first.checkpoint"),
            0,
            "8 events",
        );
    }
    sandbox.expect(
        &format!("stagelog prove sorted.txt --check sorted.tlog-proof {anchors}"),
        0,
        "by operator",
    );
    sandbox.expect("stagelog reproductions", 0, "by auditor");
    assert_eq!(sandbox.verdicts("--allow-commands", 0), "sort:identical");
    sandbox.expect(
        "stagelog snapshot check; stagelog export site; stagelog verify site --since first.checkpoint",
        0,
        "9 events",
    );
}

#[test]
fn its_spools_are_pushed_or_refused_as_they_were() {
    let sandbox = unpacked("format-1-spools.tar.xz");
    sandbox.expect("stagelog push refused", 4, "rotated or revoked");
    sandbox.expect("stagelog push --adopt refused", 0, "kept as evidence in event 3");
    sandbox.expect("stagelog push pending; stagelog verify --objects --trust founder.key", 0, "7 events");
    assert_eq!(sandbox.outcomes("", 0), "sort:up-to-date");
    assert_eq!(sandbox.verdicts("", 0), "sort:identical");
}

#[test]
fn its_pins_and_starting_states_keep_their_meaning() {
    let sandbox = unpacked("format-1-pins.tar.xz");
    sandbox.expect("stagelog verify --objects --trust founder.key", 0, "events");
    assert_eq!(sandbox.outcomes("", 0), "log:up-to-date link:up-to-date count:up-to-date");
    assert_eq!(sandbox.verdicts("", 0), "count:identical log:identical link:identical");
    sandbox.expect("stagelog status", 0, "inside a pipe");

    let pinned = sandbox.json("stagelog pin --json")["pinned"].take();
    assert_eq!(pinned.as_array().unwrap().len(), 1);
    sandbox.ok(&format!(
        "stagelog gc --keep-runs 1 --keep-within 0; stagelog restore --run {}",
        pinned[0]["run"]
    ));
    assert_eq!(
        sandbox.ok("rm latest; stagelog restore --run $(cat first.run) >&2; cat $(readlink latest)"),
        "1\n"
    );
}

/// The rerun has today's hook, so this holds its digests and kept states to those that were frozen.
#[test]
fn its_steps_and_kept_states_are_what_the_hook_still_gives() {
    let sandbox = unpacked("format-1-steps.tar.xz");
    sandbox.expect("stagelog verify --objects --trust founder.key", 0, "events");
    sandbox.expect("stagelog status", 0, "steps: 6 recorded, in 3 spans; 2 spot-checked");
    if !has_torch() {
        return;
    }
    sandbox.expect("stagelog replay --python $TORCH/python", 0, "6 of 6 checked");
    sandbox.expect("stagelog replay --python $TORCH/python --steps 2..4", 0, "spot-checked");
}
