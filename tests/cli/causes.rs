//! `replay --vary` on the stages of `tests/causes`: each planted cause is named, and no other.

use serde_json::{Value, json};

use crate::{
    parts,
    sandbox::{Sandbox, has_python, has_torch, until},
};

/// Records a stage after `setting`, and gives its part of the report.
fn vary(stage: &str, setting: &str, flags: &str, code: i32) -> Option<Value> {
    let sandbox = has_python().then(Sandbox::new)?;
    sandbox.ok(&format!(
        "cp $TESTS/causes/*.* .; sed -i \"s|TORCH|$TORCH|\" stagelog.toml; {setting} stagelog run {stage}"
    ));
    // In these stages, a value either always repeats or never does. So a loose rate saves reruns, and risks nothing.
    let report = sandbox
        .run(&format!("stagelog replay --vary --error-rate 0.25 --json {flags}"))
        .exits(code)
        .json()["stages"][0]
        .take();
    assert_eq!(
        sandbox.last("stage.replayed")["causes"].as_array().map_or(0, Vec::len),
        causes(&report).len()
    );
    sandbox.ok("stagelog verify; test -z \"$(ls -A ../tmp)\"");
    Some(report)
}

pub fn causes(report: &Value) -> Vec<&str> {
    report["vary"]["causes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|cause| cause["cause"].as_str().unwrap())
        .collect()
}

/// The stage must have this cause alone, with `advice` in its pin or its change of contract.
#[track_caller]
fn planted(stage: &str, cause: &str, advice: &str) {
    let Some(report) = vary(stage, "", "", 1) else { return };
    assert_eq!(causes(&report), [cause], "{report:#}");
    let found = &report["vary"]["causes"][0];
    assert!(
        [&found["pin"], &found["contract"]]
            .iter()
            .any(|text| text.as_str().is_some_and(|text| text.contains(advice))),
        "{report:#}"
    );
}

#[track_caller]
fn sound(stage: &str) {
    let Some(report) = vary(stage, "", "", 0) else { return };
    assert_eq!((&report["verdict"], causes(&report)), (&json!("identical"), Vec::new()), "{report:#}");
    let count = |list: &str| report["vary"][list].as_array().unwrap().len();
    assert_eq!(count("no_effect") + count("pinned") + count("not_varied"), 14, "{report:#}");
    assert_eq!(count("not_established"), 0, "{report:#}");
    assert!(count("not_varied") <= 2, "{report:#}");
}

fn has_locales() -> bool {
    parts::require("the sources of locales", std::path::Path::new("/usr/share/i18n/locales/de_DE").exists())
}

#[test]
fn an_unseeded_generator() {
    planted("generator", "randomness", "seed every generator");
}

#[test]
fn a_torch_sum_that_depends_on_threads() {
    // As on a host with four cores.
    let four = "OMP_NUM_THREADS=4 MKL_DYNAMIC=FALSE";
    let Some(report) = has_torch().then(|| vary("torch-sum", four, "--threads 1", 1)).flatten() else {
        return;
    };
    // torch picks its kernels by the processor too, and those add in another order.
    assert!(matches!(causes(&report)[..], ["threads"] | ["threads", "instruction-set"]), "{report:#}");
    assert_eq!(
        report["vary"]["causes"][0]["evidence"],
        "with 4 threads, sum.pt changes, and is then as recorded"
    );
    assert_eq!(report["vary"]["causes"][0]["exact"], json!({"outcome": "agrees"}), "{report:#}");
    assert_eq!(report["outputs"][0]["details"][0]["place"], "total");
    assert!(
        report["environment"]
            .as_array()
            .unwrap()
            .contains(&json!({"name": "$OMP_NUM_THREADS", "recorded": "4", "present": "1"}))
    );
}

#[test]
fn set_order() {
    planted("set-order", "hash-seed", "PYTHONHASHSEED");
}

#[test]
fn a_gzip_time() {
    planted("gzip-time", "clock", r#"compare = "content""#);
}

#[test]
fn a_locale_sort() {
    if has_locales() {
        planted("locale-sort", "locale", "LC_ALL");
    }
}

#[test]
fn a_locale_that_this_host_lacks_is_built_and_restores_the_record() {
    let setting = "localedef -f UTF-8 -i en_GB $SANDBOX/en_GB.UTF-8; LOCPATH=$SANDBOX LANG=en_GB.UTF-8";
    if !has_locales() {
        return;
    }
    let Some(report) = vary("locale-sort", setting, "", 1) else { return };
    assert_eq!(causes(&report), ["locale"], "{report:#}");
    // Unless the host has it after all.
    assert!(
        report["verdict"] == "identical"
            || report["vary"]["causes"][0]["evidence"].as_str().unwrap().ends_with("as recorded")
    );
}

#[test]
fn an_embedded_path() {
    planted("embedded-path", "folder-path", r#"volatile = ["/data"]"#);
}

#[test]
fn an_undeclared_import_and_its_own() {
    planted("undeclared-import", "undeclared-input", r#"add "helper.py", "scale.py" to"#);
}

#[test]
fn an_import_that_fails_in_silence() {
    planted("optional-import", "undeclared-input", r#"add "scale.py" to"#);
}

#[test]
fn a_single_ulp_in_a_million_weights() {
    let Some(report) = vary("one-ulp", "OMP_NUM_THREADS=1", "--threads 2", 1) else { return };
    assert_eq!(
        (causes(&report), &report["vary"]["causes"][0]["contract"]),
        (vec!["threads"], &json!("compare = { ulp = 1 }"))
    );
    let [found] = &report["outputs"][0]["details"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!((&found["place"], &found["index"]), (&json!("weight"), &json!([123, 456])));
    let distance = &found["distance"];
    assert_eq!(
        json!([distance["differing"], distance["total"], distance["max_ulp"]]),
        json!([1, 1_000_000, 1.0])
    );
}

#[test]
fn a_local_time() {
    planted("local-time", "time-zone", "TZ");
}

#[test]
fn modes_in_a_tar() {
    planted("tar-modes", "umask", r#"umask = "022""#);
}

#[test]
fn times_in_a_tar() {
    planted("tar-times", "file-time", "tar --mtime");
}

#[test]
fn a_timestamp_in_json() {
    planted("timestamp", "clock", r#"volatile = ["/at"]"#);
}

#[test]
fn a_throughput_is_the_work_of_the_clock() {
    planted("trainer", "clock", r#"volatile = ["/samples_per_second"]"#);
}

#[test]
fn a_throughput_is_the_work_of_the_clock_however_often_that_is_read() {
    planted("threaded-timing", "clock", r#"volatile = ["/rate"]"#);
}

#[test]
fn a_result_that_comes_from_the_clock_is_not_to_be_hidden() {
    for stage in ["time-seeded", "time-limited"] {
        let Some(report) = vary(stage, "", "", 1) else { return };
        assert_eq!(causes(&report), ["clock"], "{report:#}");
        assert_eq!(report["vary"]["causes"][0]["contract"], Value::Null, "{report:#}");
    }
}

#[test]
fn a_random_result_whose_name_ends_in_time_is_not_to_be_hidden() {
    let Some(report) = vary("queue", "", "", 1) else { return };
    assert_eq!(causes(&report), ["clock", "randomness"], "{report:#}");
    let found = &report["vary"]["causes"];
    assert_eq!(found[0]["contract"], r#"volatile = ["/made"]"#);
    assert_eq!(found[1]["contract"], Value::Null);
    assert!(found[1]["difference"].as_str().unwrap().starts_with("/wait_time"), "{report:#}");
    assert_eq!(report.to_string().matches("volatile = ").count(), 1, "{report:#}");
}

#[test]
fn a_product_that_depends_on_vector_instructions() {
    let has_fma = std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|info| info.contains(" fma "));
    parts::require("a processor with FMA", has_fma)
        .then(|| planted("kernels", "instruction-set", "deterministic = true"));
}

#[test]
fn a_seeded_generator_is_sound() {
    sound("seeded");
}

#[test]
fn a_sort_in_the_c_locale_is_sound() {
    sound("plain-sort");
}

#[test]
fn a_tidy_archive_is_sound() {
    sound("tidy-tar");
}

#[test]
fn a_stage_that_sleeps_and_waits_is_sound() {
    sound("patient");
}

#[test]
fn the_preset_cures_four_causes_at_once() {
    sound("preset");
}

#[test]
fn the_preset_does_not_hide_an_unseeded_generator() {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "stagelog record a --deterministic --env TZ=Asia/Tokyo --out o -- sh -c 'od -N16 /dev/urandom > o'",
    );
    assert_eq!(sandbox.last("stage.started")["spec"]["variables"]["TZ"], "Asia/Tokyo");
    sandbox.expect("stagelog replay --vary", 1, "randomness: between two runs with nothing changed");
}

#[test]
fn what_no_experiment_explains_is_said_so_beside_the_packages_that_differ() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    let install = |version: &str| {
        sandbox.ok(&format!("cd .venv/lib/*/site-packages; rm -rf my_lib*; mkdir my_lib-{version}.dist-info; echo 'V = \"{version}\"' > my_lib.py"))
    };
    sandbox.ok("python -m venv --without-pip .venv");
    install("1.0");
    sandbox.ok(r#"stagelog record a --deterministic --out o -- .venv/bin/python -Bc 'import my_lib; open("o", "w").write(my_lib.V)'"#);
    install("2.0");
    let report = sandbox.run("stagelog replay --vary --json").exits(1).json()["stages"][0].take();
    assert_eq!(
        report["environment"],
        json!([{"name": "package my-lib", "recorded": "1.0", "present": "2.0"}])
    );
    assert_eq!((causes(&report), &report["vary"]["unexplained"]), (Vec::new(), &json!(true)));
    sandbox.expect("stagelog replay", 1, "package my-lib   1.0        2.0");
}

#[test]
fn built_in_stages_are_steady_on_every_backend() {
    let Some(sandbox) = has_torch().then(Sandbox::with_pump_data) else { return };
    let report = sandbox.json("stagelog run >&2; stagelog replay features --vary --json");
    assert_eq!(report["stages"][0]["vary"]["no_effect"], json!(["threads", "folder-path", "device"]));
}

#[test]
fn an_interrupted_vary_signs_only_the_verdicts_that_it_has_reached_and_does_not_pass() {
    let sandbox = Sandbox::new();
    sandbox.write("in", "1");
    // The control pins the hash seed, so the experiments never end by themselves.
    sandbox.write("first.sh", "cp in a; test -z \"$PYTHONHASHSEED\" || tail -f /dev/null");
    sandbox.ok("stagelog record first --in in --out a -- sh first.sh");
    sandbox.ok("stagelog record second --in in --out b -- cp in b");
    let running = sandbox.start("stagelog replay --vary --jobs 1 2> ../progress");
    until("the first experiment", || {
        sandbox.has("../progress")
            && sandbox.read("../progress").contains("note: varying first: experiment 1")
    });
    running.signal(rustix::process::Signal::INT);
    running.wait().exits(3).says("identical      first").says("its experiments were interrupted");
    assert!(!sandbox.read("../progress").contains("other inputs"));

    let signed = sandbox.events("--kind stage.replayed");
    assert_eq!(signed.len(), 1);
    assert_eq!([&signed[0]["stage"], &signed[0]["body"]["verdict"]], ["first", "identical"]);

    // An interruption must not let the only stage pass, although its own rerun was identical.
    let running = sandbox.start("stagelog replay first --vary 2> ../again");
    until("the first experiment", || sandbox.has("../again") && sandbox.read("../again").contains("varying"));
    running.signal(rustix::process::Signal::INT);
    running.wait().exits(3);
}
