//! What commands print under `--json`, and the schemas that describe it.

use std::{collections::BTreeSet, fs};

use crate::{
    parts,
    sandbox::{Sandbox, has_python, until},
};

/// Commands to run in turn, in the frozen project, each with the name of its output's schema.
const COMMANDS: &[(&str, &str)] = &[
    ("init", "init"),
    ("doctor", "doctor"),
    ("man", "man man"),
    ("schema", "schema"),
    ("verify", "verify --objects"),
    ("checkpoint", "checkpoint"),
    ("status", "status"),
    ("graph", "graph"),
    ("runs", "runs"),
    ("log", "log"),
    ("log", "show 4"),
    ("show-stage", "show train"),
    ("models", "models"),
    ("env-show", "env show locked"),
    ("why", "why triton/toy/1"),
    ("why", "why --reverse first.csv"),
    ("diff", "diff first.csv second.csv"),
    (
        "bench-compare",
        "bench compare --first first.csv --second second.csv --key-field batch --value-field best_ns",
    ),
    ("bench-history", "bench history"),
    ("bench-show", "bench show first.csv --key-field batch --value-field best_ns"),
    ("profile-merge", "profile -j 7 -p prof/someone --savefiles -o job_7.h5"),
    ("profile-list", "profile -j 7 -L -s Tasks"),
    ("profile-extract", "profile -j 7 -I -s Tasks -d RSS -o rss.csv"),
    ("profile-audit", "profile --audit --timeseries p/Tasks.timeseries.csv --totals p/Tasks.totals.csv"),
    ("profile-attach", "profile --attach train -i job_7.h5 -j 7"),
    ("handoff-receive", "handoff receive handoff --into received"),
    ("snapshot-check", "snapshot check"),
    ("snapshot-write", "snapshot write new-snapshots"),
    ("run-dry-run", "run --dry-run"),
    ("run", "run train --force"),
    ("replay-dry-run", "replay --dry-run"),
    ("replay", "replay train metrics"),
    ("replay", "replay random --vary"),
    ("diff-runs", "diff --runs $(cat random.runs)"),
    ("reproductions", "reproductions"),
    ("report", "report -o report.html"),
    ("prove", "prove note --output proof"),
    ("prove-check", "prove note --check proof --trust founder.key"),
    ("attest", "attest train"),
    ("restore", "restore train"),
    ("restore", "restore train --inputs --into ../restored"),
    ("pin", "pin train"),
    ("retire", "retire random"),
    ("append", "append note.jsonl"),
    ("push", "push spool"),
    ("key-show", "key show"),
    ("log", "key add $(stagelog key new --key ../other.pem) --name other"),
    ("key-list", "key list"),
    ("witness-key", "witness key --key ../witness.pem --name w"),
    ("witness-ask", "witness ask --witness $(cat witness.address)"),
    ("export", "export site"),
    ("import", "import site --trust founder.key --ledger ../imported"),
    ("store", "store"),
    ("repair", "repair"),
    ("pack", "pack"),
    ("gc", "gc --keep-runs 1 --keep-within 0s"),
];

fn output_names(sandbox: &Sandbox) -> BTreeSet<String> {
    sandbox.ok("stagelog schema --output").lines().map(str::to_owned).collect()
}

#[test]
fn the_manual_has_the_current_schema_of_each_output() {
    let sandbox = Sandbox::new();
    let folder = parts::checkout().join("docs/schemas");
    let page = fs::read_to_string(parts::checkout().join("docs/reference/json.md")).unwrap();
    let names = output_names(&sandbox);
    for name in &names {
        let schema = sandbox.ok(&format!("stagelog schema --output {name}"));
        let path = folder.join(format!("{name}.json"));
        if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
            fs::write(&path, &schema).unwrap();
        }
        let published = fs::read_to_string(&path).unwrap_or_default();
        assert!(published == schema, "{name} has changed: run with INSTA_UPDATE=always, and read the diff");
        assert!(page.contains(&format!("(../schemas/{name}.json)")), "json.md does not list {name}");
    }
    assert_eq!(fs::read_dir(folder).unwrap().count(), names.len(), "a schema there describes no output");
    sandbox.expect("stagelog schema --output replya", 2, "did you mean `replay`?");
}

/// Unpacks the frozen project, and adds the files that `COMMANDS` needs.
fn project() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok(r#"tar -xJf $TESTS/frozen/format-1.tar.xz --no-same-owner; mkdir -p json received ~/.config/stagelog
        install -m 600 key.pem ~/.config/stagelog
        mv prof/* prof/someone
        echo '{"kind": "x.note", "body": 1}' > note.jsonl
        stagelog record locked --out locked -- python -c 'open("locked", "w")'
        stagelog append note.jsonl --spool spool
        for turn in 1 2; do stagelog record random --out random -- sh -c 'od -N8 /dev/urandom > random'; done"#);
    let finished = sandbox.events("--stage random --kind stage.finished");
    let runs: Vec<&str> = finished.iter().map(|event| event["run"].as_str().unwrap()).collect();
    sandbox.write("random.runs", runs.join(" "));
    sandbox
}

#[test]
fn every_output_fits_its_schema() {
    if !has_python() {
        return;
    }
    let sandbox = project();
    let _witness = sandbox.start(
        "stagelog witness serve --json --key ../witness.pem --name w --log founder.key --state ../witness \
         --listen 127.0.0.1:0 > json/witness-serve.jsonl",
    );
    let has_line = |path: &str| sandbox.has(path) && sandbox.read(path).ends_with('\n');
    until("the witness", || has_line("json/witness-serve.jsonl"));
    let witness = sandbox.read_json("json/witness-serve.jsonl");
    let address = format!("{}@{}", witness["key"].as_str().unwrap(), witness["url"].as_str().unwrap());
    sandbox.write("witness.address", address);

    for (name, command) in COMMANDS {
        // A check that fails prints its JSON too, and exits with 1.
        let ended = sandbox.run(&format!("stagelog --json {command}"));
        assert!([0, 1].contains(&ended.code) && ended.stdout.starts_with('{'), "{ended}");
        let path = format!("json/{name}.jsonl");
        let earlier = if sandbox.has(&path) { sandbox.read(&path) } else { String::new() };
        sandbox.write(&path, earlier + &ended.stdout);
    }
    let _server = sandbox.start("stagelog serve --json --listen 127.0.0.1:0 > json/serve.jsonl");
    until("the server", || has_line("json/serve.jsonl"));

    let tried: BTreeSet<String> =
        sandbox.ok("ls json").lines().map(|file| file.replace(".jsonl", "")).collect();
    assert_eq!(tried, output_names(&sandbox));
    let check = "python $ORACLES/json_outputs.py $TESTS/../docs/schemas";
    sandbox.ok(&format!("{check} json/*"));

    for wrong in [r#"{"retired": 1}"#, r#"{"retired": [], "undescribed": 1}"#, "{}"] {
        sandbox.write("retire.jsonl", wrong);
        sandbox.expect(&format!("{check} retire.jsonl"), 1, "is refused");
    }
}
