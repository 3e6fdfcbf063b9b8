//! Stages with a `matrix`, and the stages that follow or gather their points.

use crate::{preflight::on_two_cards, sandbox::Sandbox};

const PIPELINE: &str = r#"
[stage.train]
matrix = { depth = "params.yaml:depths", seed = [0, 1] }
run = "echo {{depth}} {{seed}} > models/{{@}}"
out = "models/{{@}}"

[stage.test]
matrix = "train"
run = "rev models/{{@}} > tests/{{@}}"
in = "models/{{@}}"
out = "tests/{{@}}"

[stage.gather]
run = "cat tests/* > all"
in = { stage = "test" }
out = "all"
"#;

fn ran(outcomes: &str) -> Vec<&str> {
    outcomes.split(' ').filter_map(|outcome| outcome.strip_suffix(":ran")).collect()
}

#[test]
fn a_new_point_runs_alone_and_is_gathered() {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.write("params.yaml", "depths: [2]\n");
    assert_eq!(sandbox.ok("stagelog graph"), "train (2 points)\n└─ test (2 points)\n   └─ gather\n");
    assert!(sandbox.ok("stagelog graph --points --mermaid").contains("n0 --> n2"));
    assert!(!sandbox.has(".stagelog"));
    assert_eq!(sandbox.outcomes("train", 0), "train@2-0:ran train@2-1:ran");
    assert_eq!(ran(&sandbox.outcomes("", 0)), ["test@2-0", "test@2-1", "gather"]);

    sandbox.write("params.yaml", "depths: [2, 4]\n");
    assert_eq!(ran(&sandbox.outcomes("", 0)), ["train@4-0", "train@4-1", "test@4-0", "test@4-1", "gather"]);
    assert_eq!(sandbox.read("all"), "0 2\n1 2\n0 4\n1 4\n");
    assert_eq!(sandbox.verdicts("gather test@4-1", 0), "gather:identical test@4-1:identical");

    assert_eq!(sandbox.outcomes("train --set depth=8 --set seed=0", 0), "train@8-0:ran");
    assert_eq!(ran(&sandbox.outcomes("", 0)), [""; 0]);
}

#[test]
fn points_run_side_by_side_only_as_far_as_their_needs_allow() {
    // Each point waits for the other.
    let sandbox = Sandbox::with_pipeline(
        r#"[stage.a]
        matrix.n = [1, 2]
        run = "touch ../{{n}}; until test -e ../1 -a -e ../2; do sleep 0.02; done"
        cpus = 0.5
        timeout = 30"#,
    );
    assert_eq!(sandbox.outcomes("", 0), "a@1:ran a@2:ran");

    // Each point fails if the other is at work.
    sandbox.write(
        "stagelog.toml",
        r#"stage.b = { matrix.n = [1, 2], run = "mkdir ../busy; sleep 0.2; rmdir ../busy", cpus = 0.5, memory = "900 TiB" }"#,
    );
    assert_eq!(sandbox.outcomes("", 0), "b@1:ran b@2:ran");
}

#[test]
fn each_point_gets_a_card_of_its_own() {
    let sandbox = Sandbox::with_pipeline(
        r#"[stage.a]
        matrix.n = [1, 2]
        run = "touch ../card-$CUDA_VISIBLE_DEVICES ../{{n}}; until test -e ../1 -a -e ../2; do sleep 0.02; done"
        gpus = 1
        timeout = 30"#,
    );
    let cards = on_two_cards(&sandbox);
    assert_eq!(sandbox.ok(&format!("{cards} stagelog run > /dev/null; ls ../card-* | wc -l")), "2\n");
}

#[test]
fn a_failed_point_stops_only_what_needs_it() {
    let sandbox = Sandbox::with_pipeline(&PIPELINE.replace("\"echo", "\"test {{seed}} = 0; echo"));
    sandbox.write("params.yaml", "depths: [2]\n");
    assert_eq!(
        sandbox.outcomes("", 1),
        "train@2-0:ran train@2-1:failed test@2-0:ran test@2-1:blocked gather:blocked"
    );
}

#[test]
fn what_a_former_point_has_left_is_named() {
    let sandbox =
        Sandbox::with_pipeline("stage.s = { matrix.n = [1], run = 'touch o{{n}}', out = 'o{{n}}' }");
    sandbox.expect("stagelog run --set 'n=[16]'; stagelog run", 0, "no longer has have left o16");
    assert!(!sandbox.run("rm o16; stagelog run").exits(0).stderr.contains("warning"));
}
