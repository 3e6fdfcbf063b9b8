//! Witnesses, through our client and through bare HTTP.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::{PrivateKey, merkle};

use crate::{
    forge,
    http::{Answer, Server},
    sandbox::{Running, Sandbox, has_python, until},
};

const NOTE: &str = r#"echo '{"kind":"x.note","body":1}' | stagelog append"#;

/// Serves the log of `founder.key`. Gives `KEY@URL`, and leaves the key in `NAME.key`.
fn serve(sandbox: &Sandbox, name: &str) -> (Running, String) {
    let flags = format!("--key ../{name}.pem --name {name}");
    sandbox.ok(&format!("stagelog witness key {flags} > {name}.key; : > {name}.at"));
    let server = sandbox.start(&format!(
        "stagelog witness serve {flags} --log founder.key --state ../{name} --listen 127.0.0.1:0 > {name}.at"
    ));
    until("the witness", || sandbox.read(&format!("{name}.at")).ends_with('\n'));
    (server, sandbox.read(&format!("{name}.at")).trim().to_owned())
}

fn founded() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("stagelog init > founder.key; {NOTE}"));
    sandbox
}

#[test]
fn verify_demands_k_of_n_cosignatures() {
    let sandbox = founded();
    let [(_a, a), (_b, b), (stopped, c)] = ["a", "b", "c"].map(|name| serve(&sandbox, name));
    drop(stopped);
    let export = format!("stagelog export site --witness {a} --witness {b} --witness {c}");
    sandbox.expect(&export, 3, "witness c");
    sandbox.ok(&format!("{NOTE}; {export} --quorum 2"));

    let verify = "stagelog verify site --witness a.key --witness b.key --witness c.key";
    sandbox.expect(&format!("{verify} --quorum 2"), 0, "the cosignatures of a at ");
    sandbox.expect(verify, 4, "2 of your witnesses cosigned the checkpoint, and 3 must");
    sandbox.write("policy.toml", "[witnesses]\nkeys = ['a.key', 'b.key', 'c.key']\n");
    sandbox.expect("stagelog verify site --policy policy.toml", 4, "2 of your witnesses cosigned");
    sandbox.append("policy.toml", "quorum = 2");
    sandbox.expect("stagelog verify site --policy policy.toml", 0, "2 of the 3 witnesses have cosigned");
    sandbox.expect("stagelog verify site --witness a.key --witness a.key", 2, "given twice");
    if has_python() {
        sandbox.ok("python $ORACLES/cosignature.py site/checkpoint $(cat a.key)");
    }

    // The cosignature of an earlier checkpoint is put under a later one.
    sandbox.ok(&format!(
        "grep '— a ' site/checkpoint > old; {NOTE}; stagelog export site; cat old >> site/checkpoint"
    ));
    sandbox.expect("stagelog verify site --witness a.key", 4, "forged");
}

#[test]
fn a_fork_and_a_rollback_are_refused_after_a_restart_and_kept_as_evidence() {
    let sandbox = founded();
    let (twin, (first, at)) = (sandbox.copy(), serve(&sandbox, "a"));
    sandbox.ok(&format!("{NOTE}; stagelog witness ask --witness {at}; stagelog verify --witness a.key"));
    drop(first);
    let (_second, at) = serve(&sandbox, "a");

    let ask = format!("stagelog witness ask --witness {at}");
    for grow in ["true", NOTE, NOTE] {
        twin.expect(&format!("{grow}; {ask}"), 4, "a fork or a rollback");
    }
    let sizes = "-name '*.checkpoint' -path '*/*-*/*' -exec sed -n 2p {} ';' | sort | xargs";
    assert_eq!(twin.ok(&format!("find .stagelog/aside {sizes}")), "2 3 3 3 3 4\n");
    assert_eq!(sandbox.ok(&format!("find ../a {sizes}")), "3 3 3 4\n");
    sandbox.ok(&format!("{NOTE}; {ask}"));
}

#[test]
fn the_witness_answers_as_the_specification_says() {
    let sandbox = founded();
    sandbox.ok(&format!("{NOTE}; {NOTE}"));
    let ((_server, at), lines) = (serve(&sandbox, "a"), sandbox.lines());
    let origin = sandbox.last("ledger.created")["origin"].as_str().unwrap().to_owned();
    let post = |head: &str, checkpoint: String| {
        let url = format!("{}/add-checkpoint", at.split_once('@').unwrap().1);
        let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
        let response = client.post(url).body(format!("{head}\n\n{checkpoint}")).send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    };
    let of = |size: usize| forge::checkpoint(&origin, &lines[..size], &sandbox.key());
    let proof = merkle::prove_consistency(&forge::tree(&lines), 2, 4).unwrap();
    let proof: String =
        proof.iter().map(|hash| format!("\n{}", BASE64_STANDARD.encode(hash.as_bytes()))).collect();

    assert_eq!(post("old 0", forge::checkpoint("other", &lines, &sandbox.key())).0, 404);
    assert_eq!(post("old 0", forge::checkpoint(&origin, &lines, &PrivateKey::from_seed([1; 32]))).0, 403);
    assert_eq!([post("old 3", of(2)).0, post("old 00", of(2)).0, post("old 0", "text".into()).0], [400; 3]);
    assert_eq!(post(&format!("old 0{proof}"), of(2)).0, 422);
    assert!(post("old 0", of(2)).1.starts_with("— a "));
    assert_eq!(post("old 0", of(4)), (409, "2\n".to_owned()));
    assert_eq!([post("old 2", of(4)).0, post(&format!("old 2{proof}"), of(3)).0], [422; 2]);
    assert_eq!([post(&format!("old 2{proof}"), of(4)).0, post("old 4", of(4)).0], [200; 2]);
}

#[test]
fn a_witness_that_takes_no_extension_lines_is_explained_and_a_quorum_does_without_it() {
    let sandbox = founded();
    let strict = Server::serving("");
    let key = sandbox.ok("stagelog witness key --key ../strict.pem --name strict");
    let ask = format!("stagelog witness ask --witness {}@{}", key.trim(), strict.url);
    let refuse = || strict.with(|state| state.script.push_back(Answer::Head("400 Bad Request")));
    // Until the keys change, a checkpoint has only the three lines that every witness takes.
    assert_eq!(sandbox.read(".stagelog/checkpoint").split("\n\n").next().unwrap().lines().count(), 3);
    refuse();
    sandbox.expect(&ask, 3, "it answered 400");

    sandbox
        .ok("stagelog key new --key ../other.pem; stagelog key show --key ../other.pem > other.key; stagelog key add other.key --name other");
    refuse();
    sandbox.expect(&ask, 3, "a line `keys`").says("takes no extension lines");
    let (_server, ours) = serve(&sandbox, "a");
    refuse();
    sandbox.ok(&format!("{ask} --witness {ours} --quorum 1; stagelog verify --witness a.key"));
}
