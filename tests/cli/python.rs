//! The Python package records, reads the ledger, and appends notes, all through the binary.

use serde_json::json;

use crate::{sandbox::Sandbox, steps::with_programs};

const PYTHON: &str = "PYTHONPATH=$TESTS/../python python";

#[test]
fn the_package_records_and_reads_a_ledger_and_needs_no_torch() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.ok(&format!("{PYTHON} $TESTS/steps/api.py"));
}

fn noting(program: &str) -> Option<Sandbox> {
    let sandbox = with_programs()?;
    sandbox.write("noting.py", format!("import os, time, stagelog\nopen('o', 'w')\n{program}"));
    Some(sandbox)
}

#[test]
fn notes_are_asserted_within_their_run_without_secrets_and_a_replay_adds_none() {
    let program =
        "stagelog.note('key ' + os.environ['TOKEN']); stagelog.metric('loss', float('nan'), step=3)";
    let Some(mut sandbox) = noting(program) else { return };
    sandbox.variables.push(("TOKEN", "hunter\"2-ö-0815".to_owned()));
    sandbox.ok("stagelog record a --steps --secret TOKEN --out o -- python noting.py; stagelog replay");
    assert_eq!(sandbox.kinds("--stage a"), "stage.started x.note x.metric stage.finished stage.replayed");
    let events = sandbox.events("--stage a");
    assert_eq!((&events[1]["run"], &events[1]["asserted"]), (&events[0]["run"], &json!(true)));
    assert_eq!(events[2]["body"], json!({"name": "loss", "step": 3, "value": "nan"}));
    sandbox.run("grep -r 0815 .stagelog/journal .stagelog/objects").exits(1);
}

#[test]
fn a_command_can_have_no_other_kind_of_event_signed() {
    let sandbox = Sandbox::new();
    let line = r#"{"kind": "x.model.approved", "body": {}}"#;
    sandbox.write("forge.sh", format!("echo '{line}' > $STAGELOG_CHANNEL/notes.jsonl"));
    sandbox.expect("stagelog record a -- sh forge.sh", 0, "warning: a note was left out");
    assert_eq!(sandbox.kinds("--stage a"), "stage.started stage.finished");
}
