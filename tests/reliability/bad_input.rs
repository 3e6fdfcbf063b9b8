//! Input that is too large, or that is meant to do harm.

use ledger_schema::{Digest, manifest};

use crate::{
    forge,
    sandbox::{JOURNAL, Sandbox},
};

/// In KiB. Past it, an allocation aborts the process.
const CAP: &str = "ulimit -d 262144; export RAYON_NUM_THREADS=2";

#[test]
fn past_a_limit_the_refusal_is_clear_under_a_cap_on_memory() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init; truncate -s 100G huge");
    sandbox.write(
        "deep.jsonl",
        format!(r#"{{"kind":"x.a","body":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000)),
    );
    sandbox.write("deep.toml", format!("a = {}{}", "[".repeat(100_000), "]".repeat(100_000)));
    sandbox.write("deep.json", "[".repeat(100_000) + &"]".repeat(100_000));
    for (command, words) in [
        ("append huge", "huge:1: the line is longer than 32 MiB"),
        ("append < /dev/zero", "stdin:1: the line is longer than 32 MiB"),
        ("append deep.jsonl", "deep.jsonl:1: "),
        ("run -f huge", "it is longer than 16 MiB"),
        ("run -f deep.toml", "deep.toml:1: "),
        ("verify --since /dev/zero", "it is longer than 16 MiB"),
        ("verify --trust huge", "it is longer than 16 MiB"),
        ("bench show huge", "it is longer than 1 GiB"),
        ("bench show deep.json", "deep.json"),
    ] {
        sandbox.expect(&format!("{CAP}; timeout 60 stagelog {command}"), 2, words);
    }
}

#[test]
fn a_strangers_ledger_cannot_stall_or_swell_an_audit() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a -- true");
    for (harm, words) in [
        ("rm checkpoint; mkfifo checkpoint", "the checkpoint is not valid"),
        ("ln -sf /dev/zero checkpoint", "the checkpoint is not valid"),
        ("truncate -s 100G checkpoint", "the checkpoint is not valid"),
        ("truncate -s 900 journal/*; truncate -s 1G journal/*", "event 1 is cut short or overwritten"),
        ("mkfifo journal/0.jsonl", "is not a regular file"),
    ] {
        let ended = sandbox.run(&format!(
            "rm -rf t; cp -a .stagelog t; (cd t; {harm}); {CAP}; timeout 60 stagelog verify t"
        ));
        assert!(matches!(ended.says(words).code, 3 | 4));
    }
}

#[test]
fn no_path_in_an_event_or_a_manifest_leads_a_write_outside() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir ../outside in; echo 1 > in/f; stagelog record a --in in --out out -- cp -R in out");
    let outside = sandbox.root().join("outside").display().to_string();
    let tree = sandbox.last("stage.finished")["outputs"][0].take();
    let file = format!(r#""digest":"{}","path":"PATH","size":2,"type":"file""#, Digest::of("1\n"));
    let manifests = [
        format!("{{{}}}", file.replace("PATH", "../../outside/f")),
        format!("{{{}}}", file.replace("PATH", &format!("{outside}/f"))),
        format!("{{{}}}", file.replace("PATH", "%2E%2E/%2E%2E/outside/f")),
        format!(r#"{{"path":"l","target":"{outside}","type":"link"}},{{{}}}"#, file.replace("PATH", "l/f")),
    ];
    let manifests = manifests.map(|entries| format!(r#"{{"entries":[{entries}],"version":1}}"#));
    let reference = |digest: &str, size: String| {
        [format!(r#""digest":"{digest}""#), format!(r#""size":{size},"type":"tree""#)]
    };
    let own = reference(tree["digest"].as_str().unwrap(), tree["size"].to_string());

    let mut edits: Vec<Vec<(String, String)>> = Vec::new();
    for text in &manifests {
        assert!(manifest::decode(text.as_bytes()).is_err(), "{text}");
        let digest = Digest::of(text).to_string();
        sandbox.write(&format!(".stagelog/objects/{}/{}", &digest[..2], &digest[2..]), text);
        edits.push(own.clone().into_iter().zip(reference(&digest, text.len().to_string())).collect());
    }
    let far = format!("{}{}/f", "../".repeat(30), &outside[1..]);
    for (name, path) in ["in", "out"]
        .into_iter()
        .flat_map(|name| ["../outside/f", &format!("{outside}/f"), &far].map(|path| (name, path.to_owned())))
    {
        edits.push(
            ["\"path\":", "\"inputs\":["]
                .map(|key| (format!("{key}\"{name}\""), format!("{key}\"{path}\"")))
                .into(),
        );
    }
    edits.push(vec![(sandbox.path("").display().to_string().trim_end_matches('/').into(), far.clone())]);

    for edit in edits {
        sandbox.ok("rm -rf ../retold");
        forge::retell(&sandbox, |line| {
            Some(edit.iter().fold(line, |line, (old, new)| line.replace(old, new)))
        });
        assert_ne!(sandbox.read(&format!("../retold/{JOURNAL}")), sandbox.read(JOURNAL), "{edit:?}");
        let ended = sandbox.run("cp -R .stagelog/objects ../retold/.stagelog; cd ../retold; stagelog restore || true; stagelog replay");
        assert!(ended.code <= 4 && sandbox.ok("ls -A ../outside").is_empty(), "{edit:?}{ended}");
    }
}

#[test]
fn a_newer_format_gets_a_clear_refusal_and_is_left_alone() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a -- true");
    let newer = |line: &String| line.replace(r#""version":1}"#, r#""version":2}"#);
    let lines = sandbox.lines();
    let origin = sandbox.last("ledger.created")["origin"].as_str().unwrap().to_owned();
    for first_newer in [0, 2] {
        let lines: Vec<_> =
            lines[..first_newer].iter().cloned().chain(lines[first_newer..].iter().map(newer)).collect();
        sandbox.ok("rm -rf .stagelog/log .stagelog/seal");
        sandbox.write(JOURNAL, lines.concat());
        sandbox.write(".stagelog/checkpoint", forge::checkpoint(&origin, &lines, &sandbox.key()));
        for (command, code) in
            [("verify", 3), ("log", 3), ("replay", 3), ("repair", 3), ("gc", 3), ("record b -- true", 125)]
        {
            let ended = sandbox.expect(
                &format!("stagelog {command}"),
                code,
                "it has format version 2, and this build reads version 1",
            );
            ended.says("upgrade stagelog");
            assert_eq!(sandbox.lines(), lines);
        }
    }
}

#[test]
fn names_and_logs_reach_no_report_as_escapes() {
    let sandbox = Sandbox::new();
    let name = "o\x1b[2J\u{9b}2J\u{202e}\x07";
    sandbox.write("name", name);
    sandbox.write("events", serde_json::json!({"kind": "x.a", "body": {name: name}}).to_string());
    sandbox.ok(r#"stagelog record a --in name --out "$(cat name)" -- sh -c '(cat name; date +%N) | tee "$(cat name)"'; stagelog append events"#);
    for command in [
        "log",
        "show a",
        "show 3",
        "replay",
        "why o*",
        "why name --reverse",
        "diff name o*",
        "verify",
        "gc",
        "status",
    ] {
        for flag in ["", "--json"] {
            let ended = sandbox.run(&format!("stagelog {command} {flag}"));
            assert!(
                ended.code <= 1
                    && !format!("{}{}", ended.stdout, ended.stderr)
                        .contains(['\x1b', '\u{9b}', '\u{202e}', '\x07']),
                "{ended}"
            );
        }
    }
    assert_eq!(sandbox.last("x.a")[name], name);
    let shown = sandbox.ok("script -qec 'stagelog show a --stdout' /dev/null");
    assert!(shown.contains("2J") && !shown.contains('\x1b'), "{shown:?}");
}
