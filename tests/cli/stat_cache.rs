//! The stat cache, with which `run` and `status` pass over files that have not changed.

use crate::sandbox::{Sandbox, until};

const PIPELINE: &str = r#"stage.a = { run = "cat data/* > out", in = "data", out = "out" }"#;

fn up_to_date() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.ok("mkdir data; echo one > data/marked; stagelog run; sleep 0.05; stagelog status");
    sandbox
}

#[test]
fn only_run_and_status_pass_over_an_unchanged_file() {
    let sandbox = up_to_date();
    let file_system = sandbox.ok("stat -f -c %T .");
    if !sandbox.finds("strace") || !["ext2/ext3", "xfs", "btrfs", "overlayfs"].contains(&file_system.trim()) {
        return;
    }
    let reads = |command: &str| {
        sandbox.ok(&format!("strace -f -o ../calls -e trace=open,openat stagelog {command}"));
        sandbox.read("../calls").contains("marked")
    };
    until("the file's stamp to be trusted", || !reads("status"));
    assert!(!reads("run"));
    assert!(reads("run --rehash") && reads("status --rehash"));
}

#[test]
fn an_edit_that_keeps_the_size_and_the_time_is_caught() {
    let sandbox = up_to_date();
    for (word, edit) in [
        ("two", "printf two | dd of=data/marked conv=notrunc"),
        ("six", "echo six > new; mv new data/marked"),
    ] {
        sandbox.ok(&format!("touch -r data/marked ../time; {edit}; touch -r ../time data/marked"));
        assert_eq!(sandbox.outcomes("", 0), "a:ran");
        assert_eq!(sandbox.ok("sleep 0.05; stagelog status > /dev/null; cat out"), format!("{word}\n"));
    }
    sandbox.ok("touch -r out ../time; printf ten | dd of=out conv=notrunc; touch -r ../time out");
    sandbox.expect("stagelog status", 0, "stale");
}

#[test]
fn a_damaged_cache_is_passed_over() {
    let sandbox = up_to_date();
    sandbox.ok(
        "for f in .stagelog/stat-cache/*; do if test -f $f; then head -c 200 /dev/urandom >> $f; fi; done",
    );
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date");
    sandbox.ok("echo two > data/marked; stagelog verify --objects");
    assert_eq!(sandbox.outcomes("", 0), "a:ran");
}
