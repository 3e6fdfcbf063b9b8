//! `profile`: merging, extracting and attaching, against real files and the real sh5util.

use std::fs::File;

use crate::{
    parts::{require, shared},
    sandbox::{Sandbox, has_python},
};

pub const CASES: [&str; 8] = [
    "a-two-nodes",
    "b-batch-two-steps",
    "c-zero-samples",
    "e-sleep",
    "f-network",
    "g-single-task",
    "h-one-empty-step",
    "i-twelve-tasks",
];

pub fn cases() -> impl Iterator<Item = String> {
    CASES
        .into_iter()
        .flat_map(|case| ["22.05", "26.05"].map(|version| format!("{case}-{version}")))
        .chain(["gpu-columns-synthetic".to_owned()])
}

/// With sh5util's files in `real`, the nodes' in `prof/me`, and our merge of those as `ours.h5`. Also gives the job.
pub fn case(name: &str) -> Option<(Sandbox, String)> {
    let data = shared("data/slurm")?.join(name);
    let sandbox = Sandbox::new();
    let job = sandbox.ok(&format!(
        "ln -s '{}' real; mkdir -p prof/me; cp real/nodes/* prof/me; ls prof/me",
        data.display()
    ))[..4]
        .to_owned();
    sandbox.ok(&format!("stagelog profile --savefiles -j {job} -p prof --user me -o ours.h5"));
    Some((sandbox, job))
}

fn made_up() -> Option<Sandbox> {
    let sandbox = has_python().then(Sandbox::new)?;
    sandbox.ok("python $ORACLES/node_files.py prof/$(id -un); cp -R prof/* kept");
    Some(sandbox)
}

#[test]
fn each_sound_output_of_sh5util_is_matched_byte_for_byte() {
    let mut matched = 0;
    for name in cases() {
        let Some((sandbox, job)) = case(&name) else { return };
        let is_old = name.ends_with("22.05");
        let notes = sandbox.read("real/README.txt");
        let has_junk = notes.contains("uninitialised");
        let is_one_task_a_node = !name.starts_with(['b', 'i']);
        for (file, flags, is_sound) in [
            ("timeseries.csv", "-s Tasks -E --level=Node:TimeSeries", true),
            ("totals.csv", "-s Tasks -E --level=Node:Totals", !has_junk),
            ("Network_timeseries.csv", "-s Network -E --level=Node:TimeSeries", true),
            ("Network_totals.csv", "-s Network -E", true),
            (
                "item_RSS.csv",
                "-s Tasks -I --data=RSS",
                if is_old { name.starts_with('g') } else { is_one_task_a_node && !name.starts_with('c') },
            ),
        ] {
            if !is_sound || !sandbox.has(&format!("real/{file}")) {
                continue;
            }
            for merged in ["ours.h5", "real/merged.h5"] {
                let peaks = sandbox.ok(&format!("stagelog profile -i {merged} -j {job} -o out.csv {flags}"));
                // sh5util stops at the empty step, before the batch script's.
                let ours = sandbox.read("out.csv");
                let theirs = sandbox.read(&format!("real/{file}"));
                let length = if name.starts_with('h') { theirs.len() } else { ours.len() };
                assert_eq!(ours[..length], theirs, "{name}/{file}");
                assert!(
                    peaks.lines().take(1).all(|peak| notes.contains(&format!("stdout: {peak}\n"))),
                    "{name}: {peaks}"
                );
                matched += usize::from(merged == "ours.h5");
            }
        }
        if !sandbox.read("real/list.txt").is_empty() {
            assert_eq!(
                sandbox.ok("stagelog profile -i ours.h5 --series=Tasks -L"),
                sandbox.read("real/list.txt")
            );
            matched += 1;
        }
    }
    assert_eq!(matched, 44);
}

#[test]
fn where_sh5util_is_wrong_only_the_wrong_cells_differ() {
    let Some((sandbox, _)) = case("b-batch-two-steps-26.05") else { return };
    sandbox
        .expect("stagelog profile -i ours.h5 -E -s Tasks -o totals.csv", 0, "GPUMemMB has")
        .says("GPUUtilization has");
    let peaks = sandbox.ok("stagelog profile -i ours.h5 -I -s Tasks -d RSS -o item_RSS.csv");
    assert!(peaks.lines().all(|peak| sandbox.read("real/README.txt").contains(peak)), "{peaks}");
    for (file, fields) in [("totals.csv", "1-22,25-"), ("item_RSS.csv", "1-9")] {
        assert_eq!(
            sandbox.ok(&format!("cut -d, -f{fields} {file}")),
            sandbox.ok(&format!("cut -d, -f{fields} real/{file}"))
        );
    }
    assert!(sandbox.read("item_RSS.csv").contains("NumNodes,0 node1,1 node1,2 node2,3 node2\n"));
    for (job, steps) in [("2602.batch", "batch"), ("2602.0", "0"), ("2602.1,2602.0", "0 1")] {
        let listed = sandbox.ok(&format!(
            "stagelog profile -j {job} -i ours.h5 -E -s Tasks -o /dev/stdout | cut -d, -f1 | uniq | xargs"
        ));
        assert_eq!(listed, format!("Step {steps}\n"));
    }
}

#[test]
fn every_merge_and_extract_has_the_values_that_h5py_finds() {
    for name in cases() {
        if !has_python() {
            return;
        }
        let Some((sandbox, _)) = case(&name) else { return };
        let series = match &name[..1] {
            "c" => "",
            "f" => " Network Tasks",
            _ => " Tasks",
        };
        assert_eq!(
            sandbox.ok("python $ORACLES/profiles.py real/nodes ours.h5"),
            format!("agreed on{series}\n"),
            "{name}"
        );
    }
}

#[test]
fn so_have_all_four_series_with_odd_tables_and_the_bytes_are_fixed() {
    let Some(sandbox) = made_up() else { return };
    sandbox.ok("stagelog profile -j 7 -p prof");
    assert_eq!(
        sandbox.ok("python $ORACLES/profiles.py kept job_7.h5; ls prof/*"),
        "agreed on Energy Filesystem Network Tasks\n"
    );
    sandbox.expect(
        "stagelog profile -j 7.0 -I -s network -d inmb",
        0,
        "inmb Value (-0.015625) occurred at Time=1,",
    );
    // If a new version of `hdf5-pure` fails this, recorded merges would no longer replay.
    assert_eq!(
        &sandbox.ok("sha256sum job_7.h5")[..64],
        "66f0068f97b415c03b5d9fb179ab34732173b34512608c41991da8712bdb8bc4"
    );
}

#[test]
fn debians_sh5util_and_h5dump_read_our_merges() {
    let has_tools = Sandbox::new().run("command -v sh5util && command -v h5dump").code == 0;
    for name in cases() {
        if !require("Debian's slurm-wlm-hdf5-plugin and hdf5-tools", has_tools) {
            return;
        }
        let Some((sandbox, job)) = case(&name) else { return };
        sandbox.expect("h5dump ours.h5", 0, "Number of Nodes");
        sandbox.write(
            "slurm.conf",
            "ClusterName=test\nSlurmctldHost=localhost\nAcctGatherProfileType=acct_gather_profile/hdf5\n",
        );
        sandbox.write(
            "acct_gather.conf",
            format!("ProfileHDF5Dir={} # shared\n", sandbox.path("prof").display()),
        );
        let configured = "export SLURM_CONF=$PWD/slurm.conf;";
        sandbox.ok(&format!("{configured} stagelog profile -S -j {job} -u me; cmp job_{job}.h5 ours.h5"));
        if sandbox.has("real/timeseries.csv") {
            let flags = format!("-j {job} -s Tasks -E -l Node:TimeSeries");
            sandbox.ok(&format!("{configured} sh5util {flags}; cmp extract_{job}.csv real/timeseries.csv"));
        }
    }
}

#[test]
fn an_empty_step_spoils_nothing_and_a_mistake_is_named() {
    let Some((sandbox, _)) = case("h-one-empty-step-22.05") else { return };
    for flags in [
        "-j 2212 -I -s Task -d CPUUtilization",
        "-j 2212.1 -L -s Tasks",
        "-j 2212.5 -L -s Tasks",
        "-L",
        "-L -s Energy",
        "-L -s Task_7",
        "-L -s Tasks -N node3",
        "-s Tasks -d RS",
        "-E -s Tasks -l Totals",
        "-j 1,2 -L",
        "-s Tasks -o ours.h5",
    ] {
        sandbox.show(&format!("stagelog profile -i ours.h5 {flags}"));
    }
    sandbox.show("stagelog profile -j 9 -p prof -u me");
    sandbox.show("stagelog profile -i prof/me/2212_0_node1.h5 -L -s Tasks");
    sandbox.assert_transcript("profile");
}

#[test]
fn a_truncated_file_is_an_error_at_any_length_and_nothing_is_removed() {
    for name in ["a-two-nodes-22.05", "a-two-nodes-26.05"] {
        let Some((sandbox, job)) = case(name) else { return };
        let path = format!("prof/me/{job}_0_node2.h5");
        let whole = std::fs::read(sandbox.path(&path)).unwrap();
        for length in (0..whole.len()).step_by(500).chain([whole.len() - 1]) {
            sandbox.ok(&format!("rm {path}"));
            sandbox.write(&path, &whole[..length]);
            sandbox.expect(
                &format!("stagelog profile -j {job} -p prof/me"),
                2,
                "node2.h5 is not a readable profile",
            );
        }
        assert_eq!(sandbox.ok("ls prof/me | wc -l; ls"), "2\nours.h5\nprof\nreal\n");
    }
}

#[test]
fn a_merge_waits_for_its_nodes_and_loses_nothing() {
    let Some(sandbox) = made_up() else { return };
    sandbox.ok("mkdir late; mv prof/*/*gpu_b* late");
    sandbox.expect(
        "stagelog profile -j 7 -p prof --nodes 2 --wait 0.3",
        3,
        "has the files of 1 of 2 nodes (a)",
    );
    let merge = sandbox.start("stagelog profile -j 7.0 -p prof --nodes 2 --wait 100 2> said");
    crate::sandbox::until("the wait", || sandbox.has("said") && sandbox.read("said").contains("waiting"));
    sandbox.ok("mv late/* prof/*");
    merge.wait().exits(0);
    assert_eq!(sandbox.ok("ls prof/*"), "7_10_gpu_b.h5\n7_2_a.h5\n");

    // As libhdf5 holds the file of a step that is running.
    let running = File::open(sandbox.path(sandbox.ok("ls prof/*/7_2_a.h5").trim())).unwrap();
    running.lock().unwrap();
    sandbox.expect("stagelog profile -j 7 -p prof", 0, "7_2_a.h5 is still being written");
    assert_eq!(sandbox.ok("ls prof/*"), "7_2_a.h5\n");
    drop(running);
    sandbox
        .ok("stagelog profile -j 7 -p prof; stagelog profile -j 7 -p kept -S -o whole; cmp whole job_7.h5");
    sandbox.expect("stagelog profile -j 7.2 -p kept -S -o whole; cmp whole.* job_7.h5", 0, "what stood at");
    sandbox.expect("stagelog profile -j 7 -p kept --nodes 2 --wait 0", 3, "for step 10");
    sandbox.expect("stagelog profile -j 7 -p kept -o /dev/null", 1, "so the nodes' files stay");
    assert_eq!(sandbox.ok("ls kept | wc -l"), "4\n");
}

#[test]
fn a_stage_keeps_the_files_attaches_and_replays_from_the_store() {
    let Some(sandbox) = made_up() else { return };
    sandbox.ok("mv prof ..; cp kept/7_0_a.h5 $(echo ../prof/*)/8_0_a.h5");
    sandbox.write(
        "stagelog.toml",
        "[stage.profile]\nkind = 'profile'\nprofiledir = '../prof'\nenv = 'SLURM_JOB_ID'\nnodes = 1\nitems = 'rss'\nattach = 'train'\nout = 'p'\n\
         [stage.audit]\nkind = 'profile-audit'\ntimeseries = 'p/Tasks.timeseries.csv'\ntotals = 'p/Tasks.totals.csv'\n\
         item = 'p/Tasks.RSS.csv'\ndata = 'RSS'\n[stage.train]\nrun = 'touch model'\nout = 'model'",
    );
    let run = || sandbox.run("SLURM_JOB_ID=7 stagelog run --json").exits(0).stages("outcome");
    assert_eq!(run(), "train:ran profile:ran audit:ran");
    assert_eq!(sandbox.ok("ls p | wc -l; ls ../prof/* | wc -l"), "10\n5\n");
    sandbox.expect(
        "stagelog show train",
        0,
        "step 0     4 tasks on 2 nodes for 13 s: 0.95 s of CPU, 13.00 KiB in the largest task",
    );
    assert_eq!(run(), "train:up-to-date profile:up-to-date audit:up-to-date");
    sandbox.ok("cp kept/7_0_a.h5 $(echo ../prof/*)/7_batch_a.h5");
    assert_eq!(run(), "train:up-to-date profile:ran audit:ran");

    sandbox.ok("rm -r ../prof p; stagelog verify --objects");
    assert_eq!(sandbox.verdicts("", 0), "train:identical profile:identical audit:identical");
    sandbox.ok("stagelog schema --json > ../schemas; python $ORACLES/ledger.py .stagelog ../schemas \"$(stagelog key show)\"");
}

#[test]
fn the_command_appends_its_events_and_attaches_only_to_a_run_under_slurm() {
    let Some(sandbox) = made_up() else { return };
    sandbox.expect(
        "stagelog record train -- true; stagelog profile --attach train -p prof",
        2,
        "was not under Slurm",
    );
    sandbox.ok("SLURM_JOB_ID=7 SLURM_STEP_ID=10 stagelog record train -- true; stagelog profile --attach train -p prof");
    let shown = sandbox.ok("stagelog show train");
    assert!(shown.contains("step 10") && !shown.contains("step 0 "), "{shown}");
    sandbox.expect("stagelog profile --attach train -p prof -j 8", 2, "has no run in Slurm job 8");

    sandbox.ok("stagelog profile -j 7 -p prof; stagelog profile -j 7 -E -s Energy");
    assert!(sandbox.kinds("").ends_with("profile.attached profile.merged profile.extracted"));
    assert_eq!(sandbox.last("profile.extracted")["sha256"], sandbox.ok("sha256sum extract_7.csv")[..64]);
    assert!(!sandbox.ok("stagelog record train -- true; stagelog show train").contains("profile"));
}
