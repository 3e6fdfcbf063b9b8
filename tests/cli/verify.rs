//! What `verify` must refuse.

use std::{fs, os::unix::fs::PermissionsExt as _};

use crate::{
    engine::engine,
    forge::retell,
    install::install,
    sandbox::{JOURNAL, Sandbox, has_python},
};

type Edit<'a> = &'a dyn Fn(&mut Vec<String>);

/// Seven events, in four chains.
fn ledger() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "for stage in a b c; do stagelog record $stage --out $stage -- sh -c \"echo $stage > $stage\"; done",
    );
    sandbox
}

#[test]
fn each_edit_drop_swap_and_cut_is_named_at_its_place() {
    let sandbox = ledger();
    let whole = sandbox.lines();
    for at in 0..whole.len() {
        let edits: [Edit<'_>; 5] = [
            &|lines| lines[at] = lines[at].replace(r#""time":"20"#, r#""time":"19"#),
            &|lines| drop(lines.remove(at)),
            &|lines| lines.truncate(at),
            &|lines| lines[at].truncate(100),
            &|lines| lines.swap(at, (at + 1) % whole.len()),
        ];
        for (number, edit) in edits.iter().enumerate() {
            let mut edited = whole.clone();
            edit(&mut edited);
            sandbox.write(JOURNAL, edited.concat());
            let first = if edited.first() == whole.first() { at } else { 0 };
            for source in ["", ".stagelog"] {
                let ended = sandbox.run(&format!("stagelog verify --json {source}")).exits(4);
                assert_eq!(ended.json()["problems"][0]["index"], first, "edit {number} at {at}: {ended}");
                assert_eq!(ended.json()["ok"], false);
            }
        }
    }
    sandbox.write(JOURNAL, whole.concat());
    sandbox.ok("stagelog verify");
}

#[test]
fn what_an_auditor_sees() {
    let sandbox = ledger();
    sandbox.show("stagelog verify");
    sandbox.ok("stagelog key show > founder; stagelog checkpoint > kept");
    sandbox.show("stagelog verify .stagelog --trust founder --since kept --objects");
    sandbox.edit(JOURNAL, "echo b", "echo B");
    sandbox.show("stagelog verify");
    sandbox.show("stagelog replay");
    sandbox.show("stagelog repair");
    sandbox.show("stagelog verify > /dev/null");
    sandbox.show(&format!("sed -i '$d' {JOURNAL}; stagelog verify"));
    sandbox.assert_transcript("verify");
}

#[test]
fn a_checker_that_shares_no_code_agrees() {
    let Some(sandbox) = has_python().then(Sandbox::with_pump_data) else { return };
    sandbox.write(
        "events",
        format!(r#"{{"kind":"x.big","body":["{}", 1e21, {{"😂":1,"דּ":2}}]}}"#, "é".repeat(70_000)),
    );
    sandbox.ok("stagelog run; stagelog replay; stagelog append events; fails 1 stagelog record bad -- false");
    sandbox.ok("stagelog schema --json > schemas.json");
    let check = "python $ORACLES/ledger.py .stagelog schemas.json \"$(stagelog key show)\"";
    assert_eq!(sandbox.ok(check), format!("{} events\n", sandbox.events("").len()));

    sandbox.edit(JOURNAL, r#""seen_records":145"#, r#""seen_records":146"#);
    sandbox.expect(check, 1, "VerificationError");
}

#[test]
fn a_rollback_or_a_fork_needs_a_kept_checkpoint_to_show() {
    let sandbox = ledger();
    sandbox.ok("cp -a .stagelog old; stagelog record d -- true; stagelog checkpoint > kept");
    sandbox.ok("stagelog verify --since kept; rm -rf .stagelog; mv old .stagelog");
    sandbox.expect("stagelog verify", 0, "not checked a rollback");
    sandbox.expect("stagelog verify --keep seen", 0, "earlier state; the next audit checks that");
    sandbox.expect("stagelog verify --since kept", 4, "rolled back: it had 9 events, and has 7");
    sandbox.ok("stagelog record other -- true");
    sandbox.expect("stagelog verify --since kept", 4, "has forked");
}

#[test]
fn a_strangers_ledger_or_checkpoint_does_not_pass_for_ours() {
    let ours = ledger();
    let theirs = ledger();
    ours.write("their.key", theirs.ok("stagelog key show"));
    ours.expect("stagelog verify --trust their.key", 4, "not the key you trust");
    ours.expect("stagelog verify --trust nonsense", 2, "needs a verifier key");

    ours.write(JOURNAL, ours.read(JOURNAL) + &theirs.lines()[1]);
    ours.expect("stagelog verify", 4, "event 7 belongs to another ledger");
    ours.ok("stagelog repair; stagelog verify");
    ours.write(".stagelog/checkpoint", theirs.read(".stagelog/checkpoint"));
    ours.expect("stagelog verify", 4, "the checkpoint is not valid");
}

#[test]
fn a_sled_log_that_tells_another_story_is_caught() {
    let sandbox = ledger();
    sandbox.ok("cp -a .stagelog fork; stagelog record d -- true; stagelog --ledger fork record e -- true");
    sandbox.ok("rm -rf .stagelog/log; cp -a fork/log .stagelog/");
    sandbox.expect("stagelog verify", 4, "event 7 differs between the journal and the sled log");
    assert_eq!(sandbox.events("")[7]["stage"], "d");
}

#[test]
fn a_corrupt_index_stops_nothing() {
    let sandbox = ledger();
    let before = sandbox.events("");
    sandbox.ok("find .stagelog/log -type f -size +0 -exec sh -c 'yes | head -c 300 > $0' {} \\;");
    sandbox.expect("stagelog verify", 0, "not checked the sled log");
    sandbox.ok("stagelog export site; stagelog verify site --objects");
    assert_eq!(sandbox.events(""), before);
    sandbox.expect("stagelog verify", 0, "checked     the sled log");
}

#[test]
fn a_changed_or_lost_object_is_named_with_its_stage() {
    let sandbox = ledger();
    let digest = sandbox.ok("sha256sum b");
    let object = sandbox.path(format!(".stagelog/objects/{}/{}", &digest[..2], &digest[2..64]));
    assert_eq!(object.metadata().unwrap().permissions().mode() & 0o222, 0);
    fs::remove_file(&object).unwrap();
    sandbox.expect("stagelog verify --objects", 3, "is not in the store; it is needed by b");
    fs::write(&object, "B\n").unwrap();
    sandbox.expect("stagelog verify --objects", 4, "does not match its digest; it is needed by b");
    sandbox.expect("rm b; stagelog restore b", 4, "does not match its digest");
    assert!(!sandbox.has("b"));
}

#[test]
fn not_even_the_founder_can_sign_an_unchecked_install_or_a_reuse_from_nowhere() {
    let stages = engine("a", "dense", "") + &engine("b", "dense", "") + &install("b", 1, "");
    let Some(sandbox) = Sandbox::with_models(&stages) else { return };
    sandbox.ok("stagelog run");
    for (omitted, code, text) in [
        ("no line has this", 0, "ok"),
        (r#""check":"smoke""#, 4, "which has not passed a smoke run"),
        (r#""check":"contract""#, 4, "neither adopted, nor built with a passed contract check"),
        (r#""kind":"engine.built""#, 4, "which neither adopted it nor built it"),
    ] {
        retell(&sandbox, |line| (!line.contains(omitted)).then_some(line));
        sandbox.expect("stagelog verify ../retold", code, text);
    }
}

#[test]
fn damage_is_no_evidence_of_a_fork() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a -- echo one; stagelog checkpoint > seen");
    sandbox.edit(JOURNAL, "\"one\"", "\"two\"");
    let ended = sandbox.expect("stagelog verify --since seen", 4, "does not match its signature");
    assert!(!ended.stderr.contains("forked") && sandbox.ok("ls") == "seen\n", "{ended}");
}
