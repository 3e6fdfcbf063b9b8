//! `replay --vary` on what no variable reaches: the clock, listings, file times, the host, the user and the cores.

use serde_json::Value;

use crate::{
    cause_evidence::{factors, vary_script},
    causes::causes,
    parts,
    sandbox::Sandbox,
};

/// Returns a sandbox with a few files in the folder `d`, which were made in no order.
fn with_files() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir d; for name in c a e b d; do echo $name > d/$name; done");
    sandbox
}

/// A script must have this cause alone.
#[track_caller]
fn has_only_cause(script: &str, cause: &str) -> Value {
    let report = vary_script(&with_files(), script, 1);
    assert_eq!(causes(&report), [cause], "{report:#}");
    report
}

#[test]
fn a_date_is_the_clock_on_the_day_of_the_record() {
    let report = has_only_cause("date +%F > o", "clock");
    assert!(factors(&report, "not_varied").contains(&"time-zone"), "{report:#}");
}

#[test]
fn a_date_is_the_clock_and_not_the_time_zone_a_day_later() {
    let sandbox = Sandbox::new();
    // The variable is not recorded, so only the record has yesterday's date.
    sandbox.ok(r#"DAY=yesterday stagelog record s --out o -- sh -c 'date -d "${DAY:-today}" +%F > o'"#);
    let report = sandbox.run("stagelog replay --vary --json").exits(1).json()["stages"][0].take();
    assert_eq!(report["verdict"], "diverged");
    assert_eq!(causes(&report), ["clock"], "{report:#}");
}

#[test]
fn a_time_that_looks_like_none_is_the_clock() {
    has_only_cause("date +%N | sha256sum > o", "clock");
}

#[test]
fn a_duration_in_whole_seconds_is_the_clock() {
    has_only_cause("start=$(date +%s); echo $(($(date +%s) - start)) > o", "clock");
}

#[test]
fn a_random_value_that_looks_like_a_time_is_not_the_clock() {
    let script = r#"echo "{\"created\": $(shuf -i 1700000000-1701000000 -n 1)}" > o"#;
    let report = has_only_cause(script, "randomness");
    assert!(!report.to_string().contains("volatile"), "{report:#}");
}

#[test]
fn the_order_of_a_listing() {
    has_only_cause("find d -type f > o", "listing-order");
}

#[test]
fn a_sorted_listing_is_sound() {
    let report = vary_script(&with_files(), "find d -type f | LC_ALL=C sort > o", 0);
    let cleared = report["vary"]["no_effect"].as_array().unwrap();
    for factor in ["clock", "listing-order", "file-time", "host-name", "user-name", "cpu-count"] {
        assert!(cleared.contains(&factor.into()), "{report:#}");
    }
}

#[test]
fn a_replay_lays_its_inputs_out_in_one_order() {
    // A tmpfs lists a folder by the order in which its entries were made.
    let in_memory = tempfile::tempdir_in("/dev/shm");
    if !parts::require("a tmpfs at /dev/shm", in_memory.is_ok()) {
        return;
    }
    let in_memory = in_memory.unwrap();
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir -p d/e; for n in $(seq 100); do seq $((n % 7 * 3000)) | tee d/$n > d/e/$n; done");
    sandbox.ok(r#"stagelog record s --in d --out o -- sh -c "find d | cksum; echo > o""#);
    let replay = format!("RAYON_NUM_THREADS=8 TMPDIR={} stagelog replay", in_memory.path().display());
    sandbox.ok(&format!("for n in 1 2 3 4 5 6; do {replay}; done"));
    let replays = sandbox.events("--kind stage.replayed");
    let orders: Vec<_> =
        replays.iter().map(|event| sandbox.object(&event["body"]["evidence"]["stdout"])).collect();
    assert_eq!(orders, [orders[0].as_str(); 6]);
}

#[test]
fn the_time_of_an_input() {
    has_only_cause("stat -c %Y d/a > o", "file-time");
}

#[test]
fn the_newest_input() {
    has_only_cause("LC_ALL=C ls -t d | head -n 1 > o", "file-time");
}

#[test]
fn the_name_of_the_host() {
    has_only_cause("uname -n > o", "host-name");
    has_only_cause("cat /proc/sys/kernel/hostname > o", "host-name");
}

#[test]
fn the_name_of_the_user() {
    let report = has_only_cause("id -un > o", "user-name");
    assert_eq!(report["vary"]["causes"][0]["pin_tried"], false);
    let report = has_only_cause("echo $USER > o", "user-name");
    assert_eq!(report["vary"]["causes"][0]["pin"], r#"env = { USER = "user", LOGNAME = "user" }"#);
}

#[test]
fn the_number_of_cores() {
    has_only_cause("getconf _NPROCESSORS_ONLN > o", "cpu-count");
    has_only_cause("env -u OMP_NUM_THREADS nproc > o", "cpu-count");
}

#[test]
fn a_stage_may_move_to_any_core_that_it_is_told_of() {
    let script = "n=$(getconf _NPROCESSORS_ONLN); [ $n = REAL ] || taskset -c $((n - 1)) true && echo > o";
    let sandbox = Sandbox::new();
    let real = sandbox.ok("getconf _NPROCESSORS_ONLN");
    let report = vary_script(&sandbox, &script.replace("REAL", real.trim()), 0);
    assert!(report["vary"]["no_effect"].as_array().unwrap().contains(&"cpu-count".into()), "{report:#}");
}

#[test]
fn two_causes_in_two_values_are_told_apart() {
    let script = r#"printf '{"host": "%s", "at": %s, "loss": 1}' $(uname -n) $(date +%s) > o"#;
    let report = vary_script(&Sandbox::new(), script, 1);
    assert_eq!(causes(&report), ["clock", "host-name"], "{report:#}");
    assert_eq!(report["vary"]["causes"][1]["contract"], r#"volatile = ["/host"]"#);
}
