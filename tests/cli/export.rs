//! Exports, as a stranger meets them: on disk, in a zip file and on the web.

use crate::{
    docker::Base,
    forge, keys,
    parts::{require, shared},
    sandbox::{JOURNAL, Sandbox},
};

const SORT: &str = "printf 'b\\na\\n' > names; stagelog record sort --out sorted -- sort -o sorted names";

fn notes(sandbox: &Sandbox, count: usize) {
    sandbox.ok(&format!(r#"seq {count} | sed 's/.*/{{"kind":"x.n","body":&}}/' | stagelog append"#));
}

/// Someone with an empty home folder, and the founder's public key in `key`.
pub fn stranger_to(operator: &Sandbox) -> Sandbox {
    let auditor = Sandbox::new();
    auditor.write("key", operator.json("stagelog verify --json")["founder"].as_str().unwrap());
    auditor
}

#[test]
fn a_sync_that_is_interrupted_is_tried_again_and_one_that_fails_is_an_error() {
    let sandbox = Sandbox::new();
    if !sandbox.finds("strace") {
        return;
    }
    let export =
        |error| format!("strace -f -o ../calls -e inject=syncfs:error={error}:when=1 stagelog export site");
    sandbox.ok(SORT);
    sandbox.expect(&export("EIO"), 3, "cannot sync site");
    assert!(!sandbox.has("site/checkpoint"));
    sandbox.ok(&export("EINTR"));
    assert!(sandbox.read("../calls").contains("(INJECTED)"));
    sandbox.ok("stagelog verify site --objects");
}

#[test]
fn a_folder_a_zip_file_and_a_url_verify_replay_and_import_alike() {
    let operator = Sandbox::with_pump_data();
    operator.ok("stagelog run; stagelog export site; stagelog export pack.zip");
    let (auditor, (_server, url)) = (stranger_to(&operator), operator.host("site"));
    for source in
        [operator.path("site").display().to_string(), operator.path("pack.zip").display().to_string(), url]
    {
        auditor.ok(&format!("stagelog verify {source} --trust key --objects"));
        auditor.expect(&format!("stagelog replay --from {source}"), 2, "--trust");
        let verdicts = auditor.verdicts(&format!("--from {source} --trust key"), 3);
        assert_eq!(verdicts, "simulate:not-replayable source:identical features:identical split:identical");
        assert_eq!(auditor.ok("find . ~ $TMPDIR -mindepth 1"), "./key\n");

        auditor
            .ok(&format!("mkdir copy; cd copy; stagelog import {source} --trust ../key; stagelog restore"));
        auditor.expect(
            &format!("cd copy; stagelog verify --objects; stagelog import {source}"),
            2,
            "already",
        );
        assert_eq!(auditor.read("copy/prepared/split.json"), operator.read("prepared/split.json"));
        auditor.ok("rm -r copy");
    }
}

#[test]
fn an_export_grows_in_place_and_an_auditor_fetches_only_what_is_new() {
    let operator = Sandbox::new();
    operator.ok(SORT);
    notes(&operator, 1000);
    operator.ok("stagelog export site");
    let (auditor, (_server, url)) = (stranger_to(&operator), operator.host("site"));
    auditor.ok(&format!("stagelog verify {url} --trust key --since seen --keep seen"));
    assert!(!operator.requests().contains("objects"));

    let full = operator.inode("site/tile/entries/001");
    notes(&operator, 100);
    operator.expect("stagelog export site", 0, "1103 events (100 new)");
    assert!(operator.inode("site/tile/entries/001") == full && !operator.has("site/tile/entries/003.p"));
    auditor.expect(
        &format!("stagelog verify {url} --trust key --since seen --keep seen"),
        0,
        "the 100 events since",
    );
    let bundles: Vec<_> = operator
        .requests()
        .lines()
        .filter_map(|path| path.strip_prefix("/tile/entries/").map(str::to_owned))
        .collect();
    assert_eq!(bundles, ["000", "003", "004.p/79"]);

    notes(&operator, 1);
    operator.ok("stagelog export site");
    operator.damage("site/tile/entries/004.p/80");
    auditor.expect(
        &format!("cp seen kept; stagelog verify {url} --trust key --since seen --keep seen"),
        4,
        "event 1103",
    );
    assert_eq!(auditor.read("seen"), auditor.read("kept"));
}

#[test]
fn an_import_needs_the_files_of_the_latest_folder_and_not_those_of_an_older_one() {
    let operator = Sandbox::new();
    for content in ["older", "latest"] {
        operator.ok(&format!(
            "stagelog record make --out made -- sh -c 'mkdir -p made; echo {content} > made/file'"
        ));
    }
    operator.ok("stagelog export ../site");

    let imported = operator.json("stagelog --ledger ../whole import ../site --json");
    assert_eq!(imported["absent"], 1);

    operator.ok("rm $(grep -rlx latest ../site/objects)");
    operator.expect("stagelog --ledger ../partial import ../site", 3, "is not in the store");
    operator.expect("stagelog --ledger ../partial import ../site", 3, "ask its owner");
    assert!(!operator.has("../partial"));
}

#[test]
fn a_rollback_a_fork_a_wrong_key_and_a_swapped_object_are_exit_4() {
    let operator = Sandbox::new();
    operator.ok(&format!("{SORT}; stagelog export ../rolled-back; stagelog key show > key"));
    let twin = operator.copy();
    notes(&twin, 5);
    twin.ok(&format!("stagelog export {}", operator.path("../forked").display()));
    notes(&operator, 2);
    operator.ok("stagelog export ../site; stagelog verify ../site --keep seen; stagelog key new --key ../other.pem > other");
    twin.expect(&format!("stagelog export {}", operator.path("../site").display()), 4, "does not extend");

    for command in ["verify", "replay --allow-commands --from", "report", "--ledger ../new import"] {
        let refuses = |what: &str, text| operator.expect(&format!("stagelog {command} {what}"), 4, text);
        refuses("../rolled-back --trust key --since seen", "rolled back: it had 5 events, and has 3");
        refuses("../forked --trust key --since seen", "has forked");
        refuses("../site --trust other", "not the key you trust");
    }
    operator.expect("stagelog verify ../rolled-back --keep seen", 4, "rolled back");
    assert_eq!(operator.ok("cat seen.conflict-* | grep -x '[0-9]' | sort"), "3\n8\n");

    operator.ok("for object in ../site/objects/*/*; do rm -f $object; printf 'c\\nd\\n' > $object; done");
    let (_server, url) = operator.host("../site");
    for source in ["../site", &url] {
        operator.expect(&format!("stagelog verify {source} --trust key --objects"), 4, "sort");
        operator.run(&format!("stagelog replay --from {source} --trust key")).exits(4);
        operator.run(&format!("stagelog --ledger ../new import {source} --trust key")).exits(4);
    }
    assert!(!operator.has("../new"));
}

#[test]
fn a_revoked_key_fails_the_full_audit_and_that_of_the_new_events() {
    let sandbox = keys::with_member("noor", "operator");
    sandbox.ok("stagelog key revoke noor; stagelog export site; stagelog checkpoint > seen");
    for (last_key_event, text) in [(2, "rotated or revoked"), (1, "")] {
        let forger = sandbox.copy();
        keys::append_behind_the_rules(&forger, last_key_event);
        forge::export(&forger, "site");
        for flags in ["", "--since seen"] {
            forger.expect(&format!("stagelog verify site --trust founder.key {flags}"), 4, text);
        }
    }
}

#[test]
fn no_file_of_an_export_can_be_changed_cut_or_dropped() {
    let sandbox = Sandbox::new();
    sandbox.ok(SORT);
    notes(&sandbox, 260);
    sandbox.ok("stagelog export whole");
    let files = sandbox.ok("cd whole; find . -type f");
    assert_eq!(files.lines().count(), 8);
    for (file, harm) in
        files.lines().flat_map(|file| ["rm", "truncate -s -1", "printf 0000 1<>"].map(|harm| (file, harm)))
    {
        sandbox.ok(&format!("rm -rf site; cp -R whole site; chmod -R u+w site; {harm} site/{file}"));
        let is_absent_object = harm == "rm" && file.contains("objects");
        sandbox.run("stagelog verify site --objects").exits(if is_absent_object { 3 } else { 4 });
    }
}

#[test]
fn without_its_objects_an_export_verifies_and_says_what_a_replay_lacks() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "{SORT}; stagelog key show > key; stagelog export site --objects none; stagelog verify site"
    ));
    assert!(!sandbox.has("site/objects"));
    sandbox.expect("stagelog replay --from site --trust key", 3, "names");
    sandbox.expect("stagelog export .stagelog", 2, "is no export");
    sandbox.expect("stagelog verify names", 2, "not a packed export");
}

#[test]
fn a_strangers_command_runs_only_when_allowed_and_the_verdict_travels_back() {
    let operator = Sandbox::new();
    let mark = operator.path("../ran").display().to_string();
    operator
        .ok(&format!("stagelog record a --out a -- sh -c 'touch a {mark}'; rm {mark}; stagelog export site"));
    let auditor = stranger_to(&operator);
    let replay = format!("stagelog replay --from {} --trust key", operator.path("site").display());
    auditor.expect(&format!("{replay} --dry-run --allow-commands"), 0, &format!("touch a {mark}"));
    auditor.expect(&replay, 3, "--allow-commands");
    auditor.expect(&format!("{replay} --dry-run"), 0, "someone else's key; pass --allow-commands");
    assert!(!operator.has("../ran"));

    auditor.ok(&format!("stagelog key new > mine; {replay} --allow-commands --verdicts verdicts"));
    let [key, verdicts] = ["mine", "verdicts"].map(|name| auditor.path(name).display().to_string());
    operator.expect(&format!("stagelog append --signed {verdicts}"), 4, "--role auditor");
    operator.ok(&format!("stagelog key add {key} --name noor --role auditor"));
    operator.run(&format!("sed s/identical/diverged/ {verdicts} | stagelog append --signed")).exits(4);
    operator.ok(&format!("stagelog append --signed {verdicts}; stagelog verify --objects"));
    operator.expect(&format!("stagelog append --signed {verdicts}"), 0, "appended 0 events");
    let listed = operator.json("stagelog reproductions --json")["reproductions"].take();
    let [one] = &listed.as_array().unwrap()[..] else { panic!("{listed}") };
    assert!(one["signer"] == "noor" && one["verdict"] == "identical" && one["latest"] == true, "{one}");
    assert!(one["hardware"].as_str().unwrap().contains(one["environment"]["cpu"]["model"].as_str().unwrap()));

    auditor.ok(&format!("stagelog init; {replay} --allow-commands; stagelog verify --objects"));
    auditor.expect("stagelog reproductions", 0, "a (event 2 of the ledger ");
}

#[test]
fn a_strangers_command_in_an_image_runs_with_no_network() {
    let stage = "[stage.a]\nimage = 'base'\nrun = 'echo /sys/class/net/* > a'\nout = 'a'";
    let Some((_image, operator)) = Base::with_pipeline(stage) else { return };
    assert!(operator.ok("stagelog run; stagelog export site; cat a").ends_with("\n/sys/class/net/lo\n"));
    let flags = format!("--from {} --trust key", operator.path("site").display());
    assert!(stranger_to(&operator).verdicts(&flags, 0).ends_with("a:identical"));
}

#[test]
fn go_checks_the_checkpoint_and_proofs_of_70000_events() {
    let sandbox = Sandbox::new();
    let has_go = sandbox.run("command -v go; test -d /usr/share/gocode/src/golang.org/x/mod/sumdb").code == 0;
    if !require("the packages golang-go and golang-golang-x-mod-dev", has_go) {
        return;
    }
    sandbox.ok("stagelog init > key");
    notes(&sandbox, 299);
    sandbox
        .ok(&format!("stagelog export site; cp site/checkpoint old; {SORT}; stagelog prove sorted -o proof"));
    notes(&sandbox, 69_698);
    sandbox.ok("stagelog export site; GO111MODULE=off GOPATH=/usr/share/gocode go build $ORACLES/tlog.go");
    assert_eq!(
        sandbox.ok("./tlog site key old proof"),
        "70000 entries extend 300, and event 301 is proved\n"
    );
    sandbox.damage("site/tile/entries/200");
    sandbox.expect("./tlog site key old proof", 1, "entry 51455 is not under the checkpoint");
}

#[test]
fn tesseras_log_verifies_and_extends_each_of_its_checkpoints() {
    let (Some(vectors), sandbox) = (shared("data/vectors/tessera-log"), Sandbox::new()) else { return };
    sandbox.ok(&format!("cp -R '{}'/* .; chmod -R u+w .", vectors.display()));
    let verify = "stagelog verify log --tiles-only --trust log.vkey";
    for size in 0..=15 {
        sandbox.expect(&format!("{verify} --since log/checkpoint.{size}"), 0, "tiles of 15 events");
    }
    sandbox.expect(
        &format!("cp log/checkpoint.9 log/checkpoint; {verify} --since log/checkpoint.10"),
        4,
        "does not extend",
    );
    sandbox.damage("log/tile/entries/000.p/9");
    sandbox.expect(verify, 4, "not those that the checkpoint signs");
}

#[test]
fn the_audit_of_new_events_follows_a_chain_back_and_so_refuses_a_copy_of_an_old_event() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("{SORT}; mkdir tile; stagelog verify ."));
    notes(&sandbox, 100);
    sandbox.ok("stagelog record spanning -- sh -c 'stagelog checkpoint > seen'; stagelog export site; stagelog verify site --since seen");
    let origin = sandbox.last("ledger.created")["origin"].take();
    for copied in [1..2, 2..3, 1..3] {
        let forger = sandbox.copy();
        let lines = sandbox.lines();
        let lines = [&lines[..], &lines[copied]].concat();
        forger.write(JOURNAL, lines.concat());
        forger.write(
            ".stagelog/checkpoint",
            forge::checkpoint(origin.as_str().unwrap(), &lines, &sandbox.key()),
        );
        forge::export(&forger, "site");
        forger.expect("stagelog verify site --since seen", 4, "event 105");
    }
}

#[test]
fn a_slip_overwrites_nothing_and_publishes_no_key() {
    let sandbox = keys::with_member("noor", "operator,log");
    sandbox.ok(&format!("{SORT}; stagelog export old.zip; stagelog export old.zip; stagelog verify old.zip; python3 -m zipfile -c own.zip names"));
    for command in [
        "attest sort -o",
        "prove sorted -o",
        "report -o",
        "verify --junit",
        "verify --keep",
        "replay --verdicts",
    ] {
        sandbox.run(&format!("stagelog {command} ../noor.pem")).exits(2);
    }
    for place in ["export own.zip", "export .", "export a.tar.gz", "verify ''"] {
        sandbox.run(&format!("stagelog {place}")).exits(2);
    }
    sandbox.expect(
        "stagelog --ledger ../other init; stagelog --ledger ../other export old.zip",
        4,
        "does not extend",
    );
    sandbox.ok("stagelog replay --verdicts both; stagelog replay --verdicts both");
    sandbox.expect("stagelog append --signed both", 0, "appended 2 events");

    sandbox.ok("cp ../noor.pem .; stagelog record count --out count -- sh -c 'wc noor.pem > count'");
    sandbox.expect("stagelog export site", 2, "the private key of noor");
    assert!(!sandbox.has("site/objects"));
}
