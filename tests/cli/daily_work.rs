//! Patterns, working folders, frozen stages, and what is said after the commonest slips.

use serde_json::json;

use crate::sandbox::Sandbox;

#[test]
fn a_pattern_follows_the_files_that_match_it_from_the_working_folder() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.a = { workdir = "work", run = "cat data/*.csv > all", in = "data/*.csv", out = "all" }"#,
    );
    let forecast = sandbox.json("stagelog run --dry-run --json");
    assert_eq!(forecast["stages"][0]["missing_inputs"], json!(["work/data/*.csv"]));
    sandbox.write("work/data/1.csv", "1\n");
    assert_eq!(sandbox.outcomes("", 0), "a:ran");
    sandbox.write("work/data/notes.txt", "");
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date");
    sandbox.write("work/data/2.csv", "2\n");
    sandbox.expect("stagelog status", 0, "input work/data/2.csv was added");
    assert_eq!(sandbox.outcomes("", 0), "a:ran");
    assert_eq!(sandbox.read("work/all"), "1\n2\n");
    assert_eq!(sandbox.verdicts("", 0), "a:identical");
    sandbox.ok("rm work/data/1.csv");
    assert_eq!(sandbox.outcomes("", 0), "a:ran");
}

#[test]
fn a_frozen_stage_keeps_its_outputs_until_it_is_forced_by_name() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.a = { run = "cp seed a", in = "seed", out = "a", frozen = true }
           stage.b = { run = "cp a b", in = "a", out = "b" }"#,
    );
    sandbox.ok("echo 1 > seed; stagelog run; echo 2 > seed");
    sandbox.expect("stagelog status a", 0, "frozen").says("input seed");
    assert_eq!(sandbox.outcomes("--force", 0), "a:frozen b:ran");
    sandbox.expect("rm a; stagelog run", 3, "run `stagelog restore a`");
    assert_eq!(sandbox.outcomes("--force a", 0), "a:ran");
    assert_eq!(sandbox.read("a"), "2\n");
}

#[test]
fn a_slip_gets_its_cause_and_its_cure() {
    let sandbox = Sandbox::with_pipeline(r#"stage.a = { run = "cp dta a", in = "dta", out = "a" }"#);
    sandbox.expect("stagelog run --dry-run", 0, "input dta is missing");
    sandbox.expect("stagelog repro", 2, "'run'");

    sandbox.ok("echo 1 > dta; stagelog run");
    sandbox.edit("stagelog.toml", "in =", "deterministic = true, in =");
    let reasons = sandbox.json("stagelog status --json")["stages"][0]["reasons"].take();
    assert!(
        reasons.as_array().unwrap().len() == 1 && reasons.to_string().contains("deterministic"),
        "{reasons}"
    );

    sandbox.expect("stagelog gc", 0, "which --keep-runs keeps");
    sandbox.expect("echo 2 > dta; stagelog run; stagelog gc --keep-runs 1", 0, "--keep-within alone keeps");

    sandbox.write("stagelog.toml", r#"stage.b = { run = "touch 1.png", out = "*.png" }"#);
    sandbox.expect("stagelog run", 2, "declare the folder that holds those files");
}
