//! `init --from-dvc`. The expected files are those that `dvc repro` 3.68 writes from the same project.

use serde_json::json;

use crate::sandbox::Sandbox;

fn project() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("cp -r $TESTS/frozen/dvc/project/. .");
    sandbox
}

#[test]
fn a_ported_project_gives_the_files_that_dvc_gave() {
    let sandbox = project();
    let not_carried = sandbox.json("stagelog init --from-dvc --json")["not_carried"].take();
    assert_eq!(
        not_carried,
        json!([
            "stage flags: the options of out/flags: remote",
            "stage flags: ${options} became a flag for each key that it has now; add later keys yourself",
            "the top-level key `plots`",
        ])
    );
    sandbox.ok("stagelog run; diff -r out $TESTS/frozen/dvc/out");
    let runs = sandbox.json("stagelog runs train --sort score --json");
    assert_eq!(runs["runs"][3]["stage"], "train@4-0.5");

    sandbox.edit("params.yaml", "verbose: true", "verbose: false");
    let outcomes = sandbox.outcomes("", 0);
    assert_eq!(Vec::from_iter(outcomes.split(' ').filter(|one| one.ends_with(":ran"))), ["flags:ran"]);
    assert!(!sandbox.read("out/flags").contains("verbose") && outcomes.contains("kept:frozen"));
    sandbox.expect("stagelog init --from-dvc", 2, "there is a stagelog.toml already");
}

#[test]
fn a_file_that_dvc_would_refuse_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    sandbox.expect("stagelog init --from-dvc", 2, "dvc.yaml");
    sandbox.write("params.yaml", "rate: 1\n");
    for (text, refusal) in [
        ("stages: {}", "it has no stages"),
        ("stages: [", "it is not valid YAML"),
        ("stages:\n  a:\n    cmd: echo ${rat}", "did you mean `rate`?"),
        ("stages:\n  a:\n    outs: [o]", "stage a: `cmd` is missing"),
    ] {
        sandbox.write("dvc.yaml", text);
        sandbox.expect("stagelog init --from-dvc", 2, refusal);
    }
    assert_eq!(sandbox.ok("ls -A"), "dvc.yaml\nparams.yaml\n");
}
