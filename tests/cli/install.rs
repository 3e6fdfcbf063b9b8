//! Installing into a Triton model repository.

use crate::{
    engine::engine,
    sandbox::{Sandbox, has_python},
};

/// A stage `install-VERSION` that puts a candidate at `triton/toy/VERSION`.
pub fn install(candidate: &str, version: u32, keys: &str) -> String {
    format!(
        "[stage.install-{version}]\nkind = 'install'\ncandidate = 'candidates/{candidate}'\n\
         repository = 'triton'\nname = 'toy'\nversion = {version}\n{keys}\n"
    )
}

#[test]
fn an_install_is_a_whole_readable_copy_that_gives_the_sources_outputs() {
    let Some(sandbox) =
        Sandbox::with_models(&(engine("a", "external", "") + &install("a", 8, "instances = 3")))
    else {
        return;
    };
    let listing = sandbox.ok("umask 077; stagelog run >&2; find triton -printf '%m %p\n' | sort -k2");
    let expected = "755 triton\n755 triton/toy\n755 triton/toy/8\n644 triton/toy/8/model.onnx\n\
                    644 triton/toy/8/model.onnx.data\n644 triton/toy/config.pbtxt\n";
    assert_eq!(listing, expected);
    assert_ne!(sandbox.inode("triton/toy/8/model.onnx"), sandbox.inode("candidates/a/model.onnx"));
    assert_eq!(
        sandbox.ok("python $ORACLES/served.py models/external.onnx triton/toy"),
        "version 8, batch 8, 3 instances\n"
    );
    sandbox.expect(
        "python $ORACLES/toy_models.py other 1; python $ORACLES/served.py other/external.onnx triton/toy",
        1,
        "Not equal",
    );

    // Its bill of materials lists the installed files, and takes no model for a dataset.
    sandbox.ok("stagelog attest install-8 --bom bom.json > envelope; python $ORACLES/bill.py bom.json");
    let model = &sandbox.read_json("bom.json")["metadata"]["component"];
    assert!(model["components"].to_string().contains("triton/toy/8/model.onnx"), "{model}");
    assert_eq!(model["modelCard"]["modelParameters"]["datasets"].to_string(), "[]");

    sandbox.ok("rm -r triton");
    assert_eq!(sandbox.verdicts("", 0), "a:identical install-8:identical");
    assert!(!sandbox.has("triton"));
    sandbox.expect("stagelog status", 0, "triton/toy/8/model.onnx is missing");
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date install-8:ran");
}

#[test]
fn a_higher_version_gets_a_warning_and_keeps_its_configuration() {
    let Some(sandbox) = Sandbox::with_models(&(engine("a", "dense", "") + &install("a", 8, ""))) else {
        return;
    };
    // With no configuration, the server derives one from the version that it serves.
    sandbox.ok("mkdir -p triton/toy/10 triton/toy/011 triton/toy/old; stagelog run");
    assert!(!sandbox.has("triton/toy/config.pbtxt"));
    sandbox.ok("echo theirs > triton/toy/config.pbtxt; rm -r triton/toy/8");
    for outcome in ["ran", "up-to-date"] {
        sandbox
            .expect("stagelog run", 0, "Triton will serve version 10 of triton/toy instead of 8")
            .says(outcome);
    }
    assert_eq!(sandbox.read("triton/toy/config.pbtxt"), "theirs\n");
    assert_eq!(sandbox.last("engine.installed")["shadowed_by"], 10);

    sandbox.ok("rmdir triton/toy/10; stagelog run");
    assert!(sandbox.read("triton/toy/config.pbtxt").starts_with("name: \"toy\""));
    assert_eq!(sandbox.ok("cat .stagelog/aside/config.pbtxt.*"), "theirs\n");
}

#[test]
fn its_own_version_is_replaced_and_anothers_only_on_request() {
    let Some(sandbox) = Sandbox::with_models(&(engine("a", "same", "") + &install("a", 1, ""))) else {
        return;
    };
    sandbox.write("triton/toy/1/model.onnx", "theirs");
    sandbox.expect("stagelog run", 2, "holds what stagelog did not install");
    assert_eq!(sandbox.ok("stagelog run --set-aside >&2; cat .stagelog/aside/1.*/model.onnx"), "theirs");

    sandbox.edit("stagelog.toml", "same", "dense");
    assert_eq!(sandbox.outcomes("", 0), "a:ran install-1:ran");
    sandbox.ok("python $ORACLES/served.py models/dense.onnx triton/toy");
    assert_eq!(sandbox.ok("ls -A triton triton/toy"), "triton:\ntoy\n\ntriton/toy:\n1\nconfig.pbtxt\n");
}

#[test]
fn a_candidate_that_was_changed_after_its_checks_is_refused() {
    let Some(sandbox) = Sandbox::with_models(&engine("a", "dense", "")) else { return };
    sandbox.ok("stagelog run");
    sandbox.write("stagelog.toml", install("copy", 1, ""));
    for change in ["echo >> model.onnx", "sed -i s/8/64/ profile.json"] {
        sandbox.ok(&format!("cd candidates; rm -rf copy; cp -R a copy; cd copy; {change}"));
        sandbox.expect("stagelog run", 1, "is no candidate that was checked as it is now");
    }
    assert!(!sandbox.has("triton"));
    sandbox.ok("cp candidates/a/* candidates/copy; stagelog run");
}

#[test]
fn a_users_lines_join_the_configuration_and_a_scalar_input_fits_it() {
    let lines = "config = 'parameters { key: \"name\" value { string_value: \"}\" } } # name: {'";
    let Some(sandbox) = Sandbox::with_models(&(engine("a", "scaled", "") + &install("a", 1, lines))) else {
        return;
    };
    let served = sandbox.ok("stagelog run >&2; python $ORACLES/served.py models/scaled.onnx triton/toy; tail -n 1 triton/toy/config.pbtxt");
    assert!(served.starts_with("version 1, batch 0, 1 instances\nparameters {"), "{served}");
    for (lines, text) in [
        ("max_batch_size: 4", "cannot set `max_batch_size`"),
        ("dynamic_batching {", "leaves a bracket open"),
    ] {
        sandbox.write("stagelog.toml", install("a", 1, &format!("config = '{lines}'")));
        sandbox.expect("stagelog run", 2, text);
    }
}

#[test]
fn what_is_served_is_held_against_the_record() {
    let Some(sandbox) = Sandbox::with_models(&(engine("a", "dense", "") + &install("a", 1, ""))) else {
        return;
    };
    sandbox.expect(
        "stagelog run; chmod 600 triton/toy/1/*; stagelog status",
        0,
        "cannot be read by everyone",
    );
    sandbox.ok("stagelog run");
    sandbox.damage("triton/toy/1/model.onnx");
    sandbox.expect("stagelog replay", 0, "not the recorded one: triton/toy/1/model.onnx changed");
    sandbox.expect("fails 2 stagelog run; stagelog replay", 0, "the latest run of install-1 did not succeed");
}

#[test]
fn the_repository_may_lie_outside_the_project() {
    let stages = engine("a", "dense", "") + &install("a", 1, "").replace("'triton'", "'../served'");
    let Some(sandbox) = Sandbox::with_models(&stages) else { return };
    sandbox.ok("stagelog run; stagelog replay; python $ORACLES/served.py models/dense.onnx ../served/toy");
    assert_eq!(
        sandbox.json("stagelog models --json")["models"][0]["installed"][0]["repository"],
        "../served"
    );
}

#[test]
fn a_users_optimization_takes_the_place_of_the_checked_one_with_a_warning() {
    let lines = "config = 'optimization { graph { level: 1 } }'";
    let Some(sandbox) = Sandbox::with_models(&(engine("a", "dense", "") + &install("a", 1, lines))) else {
        return;
    };
    sandbox.expect("stagelog run", 0, "with other settings than those that were checked");
    assert_eq!(sandbox.ok("grep level triton/*/config.pbtxt"), "optimization { graph { level: 1 } }\n");
}

#[test]
fn a_recorded_configuration_with_tritons_defaults_replays_until_its_stage_runs_again() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.ok("tar -xJf $TESTS/frozen/format-1.tar.xz --no-same-owner");
    sandbox.ok("mkdir -p ~/.config/stagelog; install -m 600 key.pem ~/.config/stagelog");
    // An engine's bytes may depend on the processor, and its contract allows that.
    let verdicts = || sandbox.verdicts("engine install", 0).replace("same-behaviour", "identical");
    assert_eq!(verdicts(), "engine:identical install:identical");

    sandbox.ok("stagelog run --force engine; stagelog run install");
    assert!(sandbox.read("triton/toy/config.pbtxt").contains("graph { level: 2 }"));
    assert_eq!(verdicts(), "engine:identical install:identical");
}
