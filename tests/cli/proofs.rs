//! What travels with one file: `prove` and `attest`.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::json;

use crate::{
    export::stranger_to,
    keys::with_member,
    sandbox::{Sandbox, has_python},
};

/// A second operator has made a folder, and the founder's key is rotated.
fn recorded() -> Sandbox {
    let sandbox = with_member("noor", "operator,log");
    sandbox.ok(
        "echo 1 > seed; stagelog record make --key ../noor.pem --out out -- sh -c 'mkdir out; cp seed out/a; echo 2 > out/b'
        stagelog key rotate ../new.pem",
    );
    sandbox
}

#[test]
fn a_proof_is_checked_offline_through_the_key_events() {
    let operator = recorded();
    let auditor = stranger_to(&operator);
    let proof = operator.ok("stagelog prove out/b");
    assert!(proof.len() < 16_000, "{}", proof.len());
    auditor.write("proof", proof.replace('\n', "\r\n"));
    let check = "stagelog prove file --check proof --trust";
    let ended =
        auditor.expect(&format!("echo 2 > file; {check} key"), 0, "the stage make wrote it, as out/b");
    ended.says("by noor").says("cannot rule out that a key was revoked");

    auditor.expect(&format!("stagelog key new > other; {check} other"), 4, "not the key you trust");
    auditor.expect(&format!("echo 3 > file; {check} key"), 4, "not the file that the proof is about");
    operator.expect("echo 3 > out/b; stagelog prove out/b", 1, "no stage has written");
}

#[test]
fn no_part_of_a_proof_can_be_changed() {
    let sandbox = recorded();
    let proof = sandbox.ok("stagelog prove out/b");
    let extra = proof.lines().nth(1).unwrap().strip_prefix("extra ").unwrap();
    let inside = String::from_utf8(BASE64_STANDARD.decode(extra).unwrap()).unwrap();
    let inner = [
        ("noor", "nour"),
        ("mkdir", "rmdir"),
        (r#"\"b\""#, r#"\"c\""#),
        (r#""started":2"#, r#""started":1"#),
        (r#""1":{"#, r#""9":{"#),
    ];
    let inner =
        inner.map(|(old, new)| proof.replace(extra, &BASE64_STANDARD.encode(inside.replace(old, new))));
    let outer = [("index 3", "index 2"), ("\n5\n", "\n6\n"), ("keys 4", "keys 1")]
        .map(|(old, new)| proof.replace(old, new));
    let hash = proof.lines().nth(3).unwrap();
    for forged in
        inner.into_iter().chain(outer).chain([proof.replace(hash, &BASE64_STANDARD.encode([0; 32]))])
    {
        assert_ne!(forged, proof);
        sandbox.write("proof", forged);
        sandbox.run("stagelog prove out/b --check proof --trust founder.key").exits(4);
    }
}

#[test]
fn securesystemslib_and_in_toto_accept_an_attestation() {
    let Some(sandbox) = has_python().then(recorded) else { return };
    sandbox.expect("stagelog attest make", 4, "does not count");
    sandbox.ok(
        "export STAGELOG_KEY=../noor.pem; stagelog attest make -o envelope; stagelog attest make -o envelope
        stagelog key show --pem > noor.pub",
    );
    let statement = sandbox.json("python $ORACLES/attestation.py envelope noor.pub");
    let file = |name: &str| json!({ "name": name, "digest": { "sha256": sandbox.ok(&format!("sha256sum {name}"))[..64] } });
    assert_eq!(statement["subject"], json!([file("out/a"), file("out/b")]));
    assert_eq!(statement["predicate"]["buildDefinition"]["resolvedDependencies"], json!([file("seed")]));

    sandbox.expect(
        "stagelog key show --pem > old.pub; python $ORACLES/attestation.py envelope old.pub",
        1,
        "VerificationError",
    );
    sandbox.expect("stagelog attest mkae", 2, "make");
}
