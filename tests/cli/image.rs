//! Pinning and building images, on the real Docker engine.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    docker::Base,
    sandbox::{Sandbox, has_python, until},
};

const NO_ENGINE: &str = "DOCKER_HOST=unix://$SANDBOX/none.sock";
const BUILD: &str =
    "[stage.tools]\nkind = 'image-build'\nimage = 'base'\ncontext = 'context'\ntag = '$TAG-tools'\n";

#[test]
fn a_moved_tag_is_reported_and_followed_only_on_request() {
    let Some((base, sandbox)) = Base::with_pipeline("[stage.use]\nimage = 'base'\nrun = 'true'") else {
        return;
    };
    let first = base.id();
    sandbox.ok("stagelog run");
    let resolved = sandbox.last("image.resolved");
    assert_eq!(resolved["id"], first);
    assert!(resolved["platform"].as_str().unwrap().starts_with("linux/"));
    assert_ne!(resolved["config_digest"], resolved["manifest_digest"]);

    let second = base.move_tag();
    assert_eq!(
        sandbox.expect("stagelog run --json", 0, "has moved").stages("outcome"),
        "base:up-to-date use:up-to-date"
    );
    sandbox.expect("stagelog run --force", 0, "--follow-tags");
    assert_eq!(sandbox.last("stage.started")["image"]["id"], first);

    assert_eq!(sandbox.outcomes("--follow-tags", 0), "base:ran use:ran");
    assert_eq!(sandbox.last("stage.started")["image"]["id"], second);

    base.move_tag();
    sandbox.expect(&format!("docker rmi {second}; stagelog run"), 3, "--follow-tags");
}

#[test]
fn a_missing_engine_or_image_is_exit_3_with_a_hint() {
    let sandbox = Sandbox::with_pipeline("[stage.base]\nkind = 'image'\nref = 'stagelog-test-absent'");
    sandbox
        .expect(&format!("{NO_ENGINE} stagelog run"), 3, "cannot reach the Docker engine")
        .says("hint: start it");
    sandbox.expect(&format!("{NO_ENGINE} stagelog doctor"), 0, "missing Docker");
    let Some(_base) = Base::import() else { return };
    sandbox.expect("stagelog run", 3, "hint: stagelog pulls nothing");
}

#[test]
fn a_saved_archive_resolves_with_no_engine_and_a_damaged_one_does_not() {
    let Some(base) = Base::import() else { return };
    let sandbox = Sandbox::with_pipeline("[stage.saved]\nkind = 'image'\narchive = 'image'");
    sandbox.ok(&format!("docker save {} > ../image.tar", base.tag));
    for pack in [
        "cp ../image.tar image",
        "gzip -1 < ../image.tar > image",
        "rm image; mkdir image; tar -C image -xf ../image.tar",
    ] {
        let replayed =
            sandbox.run(&format!("{pack}; export {NO_ENGINE}; stagelog run >&2; stagelog replay --json"));
        assert_eq!(replayed.exits(0).stages("verdict"), "saved:identical");
        let resolved = sandbox.last("image.resolved");
        assert!([&resolved["config_digest"], &resolved["manifest_digest"]].contains(&&json!(base.id())));
    }
    sandbox.append("stagelog.toml", "\n[stage.use]\nimage = 'saved'\nrun = 'true'");
    assert_eq!(sandbox.outcomes("", 0), "saved:up-to-date use:ran");

    sandbox.expect("echo >> $(find image -type f -size +100k); stagelog run", 2, "is missing or damaged");
    sandbox.expect(
        "rm -r image; head -c 99999 ../image.tar > image; stagelog run",
        2,
        "whole output of `docker save`",
    );
}

#[test]
fn an_oci_layout_gives_config_and_manifest_digests_for_the_chosen_platform() {
    if !has_python() {
        return;
    }
    let sandbox = Sandbox::with_pipeline("[stage.base]\nkind = 'image'\narchive = 'layout'\n");
    let digests = sandbox.json("python $ORACLES/oci_layout.py layout");
    sandbox.expect("stagelog run", 2, "2 of its images fit").says("`platform`");
    sandbox.append("stagelog.toml", "platform = 'linux/arm64'\nref = 'tooling:1'");
    sandbox.ok(&format!("{NO_ENGINE} stagelog run"));
    let resolved = sandbox.last("image.resolved");
    assert_eq!(json!([resolved["config_digest"], resolved["manifest_digest"]]), digests["arm64"]);
    assert_eq!(resolved["platform"], "linux/arm64");
}

#[test]
fn a_build_has_its_limits_and_no_network_and_is_recorded_file_by_file() {
    let Some((base, sandbox)) = Base::with_pipeline(&format!("{BUILD}memory = '2 GiB'\ncpus = 2")) else {
        return;
    };
    let limits = "cd /sys/fs/cgroup; cat memory.max cpu.max 2>&- || cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us";
    sandbox.write("context/Dockerfile", format!("FROM $BASE\nCOPY . /given\nRUN {limits}; echo $(ls -A /given)\nRUN echo routes $(tail -n +2 /proc/net/route).\n"));
    sandbox
        .ok("cd context; echo a > kept; echo hunter2 > ignored; echo ignored > .dockerignore; cd ..; stagelog run");
    let log = sandbox.ok("stagelog show tools --stdout");
    for fact in ["2147483648\n", "\n200000", "\nDockerfile kept\n", "routes .\n"] {
        assert!(log.contains(fact), "no {fact:?} in {log}");
    }

    let built = sandbox.last("image.built");
    assert_eq!(built["base"], base.id());
    assert_eq!(
        built["id"],
        sandbox.ok(&format!("docker image inspect -f '{{{{.Id}}}}' {}-tools", base.tag)).trim()
    );
    assert_eq!(built["context"]["kept"], sandbox.ok("sha256sum context/kept")[..64]);
    assert_eq!(built["context"]["ignored"], json!(null));
    sandbox.ok("fails 1 grep -r hunter2 .stagelog; echo >> context/ignored");
    assert_eq!(sandbox.outcomes("", 0), "base:up-to-date tools:up-to-date");
    sandbox.expect(
        &format!("docker tag {0}-tools {0}-kept; docker tag {0} {0}-tools; stagelog run", base.tag),
        0,
        "no longer names",
    );
}

#[test]
fn a_resume_looks_for_the_image_and_a_rebuild_is_compared_by_its_files() {
    let Some((base, sandbox)) = Base::with_pipeline(&format!(
        "{BUILD}[stage.use]\nimage = 'tools'\nrun = 'cp /made made'\nout = 'made'"
    )) else {
        return;
    };
    sandbox.write("context/Dockerfile", format!("FROM {}:latest\nRUN echo same > /made\n", base.tag));
    assert_eq!(sandbox.outcomes("", 0), "base:ran tools:ran use:ran");
    let images = base.images();
    assert_eq!(sandbox.verdicts("", 0), "base:observed tools:same-content use:identical");
    assert_eq!(base.images(), images);
    assert_eq!(sandbox.outcomes("", 0), "base:up-to-date tools:up-to-date use:up-to-date");

    sandbox.expect(
        &format!("docker rmi {}-tools; stagelog status", base.tag),
        0,
        "is no longer on the Docker engine",
    );
    sandbox.expect("stagelog replay use", 3, "has no image");
    assert_eq!(sandbox.outcomes("", 0), "base:up-to-date tools:ran use:ran");

    sandbox.edit("context/Dockerfile", "echo same", "date +%N");
    sandbox.expect("stagelog run; stagelog replay tools", 1, "the rebuilt image differs in /made");
}

#[test]
fn a_build_fetches_nothing_and_a_failure_keeps_its_log() {
    let Some((base, sandbox)) = Base::with_pipeline(BUILD) else { return };
    let dockerfiles = [
        ("FROM localhost:1/other", 2, "context/Dockerfile:1: localhost:1/other is not the pinned base"),
        ("FROM $BASE\nADD http://127.0.0.1:1/x /x", 2, "context/Dockerfile:2: `ADD` could download"),
        ("FROM $BASE\nFROB x", 2, "FROB"),
        ("FROM $BASE\nRUN echo almost; exit 7", 1, "returned a non-zero code: 7"),
    ];
    for (dockerfile, code, text) in dockerfiles {
        sandbox.write("context/Dockerfile", dockerfile);
        sandbox.expect("stagelog run", code, text);
    }
    assert!(sandbox.ok("stagelog show tools --stdout").contains("\nalmost\n"));
    assert_eq!((sandbox.kinds("--kind image.built"), base.containers()), (String::new(), String::new()));
}

#[test]
fn no_container_of_a_build_outlives_its_timeout_or_ctrl_c() {
    let Some((base, sandbox)) = Base::with_pipeline(BUILD) else { return };
    sandbox.write("context/Dockerfile", "FROM $BASE\nRUN sleep 600");
    let run = sandbox.start("stagelog run");
    until("a container", || !base.running().is_empty());
    run.signal(Signal::INT);
    run.wait().says("interrupted by SIGINT");
    assert_eq!(base.containers(), "");

    sandbox.append("stagelog.toml", "timeout = 3");
    sandbox.expect("stagelog run", 1, "ran past its timeout");
    assert_eq!(base.containers(), "");
}

#[test]
fn a_dockerignore_can_take_files_back_in_and_leave_out_the_dockerfile() {
    let Some((_base, sandbox)) = Base::with_pipeline(BUILD) else { return };
    sandbox.write("context/Dockerfile", "FROM $BASE\nCOPY . /given\nRUN echo $(ls -R /given)");
    sandbox.write("context/.dockerignore", "*\n!a/kept");
    sandbox.ok("cd context; mkdir a b; touch a/kept; echo hunter2 | tee a/key > b/key");
    sandbox.expect(
        "stagelog run; stagelog replay; fails 1 grep -r hunter2 .stagelog",
        0,
        "| /given: a /given/a: kept\n",
    );
}
