//! The crate as another program uses it.

use stagelog::{AuditErrorKind, Auditor};

use crate::sandbox::{JOURNAL, Sandbox};

#[test]
fn an_auditor_reads_a_folder_or_an_export_and_refuses_what_verify_does() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init > founder.key; cp -a .stagelog ../early; stagelog init --ledger ../other --key ../other.pem
        stagelog record a --out a -- sh -c 'echo 1 > a'; stagelog export site.zip");
    let auditor = Auditor::trusting(&sandbox.read("founder.key").trim().parse().unwrap());
    let place = |name: &str| sandbox.path(name).display().to_string();
    let refusal = |auditor: &Auditor, name| auditor.verify(&place(name)).err().expect("it is refused").kind();

    for name in [".", "site.zip"] {
        let mut kinds = Vec::new();
        let ledger =
            auditor.verify_each(&place(name), |logged| kinds.push(logged.event().kind.clone())).unwrap();
        assert_eq!((ledger.events(), kinds.join(" ")), (3, sandbox.kinds("")));
        let output = ledger.stages()[0].success.as_ref().unwrap().finished.outputs[0].object();
        assert_eq!(std::io::read_to_string(ledger.open(&output).unwrap()).unwrap(), "1\n");
        assert_eq!(
            refusal(&auditor.clone().since(ledger.checkpoint().clone()), "../early"),
            AuditErrorKind::Damaged
        );
    }
    assert_eq!(refusal(&auditor, "../other"), AuditErrorKind::Damaged);
    assert_eq!(refusal(&auditor, "nowhere"), AuditErrorKind::BadInput);
    sandbox.ok("rm -r .stagelog/objects/*");
    assert!(
        auditor.verify(&place(".")).is_ok() && auditor.clone().with_objects().verify(&place(".")).is_err()
    );
    sandbox.edit(JOURNAL, "echo 1", "echo 2");
    assert_eq!(refusal(&auditor, "."), AuditErrorKind::Damaged);
}
