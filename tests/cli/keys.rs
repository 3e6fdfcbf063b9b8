//! Several keys: admission, roles, rotation and revocation.

use ledger_schema::{Checkpoint, PrivateKey};

use crate::{
    forge,
    sandbox::{JOURNAL, Sandbox},
};

const NOTE: &str = r#"echo '{"kind":"x.note","body":1}' | stagelog append"#;

/// Has the founder's public key in `founder.key`, and that of `../NAME.pem` in `NAME.key`.
pub fn with_member(name: &str, roles: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "stagelog init > founder.key; stagelog key new --key ../{name}.pem > {name}.key
        stagelog key add {name}.key --name {name} --role {roles}"
    ));
    sandbox
}

/// Has the key `../noor.pem` sign one more event, and the founder the checkpoint over it.
pub fn append_behind_the_rules(sandbox: &Sandbox, last_key_event: u64) {
    let mut lines = sandbox.lines();
    let noor = PrivateKey::from_pem(&sandbox.read("../noor.pem")).unwrap();
    let elsewhere = sandbox.copy();
    elsewhere.ok(NOTE);
    let draft = ledger_schema::Draft::asserted("x.note", "2").unwrap();
    let model = ledger_schema::Entry::parse(elsewhere.lines().pop().unwrap().trim_end().as_bytes()).unwrap();
    let event = model.event();
    let mut chain = ledger_schema::Chain::new(event.ledger, event.run, event.chain, noor.public().id());
    let entry = chain.link(draft, event.time, || forge::tree(&lines).head()).unwrap().sign(&noor);
    lines.push(format!("{}\n", entry.line()));

    let origin = sandbox.last("ledger.created")["origin"].as_str().unwrap().to_owned();
    let note = Checkpoint { origin: origin.clone(), head: forge::tree(&lines).head() }.note(last_key_event);
    sandbox.write(JOURNAL, lines.concat());
    sandbox.write(".stagelog/checkpoint", note.unwrap().sign(&origin, &sandbox.key()).unwrap().to_string());
}

#[test]
fn a_key_counts_from_its_admission_to_its_revocation() {
    let sandbox = with_member("noor", "operator,log");
    sandbox.ok("stagelog key new --key ../other.pem");
    sandbox.expect(&format!("{NOTE} --key ../other.pem"), 4, "key add");
    sandbox
        .ok("stagelog record a --key ../noor.pem --out a -- touch a; stagelog key revoke noor --reason left");
    sandbox.expect(&format!("{NOTE} --key ../noor.pem"), 4, "revoked");
    sandbox.expect("stagelog key add noor.key", 2, "a key is admitted once");
    sandbox.expect("stagelog key list", 0, "noor: log, operator; from event 1 to 4");

    sandbox.expect("stagelog verify", 0, "only checked against itself");
    sandbox.ok("stagelog verify --trust founder.key");
    sandbox.expect("stagelog verify --trust noor.key", 4, "admitted later, which proves nothing");
    sandbox.expect("stagelog replay", 3, "--allow-commands");
}

#[test]
fn an_event_by_a_revoked_key_fails_even_under_a_sound_checkpoint() {
    let sandbox = with_member("noor", "operator");
    append_behind_the_rules(&sandbox, 1);
    sandbox.ok("stagelog verify . --trust founder.key; stagelog key revoke noor");
    append_behind_the_rules(&sandbox, 3);
    sandbox.expect("stagelog verify . --trust founder.key", 4, "which event 3 rotated or revoked");
    sandbox.expect("stagelog export site", 4, "event 4");
}

#[test]
fn each_role_does_its_own_work() {
    let sandbox = with_member("noor", "auditor");
    sandbox.ok("stagelog key new --key ../log.pem > log.key; stagelog key add log.key --role log");
    let noor = "--key ../noor.pem --log-key ../log.pem";
    sandbox.expect(&format!("{NOTE} --key ../noor.pem"), 4, "--log-key");
    sandbox.ok(&format!("{NOTE} {noor}"));
    sandbox.expect(&format!("stagelog record a {noor} -- touch ran"), 125, "operator");
    sandbox.expect(&format!("stagelog key revoke founder {noor}"), 4, "admin");
    sandbox.expect(&format!("{NOTE} --key ../log.pem"), 4, "operator");
    sandbox.expect("stagelog key revoke founder", 2, "the last key with the role admin");
    sandbox.expect("test ! -e ran; stagelog verify --trust founder.key", 0, "4 events");
}

#[test]
fn both_keys_sign_the_checkpoint_of_a_rotation_and_the_founders_stays_the_anchor() {
    let sandbox = with_member("noor", "operator");
    let signatures = || sandbox.read(".stagelog/checkpoint").matches('—').count();
    sandbox.ok("stagelog checkpoint > before; stagelog key rotate ../new.pem");
    assert_eq!(signatures(), 2);
    sandbox.expect(NOTE, 4, "rotated");
    sandbox.ok(&format!(
        "export STAGELOG_KEY=../new.pem; {NOTE}
        stagelog key new --key ../second.pem > second.key; stagelog key rotate second.key --of noor"
    ));
    assert_eq!(signatures(), 1);
    sandbox.ok("stagelog verify --trust founder.key --since before");
    sandbox
        .ok("rm -r .stagelog/checkpoint; stagelog repair --key ../new.pem; stagelog verify --since before");

    // Whoever has found the old key signs a checkpoint.
    let origin = sandbox.last("ledger.created")["origin"].take();
    let stolen = forge::checkpoint(origin.as_str().unwrap(), &sandbox.lines(), &sandbox.key());
    sandbox.write(".stagelog/checkpoint", stolen);
    sandbox.expect("stagelog verify . --trust founder.key", 4, "the checkpoint is not valid");
}

#[test]
fn an_admin_replaces_a_lost_log_key() {
    let sandbox = with_member("noor", "admin");
    sandbox.ok("rm -r ~/.config; stagelog key new --key ../new.pem > new.key");
    let rotate = "stagelog key rotate new.key --of founder --key ../noor.pem";
    sandbox.expect(rotate, 4, "--log-key");
    sandbox.expect(
        &format!("{rotate} --log-key ../new.pem; {NOTE} --key ../new.pem; stagelog verify"),
        0,
        "4 events",
    );
}

#[test]
fn your_earlier_keys_stages_are_yours_but_not_those_of_one_that_was_rotated_to_yours() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out a -- touch a");
    let stranger = sandbox.copy();
    sandbox.ok("stagelog key rotate ../new.pem; stagelog replay --key ../new.pem");
    stranger.ok("stagelog key new --key ../new.pem > new.key; stagelog key rotate new.key --of founder --log-key ../new.pem");
    stranger.expect("stagelog replay --key ../new.pem", 3, "someone else's key");
}

#[test]
fn a_rotation_spares_a_running_stage_and_can_be_repeated_after_a_crash() {
    let sandbox = Sandbox::new();
    let running =
        sandbox.start("stagelog record a -- sh -c 'touch began; until test -e end; do sleep 0.01; done'");
    sandbox.await_file("began");
    sandbox.expect("stagelog key rotate ../new.pem", 3, "the stage a is running");
    sandbox.write("end", "");
    running.wait().exits(0);

    sandbox.ok("cp .stagelog/checkpoint old; stagelog key rotate ../new.pem; mv old .stagelog/checkpoint; rm .stagelog/seal");
    sandbox.expect(NOTE, 4, "repeat that `stagelog key` command");
    sandbox.ok(&format!("stagelog key rotate ../new.pem; {NOTE} --key ../new.pem; stagelog verify"));
}

#[test]
fn a_rotation_that_is_repeated_after_an_interruption_prints_the_event_of_the_first() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init; cp .stagelog/checkpoint old; stagelog key new --key ../new.pem > new.key");
    let first = sandbox.json("stagelog key rotate ../new.pem --json");
    for words in ["../new.pem", "new.key --of founder --log-key ../new.pem"] {
        sandbox.ok("cp old .stagelog/checkpoint; rm .stagelog/seal");
        let again = sandbox.expect(&format!("stagelog key rotate {words} --json"), 0, "no event was added");
        assert_eq!(again.json(), first);
    }
    assert_eq!(sandbox.events("--kind key.rotated").len(), 1);
}
