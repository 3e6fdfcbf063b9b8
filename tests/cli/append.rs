//! Events that users state themselves.

use serde_json::json;

use crate::sandbox::Sandbox;

const NOTE: &str = r#"{"kind": "x.noted", "body": {"b": 1.50, "a": "é"}}"#;

fn ledger() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init");
    sandbox
}

#[test]
fn scripts_can_report_built_in_kinds_and_their_own() {
    let sandbox = ledger();
    let built = json!({"model": "a".repeat(64), "engine": "b".repeat(64), "backend": "trtexec"});
    sandbox.write(
        "events",
        format!("\u{feff}{NOTE}\r\n\r\n{}", json!({"kind": "engine.built", "stage": "e", "body": built})),
    );
    assert_eq!(sandbox.json("stagelog append --json < events")["appended"], 2);
    assert_eq!(sandbox.last("x.noted"), json!({"a": "é", "b": 1.5}));
    assert_eq!(sandbox.last("engine.built"), built);
    assert_eq!(sandbox.events("--stage e")[0]["asserted"], true);
    sandbox.ok("stagelog verify");
}

#[test]
fn one_bad_line_keeps_all_lines_out() {
    let sandbox = ledger();
    for line in [
        r#"{"kind": "engine.biult", "body": {}}"#,
        r#"{"kind": "engine.built", "body": {"model": "abc"}}"#,
        r#"{"kind": "ledger.created", "body": {}}"#,
        r#"{"kind": "x.counted", "body": {"n": 9007199254740993}}"#,
        r#"{"kind": "x.counted", "body": {"n": 1, "n": 2}}"#,
        r#"{"kind": "x.noted"}"#,
        r#"{"kind": "x.noted", "body": NaN}"#,
    ] {
        sandbox.write("good", format!("{NOTE}\n"));
        sandbox.show(&format!("echo '{line}' | cat good - | stagelog append"));
    }
    sandbox.show("stagelog append");
    sandbox.assert_transcript("append_refusals");
    assert_eq!(sandbox.events("").len(), 1);
}

#[test]
fn an_assertion_cannot_make_a_stage_count_as_run() {
    let toml = "[stage.a]\nrun = 'echo 1 > a'\nout = 'a'";
    let real = Sandbox::with_pipeline(toml);
    let claimed = Sandbox::with_pipeline(toml);
    real.ok("stagelog run");
    let copy = |event: &serde_json::Value| {
        format!("{}\n", json!({"kind": event["kind"], "stage": "a", "body": event["body"]}))
    };
    claimed.write("events", real.events("--stage a").iter().map(copy).collect::<String>());
    claimed.ok("echo 1 > a; stagelog init; stagelog append events");
    claimed.expect("stagelog status", 0, "it has never run");
}

#[test]
fn a_long_body_is_an_object_that_the_log_cannot_do_without() {
    let sandbox = ledger();
    let body = json!({"text": "x".repeat(200_000)});
    sandbox.write("events", json!({"kind": "x.long", "body": body}).to_string());
    sandbox.ok("stagelog append events; stagelog verify");
    assert_eq!(sandbox.last("x.long"), body);
    sandbox.expect("rm -rf .stagelog/objects/*; stagelog verify", 4, "event 1 keeps its body in object");
}

#[test]
fn many_events_cross_every_batch_and_keep_their_order() {
    let sandbox = ledger();
    sandbox.ok(r#"seq 17000 | sed 's/.*/{"kind": "x.counted", "body": &}/' > lines"#);
    sandbox.expect("(cat lines; echo bad) | stagelog append", 2, "stdin:17001");
    sandbox.ok("stagelog append lines");
    let events = sandbox.events("--kind x.counted");
    assert_eq!(events.len(), 17_000);
    assert!(events.iter().all(|event| event["index"] == event["body"]));
    assert_eq!(sandbox.json("stagelog verify --json")["events"], 17_001);

    // Each edit also breaks the chain at the next event, which for 8191 is judged before its signature is.
    for index in [17_000, 8191] {
        sandbox.edit(crate::sandbox::JOURNAL, &format!(r#""body":{index},"#), r#""body":0,"#);
        sandbox.expect("stagelog verify .", 4, &format!("event {index} does not match its signature"));
    }
}

#[test]
fn an_array_and_a_nan_are_named_as_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init");
    for (text, cause) in [
        (r#"[{"kind": "x.a", "body": {}}]"#, "it starts a JSON array"),
        ("[\n]", "it starts a JSON array"),
        (r#"{"kind": "x.a", "body": {"loss": NaN}}"#, "it has NaN"),
        (r#"{"kind": "x.a", "body": {"loss": -Infinity}}"#, "it has Infinity"),
    ] {
        sandbox.write("events", text);
        sandbox.expect("stagelog append events", 2, cause);
    }
}
