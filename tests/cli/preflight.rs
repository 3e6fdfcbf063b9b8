//! Requirements on the host, its GPUs, and the umask.

use serde_json::json;

use crate::{parts, sandbox::Sandbox};

const WORK: &str = "[stage.work]\nrun = 'touch done'\nout = 'done'\n";

/// What goes before a command, for it to see a host whose `nvidia-smi` printed a real capture.
fn on(capture: &str) -> Option<String> {
    let folder = parts::shared("data/nvidia-smi/csv")?;
    Some(format!("export PATH=$STANDINS:$PATH CAPTURE={}/{capture};", folder.display()))
}

/// Likewise, for two cards under a driver that knows neither MIG nor compute capabilities.
pub fn on_two_cards(sandbox: &Sandbox) -> &'static str {
    let cards = "index, uuid, name, driver_version, memory.total [MiB], memory.used [MiB]\n\
                 0, GPU-a, Tesla T4, 440.33, 15360 MiB, 0 MiB\n\
                 1, GPU-b, NVIDIA A100-SXM4-40GB, 440.33, [N/A], [Insufficient Permissions]\n";
    sandbox.write("../cards.query-gpu.csv", cards);
    sandbox.write(
        "../cards.query-compute-apps.csv",
        "gpu_uuid, pid, process_name\nGPU-b, 7, /home/private/train\n",
    );
    "export PATH=$STANDINS:$PATH CAPTURE=$SANDBOX/cards;"
}

#[test]
fn a_pipelines_readings_are_an_event_whether_they_pass_or_not() {
    let require =
        "[require]\nhost = 'elsewhere'\nfree_disk = { '.' = '4 PB', '/no/such/folder' = '1 KiB' }\n";
    let sandbox = Sandbox::with_pipeline(&format!("{require}{WORK}"));
    let refused =
        sandbox.expect("stagelog run --json", 3, "name must be elsewhere").says("free disk on . must be");
    assert_eq!(refused.stages("outcome"), "work:blocked");
    assert_eq!(sandbox.kinds(""), "ledger.created pipeline.declared preflight.checked");
    let checked = sandbox.last("preflight.checked");
    let results: Vec<_> =
        checked["readings"].as_array().unwrap().iter().map(|reading| &reading["passed"]).collect();
    assert_eq!(json!([checked["passed"], results]), json!([false, [false, false, true]]));

    sandbox.edit("stagelog.toml", "elsewhere", sandbox.ok("uname -n").trim());
    sandbox.edit("stagelog.toml", "4 PB", "1 MB");
    assert_eq!(sandbox.outcomes("", 0), "work:ran");
    assert_eq!(sandbox.last("preflight.checked")["passed"], true);
    // With no work to start, there is nothing to check.
    assert_eq!(sandbox.outcomes("", 0), "work:up-to-date");
    assert_eq!(sandbox.events("--kind preflight.checked").len(), 2);
}

#[test]
fn an_unmet_requirement_stops_only_its_stage_and_leaves_its_outputs() {
    let sandbox = Sandbox::with_pipeline(&format!("[stage.other]\nrun = 'true'\n{WORK}"));
    sandbox.ok("stagelog run");
    sandbox.append("stagelog.toml", "require = { gpu_idle = true }");
    assert_eq!(sandbox.outcomes("--force", 3), "other:ran work:failed");
    assert!(sandbox.kinds("--stage work").ends_with("stage.finished preflight.checked stage.failed"));
    assert!(sandbox.has("done"));
}

#[test]
fn a_replay_checks_a_stages_requirements_but_not_the_hosts_name() {
    let sandbox = Sandbox::with_pipeline(WORK);
    let cards = on_two_cards(&sandbox);
    let host = sandbox.ok("uname -n");
    sandbox.append("stagelog.toml", &format!("require = {{ host = '{}', gpu_model = 't4' }}", host.trim()));
    sandbox.ok(&format!("{cards} stagelog run; stagelog replay"));
    let readings = json!([{ "requirement": "gpu_model", "of": "cuda:0", "required": "t4", "found": "Tesla T4", "passed": true }]);
    assert_eq!(sandbox.last("preflight.checked")["readings"], readings);
    sandbox.expect(
        &format!("{cards} CUDA_VISIBLE_DEVICES=1 stagelog replay"),
        3,
        "must be t4, and is: NVIDIA A100",
    );
}

#[test]
fn every_stage_records_the_cards_of_real_hosts() {
    let hosts = [
        ("h100_mig.idle", json!(["NVIDIA H100 80GB HBM3", "9.0", true, "590.48.01"])),
        ("h200.load", json!(["NVIDIA H200", "9.0", false, "590.48.01"])),
        ("l40s.idle", json!(["NVIDIA L40S", "8.9", null, "595.80"])),
        ("win_2080s.load", json!(["NVIDIA GeForce RTX 2080 SUPER", "7.5", null, "591.86"])),
    ];
    let sandbox = Sandbox::new();
    for (capture, expected) in hosts {
        let Some(host) = on(capture) else { return };
        sandbox.ok(&format!("{host} stagelog record any -- true"));
        let card = &sandbox.last("stage.started")["environment"]["gpus"][0];
        assert_eq!(json!([card["name"], card["compute_capability"], card["mig"], card["driver"]]), expected);
    }
}

#[test]
fn real_hosts_pass_only_when_idle_and_of_the_model() {
    let sandbox = Sandbox::with_pipeline(&format!("[require]\ngpu_idle = true\ngpu_model = 'H100'\n{WORK}"));
    let hosts = [
        ("h100_mig.load", 3, "memhog (pid 21180)"),
        ("h200.idle", 3, "must be H100, and is: NVIDIA H200"),
        ("win_2080s.idle", 3, "dwm.exe (pid 2056)"),
        ("h100_mig.idle", 0, "ran"),
    ];
    for (capture, code, text) in hosts {
        let Some(host) = on(capture) else { return };
        assert!(!sandbox.has("done"));
        sandbox.expect(&format!("{host} stagelog run"), code, text);
    }
}

#[test]
fn requirements_are_about_the_card_that_is_used() {
    let sandbox = Sandbox::with_pipeline(&format!("{WORK}require = {{ gpu_idle = true }}"));
    let cards = on_two_cards(&sandbox);
    sandbox.expect(&format!("{cards} stagelog run --device cuda:1"), 3, "and is: train (pid 7)");
    sandbox.expect(&format!("{cards} stagelog run --device cuda:2"), 3, "there is no GPU cuda:2");
    sandbox.ok(&format!("{cards} stagelog run --device cuda:0"));
    assert!(!sandbox.ok("stagelog log --json").contains("private"));
}

#[test]
fn stages_on_one_gpu_run_one_at_a_time_in_file_order() {
    let stage = |name: &str, gpu: u32, wait: &str| {
        format!(
            "[stage.{name}]\ngpus = [{gpu}]\nrun = '{wait}; echo {name} $CUDA_VISIBLE_DEVICES >> ../order'\n"
        )
    };
    // The first cannot end before the last, which has the other card.
    let stages = [
        stage("c", 0, "until [ -s ../order ]; do sleep 0.05; done"),
        stage("b", 0, ":"),
        stage("a", 0, ":"),
        stage("d", 1, "sleep 0.3"),
    ];
    let sandbox = Sandbox::with_pipeline(&stages.concat());
    sandbox.ok(&format!("{} stagelog run --jobs 4", on_two_cards(&sandbox)));
    assert_eq!(sandbox.read("../order"), "d 1\nc 0\nb 0\na 0\n");
}

#[test]
fn a_umask_reaches_commands_built_in_stages_their_folders_and_replays() {
    let sandbox = Sandbox::with_pipeline(
        "umask = '027'\n\
         [stage.command]\nrun = 'umask > made/mask'\nout = 'made/mask'\n\
         [stage.copy]\nkind = 'acquire'\npath = 'stagelog.toml'\nout = 'copy'\numask = 0o002\n",
    );
    let modes = sandbox.ok("umask 077; stagelog run >&2; stat -c %a made made/mask copy; cat made/mask");
    assert_eq!(modes, "750\n640\n664\n0027\n");
    assert_eq!(sandbox.verdicts("", 0), "command:identical copy:identical");
}

#[test]
fn in_a_container_a_card_is_idle_only_if_its_memory_is_free() {
    let sandbox = Sandbox::with_pipeline(&format!("[require]\ngpu_idle = true\n{WORK}"));
    let unshare = "unshare --map-current-user --pid --fork --mount-proc";
    let can_unshare = sandbox.ok(&format!("{unshare} echo yes || true")) == "yes\n";
    if !parts::require("namespaces of process ids", can_unshare) {
        return;
    }
    let run = format!("IN_CONTAINER=1 {unshare} stagelog run --force");
    let cards = on_two_cards(&sandbox);
    sandbox.expect(&format!("{cards} {run} --device cuda:1"), 3, "neither others' processes nor the memory");
    sandbox.ok(&format!("{cards} {run} --device cuda:0"));

    let hosts = [
        ("h200.load", 3, "processes outside this container, which hold 32362 MiB"),
        ("l40s.load", 3, "which hold 1235 MiB"),
        ("l40s.idle", 0, "ran"),
        ("h100_mig.idle", 0, "ran"),
    ];
    for (capture, code, text) in hosts {
        let Some(host) = on(capture) else { return };
        sandbox.expect(&format!("{host} {run}"), code, text);
    }
}

#[test]
fn a_mig_instance_is_found_on_its_own_card() {
    let sandbox = Sandbox::with_pipeline(&format!("{WORK}gpus = 1\nrequire = {{ gpu_model = 'H100' }}"));
    let cards = "index, uuid, name, driver_version, memory.total [MiB], mig.mode.current, compute_cap\n\
                 0, GPU-a, NVIDIA A100, 590.48, [Insufficient Permissions], Enabled, 8.0\n\
                 1, GPU-b, NVIDIA H100, 590.48, [N/A], Enabled, 9.0\n";
    let list = "GPU 0: NVIDIA A100 (UUID: GPU-a)\n  MIG 3g.20gb     Device  0: (UUID: MIG-11)\n\
                GPU 1: NVIDIA H100 (UUID: GPU-b)\n  MIG 1g.10gb     Device  0: (UUID: MIG-22)\n";
    sandbox.write("../split.query-gpu.csv", cards);
    sandbox.write("../split.list", list);
    for (id, code, text) in [
        ("MIG-11", 3, "must be H100, and is: NVIDIA A100"),
        ("MIG-33", 3, "there is no GPU cuda:0"),
        ("MIG-22", 0, "ran"),
        ("MIG-GPU-b/1/0", 0, "ran"),
    ] {
        let host = format!("PATH=$STANDINS:$PATH CAPTURE=$SANDBOX/split CUDA_VISIBLE_DEVICES={id}");
        sandbox.expect(&format!("{host} stagelog run --force"), code, text);
    }
}
