//! `lock`, the phases of sources, and what `verify` says of both.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    download::{assert_nothing_partial, stop_midway},
    forge::retell,
    http::Server,
    sandbox::Sandbox,
};

type Edit<'a> = &'a dyn Fn(String) -> Option<String>;

fn study(keys: &str) -> (Server, Sandbox) {
    let server = Server::serving("held out\n".repeat(200));
    let sandbox = Sandbox::with_pipeline(&format!(
        "[stage.protocol]\nkind = 'lock'\nfiles = ['plan.md', 'analysis']\n\
         [stage.source]\nkind = 'acquire'\nurl = '{}'\nout = 'sources/data'\n{keys}",
        server.url
    ));
    sandbox.write("plan.md", "Test one hypothesis.\n");
    sandbox.write("analysis/test.py", "print(1)\n");
    (server, sandbox)
}

#[test]
fn only_new_bytes_that_are_downloaded_after_the_lock_confirm_it() {
    let have = "yes 'held out' | head -200";
    let missed_pin =
        format!("(cat stagelog.toml; echo \"sha256 = '{:064}'\") > pin.toml; stagelog run -f pin.toml", 0);
    for (history, why) in [
        ("true".to_owned(), "locked_confirmation: it was first downloaded after the lock of event 3"),
        ("stagelog run protocol".to_owned(), "locked_confirmation: it was first downloaded after the lock of event 3"),
        (format!("{missed_pin} source || true"), "opened_development: the ledger met its bytes in event 3"),
        (format!("{missed_pin} || true"), "locked_confirmation: it was first downloaded after the lock of event 3"),
        (format!("mkdir old; {have} > old/x; stagelog record look --no-store -- ls old"), "opened_development: this project had its bytes"),
        ("stagelog run source; rm sources/data".to_owned(), "opened_development: the ledger met its bytes in event 3"),
        (format!("{have} > other; stagelog record look --no-store -- wc other"), "opened_development: the ledger met"),
        (format!("mkdir old; {have} > old/x; stagelog record look -- ls old"), "opened_development: this project had its bytes"),
        (format!("mkdir sources; {have} > sources/data"), "opened_development: this project had its bytes"),
        ("sed -i 1,3d stagelog.toml".to_owned(), "opened_development: its host had seen no lock"),
        (
            r#"sed -i 1,3d stagelog.toml; stagelog init; echo '{"kind": "protocol.locked", "stage": "p", "body": {"files": {}}}' | stagelog append"#.to_owned(),
            "opened_development: its host had seen no lock",
        ),
    ] {
        let (_server, sandbox) = study("");
        sandbox.ok(&history);
        sandbox.expect("stagelog run --jobs 2", 0, why);
        let phase = why.split(':').next().unwrap();
        assert_eq!(sandbox.last("source.acquired")["phase"], phase);
        assert_eq!(sandbox.json("stagelog verify --strict --json")["sources"][0]["phase"], phase);
    }
}

#[test]
fn a_part_from_before_the_lock_opens_the_source() {
    let (server, sandbox) = study("");
    stop_midway(&server, &sandbox, Signal::KILL);
    sandbox.expect("stagelog run", 0, "opened_development: a part of it arrived before the lock");
    assert_nothing_partial(&sandbox);
}

#[test]
fn every_change_that_a_stage_meets_is_flagged() {
    for (script, change) in [
        ("touch analysis/new.py; stagelog record x --lock protocol -- true", "analysis/new.py was added"),
        ("rm plan.md; stagelog run", "plan.md was removed"),
        ("echo >> analysis/test.py; stagelog record x --in analysis -- true", "analysis/test.py changed"),
        ("echo >> plan.md; stagelog record x -- cat plan.md", "plan.md changed"),
        ("stagelog record x --out plan.md -- sh -c 'date > plan.md'", "plan.md changed"),
    ] {
        let (_server, sandbox) = study("");
        sandbox.ok("stagelog run; stagelog record x --in analysis -- true; stagelog verify --strict");
        sandbox.run(script);
        sandbox.expect("stagelog verify --strict", 1, &format!("showed that {change}"));
    }
}

#[test]
fn a_stage_that_requires_the_lock_is_refused_without_it_and_after_a_change() {
    let (server, sandbox) = study("lock = 'protocol'");
    let record = "stagelog record test --lock protocol --out ran -- touch ran";
    sandbox.expect(record, 125, "it requires the lock protocol, which the ledger does not have");
    sandbox.expect(
        "sed 1,3d stagelog.toml > alone.toml; stagelog run -f alone.toml",
        3,
        "requires the lock protocol",
    );
    assert_eq!((server.starts(), sandbox.has("ran")), (vec![], false));

    assert_eq!(sandbox.outcomes("source", 0), "protocol:ran source:ran");
    sandbox.ok(&format!("{record}; rm ran"));
    sandbox.expect(&format!("rm analysis/test.py; {record}"), 125, "analysis/test.py was removed");
    assert!(!sandbox.has("ran"));
}

#[test]
fn a_change_after_the_lock_is_refused_amended_and_flagged() {
    let (server, sandbox) = study("lock = 'protocol'");
    sandbox
        .ok("stagelog run; stagelog run --force protocol; stagelog verify --strict; stagelog snapshot write");
    assert_eq!(sandbox.verdicts("", 0), "source:observed protocol:identical");
    server.starts();
    for step in [
        "echo 'Or two.' >> plan.md; touch analysis/more.py; stagelog run --force",
        "stagelog run --relock",
        "stagelog verify | grep -v checked",
        "stagelog verify --strict > /dev/null",
        "stagelog snapshot check",
    ] {
        sandbox.show(step);
    }
    sandbox.assert_transcript("lock");
    assert_eq!(server.starts(), [0; 0]);
    let flags = sandbox.json("stagelog verify --json")["flags"].take();
    assert_eq!([&flags[0]["lock"], &flags[1]["lock"], &flags[2]], [&json!(3), &json!(3), &json!(null)]);
}

#[test]
fn not_even_the_founder_can_sign_a_phase_that_the_log_does_not_bear_out() {
    let (_server, sandbox) = study("");
    sandbox.ok("stagelog run; stagelog run --force source");
    let digest = sandbox.last("source.acquired")["sha256"].as_str().unwrap().to_owned();
    let other = "0".repeat(64);
    let one_chain = |line: String| {
        let at = line.find(r#""chain":""#).unwrap() + 9;
        let is_first_run = line.contains(sandbox.events("")[1]["run"].as_str().unwrap());
        Some(if is_first_run { line.replace(&line[at..at + 32], &other[..32]) } else { line })
    };
    let edits: [(Edit<'_>, i32, &str); 6] = [
        (&Some, 0, "is locked_confirmation"),
        (&|line| (!line.contains("protocol.locked")).then_some(line), 4, "its host had seen no lock"),
        // As one chain with the lock, the download began before any checkpoint held that.
        (&one_chain, 4, "its host had seen no lock"),
        (&|line| Some(line.replace(r#""lock":3"#, r#""lock":2"#)), 4, "does not bear out"),
        (
            &|line| {
                Some(line.replace(
                    r#""path":"sources/data","phase":"opened_development""#,
                    r#""lock":3,"path":"sources/data","phase":"locked_confirmation""#,
                ))
            },
            4,
            "the ledger met its bytes in event 6",
        ),
        (
            &|line| Some(line.replace(&format!(r#""sha256":"{digest}""#), &format!(r#""sha256":"{other}""#))),
            4,
            "another source than it reported",
        ),
    ];
    for (edit, code, text) in edits {
        retell(&sandbox, edit);
        sandbox.expect("stagelog verify ../retold", code, text);
    }

    let (_server, sandbox) = study("lock = 'protocol'");
    sandbox.ok("stagelog run");
    retell(&sandbox, |line| (!line.contains("protocol.locked")).then_some(line));
    sandbox.expect("stagelog verify ../retold", 4, "requires the lock protocol, which its host had not seen");
}
