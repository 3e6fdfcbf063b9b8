//! Making, finding, querying and recovering a ledger.

use std::{collections::BTreeSet, fs::File, os::unix::fs::PermissionsExt as _};

use rustix::process::Signal;

use crate::sandbox::{JOURNAL, Sandbox};

#[test]
fn init_makes_a_private_key_and_hides_from_git() {
    let sandbox = Sandbox::new();
    if !sandbox.finds("git") {
        return;
    }
    sandbox.expect("stagelog log", 2, "there is no ledger");
    let key = sandbox.ok("git init -q; stagelog init --origin lab.example/pumps");
    assert!(key.starts_with("lab.example/pumps+"));
    assert_eq!(sandbox.ok("stagelog key show"), key);
    assert_eq!(sandbox.expect("stagelog init", 0, "already").stdout, key);
    assert_eq!(sandbox.ok("git status --porcelain"), "");
    assert!(sandbox.ok("mkdir -p a/b; cd a/b; stagelog checkpoint").starts_with("lab.example/pumps\n1\n"));

    let file = sandbox.path("../home/.config/stagelog/key.pem");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_key_that_is_not_admitted_is_refused_before_its_stage_starts() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init; stagelog --ledger ../other --key ../other.pem init");
    sandbox.expect("stagelog --key ../other.pem record a -- touch ran", 125, "has not admitted the key");
    assert!(!sandbox.has("ran"));
    assert_eq!(sandbox.events("").len(), 1);
}

#[test]
fn filters_select_and_a_mistyped_one_is_an_error() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record fetch -- true; stagelog record build -- true; stagelog record fetch -- true");
    let indices = |flags: &str| {
        sandbox.events(flags).iter().map(|event| event["index"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(indices("--stage fetch"), [1, 2, 5, 6]);
    assert_eq!(indices("--stage fetch --kind stage.finished"), [2, 6]);
    assert_eq!(indices(&format!("--run {}", &sandbox.events("")[3]["run"].as_str().unwrap()[..8])), [3, 4]);
    assert_eq!(sandbox.json("stagelog show 4 --json")["kind"], "stage.finished");

    sandbox.expect("stagelog log --kind stage.finshed", 2, "did you mean `stage.finished`?");
    for command in ["log --stage", "show", "status", "replay", "restore"] {
        sandbox.expect(&format!("stagelog {command} fetsh"), 2, "fetsh");
    }
    sandbox.expect("stagelog log --run zz", 2, "no run");
    sandbox.expect("stagelog show 7", 2, "the last is 6");
}

#[test]
fn sixty_four_writers_all_get_their_turn() {
    let sandbox = Sandbox::new();
    let writers: Vec<_> = (0..64)
        .map(|n| sandbox.start(&format!("stagelog record s{n} --out {n}.txt -- sh -c 'echo {n} > {n}.txt'")))
        .collect();
    for writer in writers {
        writer.wait().exits(0);
    }

    let finished = sandbox.events("--kind stage.finished");
    let own = |event: &serde_json::Value| {
        assert_eq!(
            event["body"]["outputs"][0]["path"],
            format!("{}.txt", &event["stage"].as_str().unwrap()[1..])
        );
        event["body"]["outputs"][0]["digest"].to_string()
    };
    assert_eq!(finished.iter().map(own).collect::<BTreeSet<_>>().len(), 64);
    assert_eq!(sandbox.json("stagelog verify --objects --json")["events"], 129);
}

#[test]
fn a_writer_waits_for_the_lock_and_outlives_its_killed_holder() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init");
    let holder = sandbox.start("flock --no-fork .stagelog/lock sh -c 'touch held; exec sleep 600'");
    sandbox.await_file("held");
    let writer = sandbox.start("stagelog record a -- touch ran 2> said");
    while !sandbox.has("said") || !sandbox.read("said").contains("waiting for another stagelog") {
        assert!(!sandbox.has("ran"));
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    holder.signal(Signal::KILL);
    writer.wait().exits(0);
    File::open(sandbox.path(".stagelog/lock")).unwrap().try_lock().unwrap();
    assert_eq!(sandbox.events("").len(), 3);
}

#[test]
fn recovery_signs_whole_entries_and_sets_torn_bytes_aside() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init; cp -a .stagelog ahead; stagelog --ledger ahead record a -- true");
    sandbox.write(JOURNAL, sandbox.read(&JOURNAL.replace(".stagelog", "ahead")) + r#"{"event":{"bo"#);
    sandbox.expect("stagelog verify", 0, "past the checkpoint");

    sandbox.expect("stagelog record b -- true", 0, "recovered 2 events");
    assert_eq!(sandbox.ok("cat .stagelog/aside/torn.*"), r#"{"event":{"bo"#);
    assert_eq!(sandbox.json("stagelog verify --json")["events"], 5);
}

#[test]
fn either_copy_restores_the_other_but_a_loss_is_never_signed() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a -- true");
    let events = sandbox.events("");
    for lost in ["journal", "checkpoint"] {
        sandbox.ok(&format!("rm -r .stagelog/{lost}"));
        sandbox.expect("stagelog verify", 4, lost);
        sandbox.expect("stagelog record b -- true", 125, "stagelog repair");
        sandbox.ok("stagelog repair; stagelog verify");
        assert_eq!(sandbox.events(""), events);
    }
    sandbox.ok(&format!("rm -r .stagelog/log; sed -i '$d' {JOURNAL}"));
    sandbox.expect("stagelog repair", 4, "nothing was changed");
    sandbox.expect("stagelog verify", 4, "ends before event 2");
}

#[test]
fn a_repair_that_fails_says_what_it_has_changed() {
    let sandbox = Sandbox::new();
    sandbox.write("note", format!(r#"{{"kind": "x.note", "body": "{}"}}"#, "long ".repeat(20_000)));
    sandbox.ok("stagelog init; stagelog append note");
    // The body can be restored, but the line after it is a bad event.
    sandbox.ok(&format!(
        "rm -r .stagelog/checkpoint .stagelog/objects/*; tail -1 {JOURNAL} > again; cat again >> {JOURNAL}"
    ));
    let ended =
        sandbox.expect("stagelog repair", 4, "restored the event body").says("no checkpoint was signed");
    assert!(!ended.stderr.contains("nothing was changed"), "{ended}");
}

#[test]
fn names_and_logs_cannot_drive_the_terminal() {
    let sandbox = Sandbox::with_pipeline(
        "[stage.a]\nrun = \"printf '\\\\033[2Jx' | tee o*\"\nout = \"o\\u001b[1m\"\npersist = true",
    );
    sandbox.write("o\x1b[1m", "");
    let ended =
        sandbox.run("stagelog run; stagelog log; stagelog show a; rm o*; stagelog status; stagelog restore");
    assert!(!format!("{}{}", ended.stdout, ended.stderr).contains('\x1b'), "{ended}");
    ended.exits(0).says("a | \\u{1b}[2Jx");
}
