//! `verify --policy`, `report --policy` and `attest --bom`.

use ledger_schema::{Body, Chain, Digest, Draft, Entry, PrivateKey};
use serde_json::json;

use crate::{
    forge,
    sandbox::{Sandbox, has_python},
};

const PIPELINE: &str = r#"
[stage.prepare]
run = "sort raw.csv > table.csv"
in = "raw.csv"
out = "table.csv"

[stage.train]
run = "cat table.csv > model.bin; echo '{\"accuracy\": 0.9}' > scores.json"
in = "table.csv"
out = "model.bin"
metrics = "scores.json"
cache = true
"#;

/// The founder `ada` has run nothing yet. `bo` and `cy` are admitted too, and all three keys lie in `../audit`.
fn lab() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.ok("mkdir ../audit; echo 2 > raw.csv; stagelog init > ../audit/ada.key
        for name in bo cy; do
            stagelog key new --key ../$name.pem > ../audit/$name.key
            stagelog key add ../audit/$name.key --name $name --role operator,auditor,log
        done");
    sandbox
}

/// Verifies under a policy with these rules, which must end with `code` and say `words`.
fn judge(sandbox: &Sandbox, rules: &str, code: i32, words: &str) {
    let keys = "keys = { ada = 'ada.key', bo = 'bo.key', cy = 'cy.key' }";
    sandbox.write("../audit/policy.toml", format!("{keys}\n{rules}"));
    sandbox.expect("stagelog verify --policy ../audit/policy.toml", code, words);
}

#[test]
fn a_stage_that_the_wrong_admitted_key_signed_is_rejected_and_a_reuse_counts_as_its_original() {
    let sandbox = lab();
    let by_ada = "stage.train.signers = ['ada']";
    judge(&sandbox, by_ada, 4, "there is no such run in the ledger");
    sandbox.ok("stagelog run --key ../bo.pem; stagelog verify");
    judge(&sandbox, by_ada, 4, "is signed by bo");
    judge(&sandbox, "stage.'*'.signers = ['ada', 'bo']", 0, "prepare is signed by ada or bo");

    sandbox.ok("echo 3 > raw.csv; stagelog run");
    judge(&sandbox, by_ada, 0, "is signed by ada");
    assert!(sandbox.run("echo 2 > raw.csv; stagelog run --json").stages("outcome").ends_with("train:reused"));
    judge(&sandbox, by_ada, 4, "which it reuses, is signed by bo");

    // A run of ada's does not become another stage because bo reuses it under that name.
    let renamed = sandbox.copy();
    renamed.edit("stagelog.toml", "stage.train", "stage.final");
    renamed.write("bo.pem", sandbox.read("../bo.pem"));
    renamed.write(
        "policy.toml",
        format!("keys.ada = '{}'\nstage.final.signers = ['ada']", sandbox.read("../audit/ada.key").trim()),
    );
    renamed.ok("echo 3 > raw.csv; stagelog run --key bo.pem");
    renamed.expect("stagelog verify --policy policy.toml", 4, "is signed by ada as train, and the key");

    sandbox.ok("stagelog key revoke bo");
    judge(&sandbox, "stage.train.signers = ['bo']", 4, "whose key has been revoked");
    judge(&sandbox, "accept_revoked = true\nstage.train.signers = ['bo']", 0, "is signed by bo");
}

/// Has bo sign some lines of the journal anew, with `edit` made, and appends them. They keep their run's id.
fn append_as_bo(sandbox: &Sandbox, is_copied: impl Fn(&str) -> bool, edit: impl Fn(String) -> String) {
    let bo = PrivateKey::from_pem(&sandbox.read("../bo.pem")).unwrap();
    let lines = sandbox.lines();
    let head = forge::tree(&lines).head();
    let mut chain = None;
    let mut signed = String::new();
    for line in lines.into_iter().filter(|line| is_copied(line)) {
        let entry = Entry::parse(edit(line).trim_end().as_bytes()).unwrap();
        let event = entry.event();
        let body = Body::parse(&event.kind, event.body.get()).unwrap().unwrap();
        let draft = Draft::witnessed(&body).about(event.stage.clone().unwrap());
        let chain = chain
            .get_or_insert_with(|| Chain::new(event.ledger, event.run, [7; 16].into(), bo.public().id()));
        signed += &format!("{}\n", chain.link(draft, event.time, || head).unwrap().sign(&bo).line());
    }
    sandbox.write("../signed", signed);
    sandbox.ok("stagelog append --signed ../signed");
}

#[test]
fn a_run_does_not_become_someone_elses_by_taking_the_id_of_theirs() {
    let sandbox = lab();
    sandbox.ok(
        "stagelog record t --out m -- sh -c 'echo 1 > m'; stagelog replay t --allow-commands --key ../cy.pem",
    );
    let is_of_the_run = |line: &str| line.contains("stage.started") || line.contains("stage.finished");
    let [adas, bos] = ["1\n", "2\n"].map(|content| Digest::of(content).to_string());
    append_as_bo(&sandbox, is_of_the_run, |line| line.replace("echo 1", "echo 2").replace(&adas, &bos));

    judge(&sandbox, "stage.t.signers = ['ada']", 4, "is signed by bo");
    judge(&sandbox, "stage.t.replays = 1", 4, "0 keys did");
    let runs = sandbox.json("stagelog runs --json")["runs"].take();
    assert_eq!(
        json!([runs[0]["verdict"], runs[1]["verdict"], runs[1]["current"]]),
        json!(["identical", null, true])
    );
}

#[test]
fn a_divergence_counts_under_whatever_name_it_was_signed() {
    let sandbox = lab();
    sandbox.ok(
        "stagelog record t --out m -- sh -c 'echo 1 > m'; stagelog replay t --allow-commands --key ../cy.pem",
    );
    judge(&sandbox, "stage.t.replays = 1", 0, "1 key did");
    let diverge =
        |line: String| line.replace(r#""stage":"t""#, r#""stage":"other""#).replace("identical", "diverged");
    append_as_bo(&sandbox, |line| line.contains("stage.replayed"), diverge);
    judge(&sandbox, "stage.t.replays = 1", 4, "diverged");
}

#[test]
fn only_a_key_that_may_sign_a_stage_can_take_it_out_of_the_rules() {
    let sandbox = lab();
    let by_ada = "stage.'*'.signers = ['ada']";
    sandbox.ok("stagelog run; stagelog record b --key ../bo.pem -- true; stagelog retire b --key ../bo.pem");
    judge(&sandbox, by_ada, 4, "is signed by bo");
    sandbox.ok("stagelog retire b");
    judge(&sandbox, by_ada, 0, "train is signed by ada");

    // To drop a stage from its pipeline is to retire it too.
    let with_extra = format!("{PIPELINE}\n[stage.extra]\nrun = 'true'");
    for (dropper, code, words) in
        [("--key ../bo.pem", 4, "is signed by bo"), ("", 0, "train is signed by ada")]
    {
        sandbox.write("stagelog.toml", &with_extra);
        sandbox.ok("stagelog run extra --force --key ../bo.pem");
        sandbox.write("stagelog.toml", PIPELINE);
        sandbox.ok(&format!("stagelog run {dropper}"));
        judge(&sandbox, by_ada, code, words);
    }
}

#[test]
fn the_replays_of_two_judged_runs_of_one_stage_are_told_apart() {
    let sandbox = lab();
    // `train` still rests on the first run of `prepare`, so both runs of that stage are judged.
    sandbox.ok("stagelog run; stagelog replay prepare --key ../cy.pem --allow-commands
        echo 3 > raw.csv; stagelog run prepare");
    let runs = sandbox.events("--stage prepare --kind stage.finished");
    for (run, found) in runs.iter().zip(["1 key did: cy", "0 keys did"]) {
        let id = run["run"].as_str().unwrap();
        judge(&sandbox, "stage.prepare.replays = 1", 4, &format!("of run {id:.8}, {found}"));
    }
}

#[test]
fn only_replays_by_others_that_the_policy_names_count() {
    let sandbox = lab();
    let once = "stage.train.replays = 1";
    sandbox.ok("stagelog run --key ../bo.pem; stagelog replay --key ../bo.pem");
    judge(&sandbox, once, 4, "0 keys did; bo signed the run too");
    // A new key does not make its holder another person, even if the policy names it.
    sandbox.ok(
        "stagelog key rotate ../new.pem --key ../bo.pem; stagelog key show --key ../new.pem > ../audit/new.key
        stagelog replay --key ../new.pem --allow-commands",
    );
    sandbox.write("../audit/both.toml", format!("keys = {{ new = 'new.key' }}\n{once}"));
    sandbox.expect("stagelog verify --policy ../audit/both.toml", 4, "new signed the run too");

    sandbox.ok(
        "stagelog replay --key ../cy.pem --allow-commands; stagelog replay --key ../cy.pem --allow-commands",
    );
    judge(&sandbox, once, 0, "1 key did: cy");
    judge(&sandbox, "stage.train.replays = 2", 4, "1 key did: cy");
    judge(&sandbox, "stage.train = { replays = 1, replayers = ['ada'] }", 4, "cy is not among its replayers");

    // Another run needs replays of its own.
    sandbox.ok("stagelog run --force --key ../new.pem");
    judge(&sandbox, once, 4, "0 keys did");
    judge(&sandbox, "stage.train.signers = ['bo']", 0, "is signed by bo");

    // An admin cannot become the replayer by rotating the replayer's key.
    sandbox.ok("stagelog key new --key ../false.pem > false.key; stagelog key rotate false.key --of cy
        stagelog replay --key ../false.pem --allow-commands");
    judge(&sandbox, once, 4, "is not among its replayers");
}

#[test]
fn a_policy_can_ask_how_a_stage_was_replayed_and_a_divergence_breaks_it() {
    let sandbox = lab();
    sandbox.ok("echo '[1]' > ~/outside; stagelog record s --out o.json --compare content -- sh -c 'cat ~/outside > o.json'
        echo '[ 1 ]' > ~/outside; stagelog replay s --key ../bo.pem --allow-commands");
    judge(&sandbox, "stage.s.replays = 1", 0, "1 key did: bo");
    judge(&sandbox, "stage.s = { replays = 1, sealed = true }", 4, "bo did not replay it sealed");
    judge(&sandbox, "stage.s = { replays = 1, weakest = 'identical' }", 4, "bo found it same-content");
    sandbox.ok("echo '[2]' > ~/outside; fails 1 stagelog replay s --key ../cy.pem --allow-commands");
    sandbox.ok("stagelog key revoke cy");
    judge(&sandbox, "stage.s.replays = 1", 4, "the replay by cy in event");
}

#[test]
fn a_file_must_come_from_stages_that_all_have_signers() {
    let sandbox = lab();
    sandbox.ok("stagelog run prepare --key ../cy.pem; stagelog run; cp model.bin delivered.bin");
    let file = "files.'delivered.bin' = 'train'\nstage.train.signers = ['ada']\n";
    judge(&sandbox, file, 4, "it rests on prepare, for which the policy names no signers");
    let whole = format!("{file}stage.prepare.signers = ['cy']");
    judge(&sandbox, &whole, 0, "wrote it, after 1 other run");

    // The rules go by the runs behind the file, and not by the latest ones.
    sandbox.ok("echo 3 > raw.csv; stagelog run --key ../bo.pem; stagelog export ../site");
    judge(&sandbox, &whole, 0, "prepare is signed by cy");
    let verified = sandbox.json("stagelog verify ../site --policy ../audit/policy.toml --json");
    assert_eq!(verified["policy"].as_array().unwrap().len(), 3);
    sandbox.ok("cp model.bin delivered.bin");
    judge(&sandbox, &whole, 4, "is signed by bo");
    sandbox.ok("echo more >> delivered.bin");
    judge(&sandbox, &whole, 4, "no such run wrote anything with its digest");

    sandbox.expect("stagelog report --policy ../audit/policy.toml", 4, "3 rules of the policy are broken");
    assert!(sandbox.read("report.html").contains("delivered.bin was made by train"));
}

#[test]
fn a_stage_that_has_left_the_pipeline_is_judged_while_another_rests_on_it() {
    let sandbox = lab();
    sandbox.ok("stagelog run prepare --key ../bo.pem");
    sandbox.write("stagelog.toml", &PIPELINE[PIPELINE.find("[stage.train]").unwrap()..]);
    sandbox.ok("stagelog run");
    judge(&sandbox, "stage.'*'.signers = ['ada']", 4, "is signed by bo");
}

#[test]
fn a_manifest_that_is_held_back_hides_no_run_from_the_rules() {
    let sandbox = lab();
    sandbox.ok("stagelog record rogue --key ../bo.pem --out data -- sh -c 'mkdir data; echo 1 > data/f'");
    let manifest = sandbox.last("stage.finished")["outputs"][0]["digest"].take();
    let manifest = manifest.as_str().unwrap();
    sandbox.ok("cp data/f copy; stagelog record fit --in copy --out model -- sh -c 'cat copy copy > model'
        stagelog retire rogue");
    let by_ada = "stage.'*'.signers = ['ada']";
    let with_file = format!("files.model = 'fit'\n{by_ada}");
    for rules in [by_ada, &with_file] {
        judge(&sandbox, rules, 4, "is signed by bo");
    }
    sandbox.ok(&format!("rm -f .stagelog/objects/{}/{}", &manifest[..2], &manifest[2..]));
    for rules in [by_ada, &with_file] {
        judge(&sandbox, rules, 4, "the store cannot list data, so what fit rests on is unknown");
    }
}

#[test]
fn a_policy_that_would_check_less_than_it_says_is_refused() {
    let sandbox = lab();
    for (rules, words) in [
        ("", "it has no rule"),
        ("stage.a.signer = ['ada']", "line 2: unknown field `signer`"),
        ("stage.a.signers = ['adda']", "did you mean `ada`?"),
        ("stage.a = {}", "has neither `signers` nor `replays`"),
        ("stage.a = { signers = ['ada'], sealed = true }", "but has no `replays`"),
        ("stage.a.replays = 4", "more keys than it names"),
        ("stage.a = { replays = 1, coverage = 10 }", "not above 0 and at most 1"),
        ("stage.a = { replays = 1, weakest = 'diverged' }", "no verdict of a whole replay"),
        ("witnesses.keys = []", "fewer keys than its quorum"),
        ("files.absent = 'a'", "absent is not there"),
    ] {
        judge(&sandbox, rules, 2, words);
    }
}

#[test]
fn cyclonedx_accepts_the_bill_of_a_model() {
    let Some(sandbox) = has_python().then(lab) else { return };
    sandbox.edit("stagelog.toml", "cat table.csv > model.bin;", "python -c 'print(1)' > model.bin;");
    // The run that is attested reuses the one that was replayed.
    sandbox.ok("stagelog run; stagelog replay; rm model.bin; stagelog run");
    sandbox.ok("stagelog attest train --bom bom.json --output envelope.json");
    sandbox
        .ok("python $ORACLES/bill.py bom.json; stagelog attest train --bom bom.json --output envelope.json");
    sandbox.ok("sed 's/SHA-256/SHA-257/' bom.json > bad.json; fails 1 python $ORACLES/bill.py bad.json");
    sandbox.expect("stagelog attest train --bom raw.csv", 2, "raw.csv");

    let bill = sandbox.read_json("bom.json");
    let model = &bill["metadata"]["component"];
    let digest = sandbox.ok("sha256sum model.bin | head -c 64");
    assert_eq!(model["components"][0]["hashes"][0]["content"], digest);
    assert_eq!(model["modelCard"]["quantitativeAnalysis"]["performanceMetrics"][0]["value"], "0.9");
    assert!(model["properties"].to_string().contains("identical, "));
    let listed = bill["components"].to_string();
    for part in [r#""name":"raw.csv""#, r#""name":"prepare""#, "pkg:pypi/numpy@"] {
        assert!(listed.contains(part), "{part}");
    }
}
