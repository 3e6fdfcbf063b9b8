//! `replay --vary` names a cause only on evidence, and suggests only what it has seen to work.

use serde_json::{Value, json};

use crate::{
    causes::causes,
    sandbox::{Sandbox, has_python},
    turnstile::turnstile,
};

/// Records `script` as a stage that writes `o`, and returns its part of the report of `replay --vary`.
#[track_caller]
pub fn vary_script(sandbox: &Sandbox, script: &str, code: i32) -> Value {
    sandbox.write("stage.sh", script);
    sandbox.ok("mkdir -p d; stagelog record s --in stage.sh --in d --out o -- sh stage.sh");
    sandbox.run("stagelog replay s --vary --json").exits(code).json()["stages"][0].take()
}

/// Returns the factors in one of the report's lists of factors with reasons.
pub fn factors<'a>(report: &'a Value, list: &str) -> Vec<&'a str> {
    let entries = report["vary"][list].as_array().unwrap();
    entries.iter().map(|entry| entry["factor"].as_str().unwrap()).collect()
}

/// With `STAGELOG_LONG` set, this makes the 50 tries that the manual reports.
#[test]
fn a_coin_flip_is_randomness_and_nothing_else() {
    if !has_python() {
        return;
    }
    let tries = if std::env::var_os("STAGELOG_LONG").is_some() { 50 } else { 2 };
    let mut reruns = Vec::new();
    for _ in 0..tries {
        let report =
            vary_script(&Sandbox::new(), "python -c 'import random; print(random.random() < 0.5)' > o", 1);
        assert_eq!(causes(&report), ["randomness"], "{report:#}");
        // No factor can be cleared either, because the coin would hide its effect.
        assert_eq!(report["vary"]["no_effect"], json!([]), "{report:#}");
        reruns.push(report["vary"]["reruns"].as_u64().unwrap());
    }
    reruns.sort_unstable();
    println!("{tries} tries blamed only randomness, after these numbers of reruns: {reruns:?}");
}

#[test]
fn an_output_that_changes_once_and_for_all_blames_no_factor_and_no_seed() {
    let sandbox = Sandbox::new();
    let count = turnstile(&sandbox, "runs");
    // Without the counter, the stage gives what it gave at first, so the counter itself is not found to be a cause.
    let report = vary_script(&sandbox, &format!("runs=$({count}); echo $((${{runs:-0}} > 8)) > o"), 1);
    assert_eq!(causes(&report), ["randomness"], "{report:#}");
    let found = &report["vary"]["causes"][0];
    assert_eq!(found["pin_tried"], false, "{report:#}");
    assert!(found["pin"].as_str().unwrap().contains("state outside the project"), "{report:#}");
}

#[test]
fn an_effect_that_does_not_come_back_is_not_established() {
    let sandbox = Sandbox::new();
    let count = turnstile(&sandbox, "once");
    let script =
        format!(r#"if [ "$USER" = another-user ] && [ $({count}) = 1 ]; then echo b; else echo a; fi > o"#);
    let report = vary_script(&sandbox, &script, 1);
    assert_eq!(causes(&report), ["not-established"], "{report:#}");
    assert_eq!(factors(&report, "not_established"), ["user-name"]);

    sandbox.expect(
        "rm ../once.began; stagelog replay --vary",
        1,
        "not established: as a user named another-user",
    );
}

#[test]
fn a_factor_that_acts_only_in_some_runs_is_blamed() {
    let sandbox = Sandbox::new();
    let count = turnstile(&sandbox, "runs");
    // Under the other name, every second run differs, starting with the first.
    let script = format!(r#"echo 0 > o; [ "$USER" = another-user ] || exit 0; echo $(($({count}) % 2)) > o"#);
    sandbox.write("stage.sh", script);
    sandbox.ok("stagelog record s --in stage.sh --out o -- sh stage.sh");
    let ended = sandbox.run("stagelog replay --vary --error-rate 0.05").exits(1);
    ended.says("user-name: as a user named another-user, o changes");
}

#[test]
fn the_error_rate_is_stated_and_sets_the_number_of_reruns() {
    let sandbox = Sandbox::new();
    let report = vary_script(&sandbox, "umask > o", 1);
    let vary = &report["vary"];
    assert_eq!((&vary["error_rate"], &vary["causes"][0]["confirming_reruns"]), (&json!(0.001), &json!(11)));

    sandbox
        .expect("stagelog replay --vary --error-rate 0.25", 1, "confirmed by 3 reruns")
        .says("a chance of at most 0.25 that an innocent factor is blamed");
    sandbox.expect("stagelog replay --vary --error-rate 0", 2, "above 0 and at most 0.5");
    sandbox.expect("stagelog replay --error-rate 0.01", 2, "--vary");
}

#[test]
fn where_the_clock_cannot_be_held_noise_is_not_called_randomness() {
    let sandbox = Sandbox::new();
    // The script fails under the tracer that holds the clock, and under no other.
    let script = "tracer=$(sed -n 's/TracerPid:.//p' /proc/self/status)
                  if grep -qs intercept /proc/$tracer/cmdline; then exit 1; fi; date +%N > o";
    let report = vary_script(&sandbox, script, 1);
    assert_eq!(causes(&report), ["not-established"], "{report:#}");
    assert!(factors(&report, "not_varied").contains(&"clock"), "{report:#}");
}

#[test]
fn a_program_that_can_learn_the_real_time_is_named() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record s --out o -- sh -c 'cat /proc/uptime > o'");
    let ended = sandbox
        .expect("stagelog replay --vary", 1, "cat reads /proc/uptime")
        .says("not established: between");
    assert!(!ended.stdout.contains("randomness:"), "{ended}");
}

#[test]
fn a_pin_is_suggested_only_if_it_works() {
    let pin_of = |script: &str| {
        let report = vary_script(&Sandbox::new(), script, 1);
        assert_eq!(causes(&report), ["clock"], "{report:#}");
        let found = &report["vary"]["causes"][0];
        (found["pin"].as_str().unwrap().contains("SOURCE_DATE_EPOCH"), found["pin_tried"] == true)
    };
    assert_eq!(pin_of("echo ${SOURCE_DATE_EPOCH:-$(date +%s)} > o"), (true, true));
    assert_eq!(pin_of("date +%s > o"), (false, false));
}

/// Returns the line after `label` in the report on a pipeline, which must have one cause.
#[track_caller]
fn suggested(sandbox: &Sandbox, label: &str) -> String {
    let ended = sandbox.run("stagelog run; stagelog replay --vary").exits(1);
    let lines: Vec<_> = ended.stdout.lines().filter_map(|line| line.trim().strip_prefix(label)).collect();
    assert_eq!(lines.len(), 1, "{ended}");
    format!("{}\n", lines[0])
}

#[test]
fn a_suggested_pin_works_as_pasted() {
    let sandbox = Sandbox::with_pipeline("[stage.s]\nrun = 'date -d @0 +%H > o'\nout = 'o'\n");
    sandbox.append("stagelog.toml", &suggested(&sandbox, "pin it: "));
    sandbox.ok("stagelog run; stagelog replay --vary");
}

#[test]
fn a_suggested_contract_works_as_pasted_and_hides_only_the_times() {
    let sandbox = Sandbox::with_pipeline("[stage.s]\nrun = 'sh stage.sh'\nin = 'stage.sh'\nout = 'o.json'\n");
    let json =
        r#"{"a \"b\"": %s%N, "pair": [0.91, %s], "steps": [{"at": %s, "loss": 2}, {"at": %s, "loss": 1}]}"#;
    sandbox.write("stage.sh", format!("date +'{json}' > o.json"));
    let line = suggested(&sandbox, "or allow it: ");
    assert_eq!(line.trim_end(), r#"volatile = ["/a \"b\"", "/pair/1", "/steps/*/at"]"#);
    sandbox.append("stagelog.toml", &line);
    sandbox.ok("stagelog run; stagelog replay --vary");
}

#[test]
fn the_contract_of_one_output_among_several_is_toml_too() {
    let stage = "[stage.s]\nrun = 'echo 1 > a; date +[%s%N] > b.json'\n";
    let sandbox = Sandbox::with_pipeline(&format!("{stage}out = ['a', 'b.json']\n"));
    let line = suggested(&sandbox, "or allow it: ");
    assert!(line.starts_with(r#"out = [{ path = "b.json", volatile = ["/*"] }] # merge"#), "{line}");
    sandbox.write("stagelog.toml", format!("{stage}{}", line.replacen('[', "['a', ", 1)));
    sandbox.ok("stagelog run; stagelog replay");
}

#[test]
fn a_contract_under_which_the_replay_would_still_fail_is_not_suggested() {
    let sandbox = Sandbox::new();
    // The variable is not recorded, so every rerun has another score than the record.
    sandbox.write("stage.sh", r#"date +"{\"score\": ${SCORE:-1}, \"at\": %s}" > o.json"#);
    sandbox.ok("SCORE=2 stagelog record s --in stage.sh --out o.json -- sh stage.sh");
    let ended = sandbox.expect("stagelog replay --vary", 1, "clock: with a clock that is set back");
    assert!(!ended.stdout.contains("volatile"), "{ended}");
}
