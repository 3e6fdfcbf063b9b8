//! Finding the Docker engine, and finding an image that has moved to another kind of store.

use crate::{containerd::ContainerdStore, docker::Base, sandbox::Sandbox};

/// What goes before a command, for it to run on a host with containerd's store that has seen no image yet.
const ON_CONTAINERD: &str =
    "export DOCKER_HOST=unix://$SANDBOX/containerd.sock STAGELOG_CACHE=$SANDBOX/cache;";
const STAGES: &str = "
[stage.tools]\nkind = 'image-build'\nimage = 'base'\ncontext = 'context'\ntag = '$TAG-tools'
[stage.use]\nimage = 'tools'\nrun = 'cat /motd > out'\nout = 'out'
";
const VERDICTS: &str = "base:observed tools:same-content use:identical";

fn project() -> Option<(Base, Sandbox, ContainerdStore)> {
    let (base, sandbox) = Base::with_pipeline(STAGES)?;
    sandbox.write("context/Dockerfile", "FROM $BASE\nCOPY motd /");
    sandbox.write("context/motd", "hello");
    let store = ContainerdStore::listen_at(&sandbox.path("../containerd.sock"));
    Some((base, sandbox, store))
}

#[test]
fn an_image_of_a_classic_store_is_found_in_containerds_by_its_digest_and_not_by_its_name() {
    let Some((base, sandbox, store)) = project() else { return };
    sandbox.ok("stagelog run");
    let replay = format!("{ON_CONTAINERD} stagelog replay --json");
    assert_eq!(sandbox.run(&replay).exits(0).stages("verdict"), VERDICTS);
    let exports = store.exports();

    // An image that has been found once is found again with no export, even when its name has moved.
    base.move_tag();
    sandbox.ok(&format!("{ON_CONTAINERD} stagelog replay tools"));
    assert!(exports > 0 && store.exports() == exports);
    sandbox.expect(
        &format!("rm -r ../cache; {ON_CONTAINERD} stagelog replay tools"),
        3,
        "has no image sha256:",
    );
}

#[test]
fn an_image_of_containerds_store_is_found_in_a_classic_one() {
    let Some((base, sandbox, _store)) = project() else { return };
    sandbox.ok(&format!("{ON_CONTAINERD} stagelog run"));
    let resolved = sandbox.last("image.resolved");
    assert_ne!(resolved["id"], base.id());
    assert_eq!(resolved["config_digest"], base.id());
    assert_eq!(sandbox.verdicts("", 0), VERDICTS);
}

#[test]
fn the_engine_is_that_of_dockers_current_context() {
    let Some((base, sandbox, _store)) = project() else { return };
    let unset = "unset DOCKER_HOST;";
    sandbox.ok(&format!(
        "{unset} docker context create near --docker host=unix://$SANDBOX/containerd.sock; docker context use near
         docker context create far --docker host=tcp://127.0.0.1:1; stagelog run base"
    ));
    assert_ne!(sandbox.last("image.resolved")["id"], base.id());

    let run = "stagelog run --force base";
    sandbox.expect(&format!("{unset} DOCKER_CONTEXT=far {run}"), 3, "is not at a socket of this host");
    sandbox.expect(&format!("{unset} DOCKER_CONTEXT=lost {run}"), 3, "Docker has no context named lost");
    sandbox.ok(&format!("{ON_CONTAINERD} DOCKER_CONTEXT=lost {run}"));
}
