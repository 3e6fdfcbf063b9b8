//! `examples/training`, with the real PyTorch.

use crate::sandbox::{Sandbox, has_torch};

const TORCH: &str = "export PATH=$TORCH:$PATH;";

#[test]
fn the_example_trains_here_and_on_a_far_host_and_both_replay() {
    if !has_torch() {
        return;
    }
    let near = Sandbox::with_example("training");
    near.ok(&format!("{TORCH} stagelog run --backend torch; stagelog verify --objects --strict"));
    assert_eq!(near.read_json("prepared/summary.json")["all_primary_eligible"], true);
    for (series, scores) in near.read_json("results/scores.json").as_object().unwrap() {
        // Chance is one in 16.
        assert!(scores["unseen"].as_f64() > Some(0.5), "{series}: {scores}");
    }
    let replay = near.run("stagelog replay --json").exits(0);
    assert!(replay.json()["stages"][9]["steps"]["checked"].as_u64() > Some(0), "{replay}");
    let verdicts = replay.stages("verdict");
    assert_eq!(verdicts.matches(":identical").count(), 10, "{verdicts}");

    let far = Sandbox::new();
    near.ok(&format!(
        "stagelog key show > sender.key; cp -R handoff handoff.sig data sender.key '{}'",
        far.path(".").display()
    ));
    far.ok(&format!(
        "{TORCH} stagelog handoff receive handoff --trust sender.key
         stagelog record train --in data --out results -- python3 trainer/train.py handoff/manifest.json results
         diff -r results '{}'",
        near.path("results").display()
    ));
    assert_eq!(far.verdicts("", 0), "train:identical");
    for side in [near, far] {
        side.ok("stagelog schema --json > ../schemas; python $ORACLES/ledger.py .stagelog ../schemas \"$(stagelog key show)\"");
    }
}
