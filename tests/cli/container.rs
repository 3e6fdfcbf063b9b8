//! Commands in an image, on the real Docker engine.

use rustix::process::Signal;

use crate::{docker::Base, preflight::on_two_cards, sandbox::until};

/// Pins a base, and gives a script the shell function `contained FLAG… -- COMMAND…`.
const CONTAINED: &str = "stagelog run >&2; contained() { stagelog record job --image base \"$@\"; };";

#[test]
fn a_container_sees_only_its_inputs_and_cannot_change_them() {
    let stage = "[stage.look]\nimage = 'base'\nin = ['data', '../outside']\nout = 'out/seen'\nenv = { GREETING = 'hello' }\n\
                 run = 'ls > out/seen; cat data/a ../outside >> out/seen; echo $GREETING $(id -u) >> out/seen; echo said; echo warned >&2'";
    let Some((base, sandbox)) = Base::with_pipeline(stage) else { return };
    sandbox.ok("mkdir data; echo a > data/a; echo far > ../outside; touch undeclared; stagelog run");
    let user = sandbox.ok("id -u");
    assert_eq!(sandbox.read("out/seen"), format!("data\nout\na\nfar\nhello {user}"));
    assert_eq!(sandbox.ok("stat -c %u out/seen"), user);
    assert_eq!(sandbox.ok("stagelog show look --stdout; stagelog show look --stderr"), "said\nwarned\n");

    let edit = sandbox.run(&format!("{CONTAINED} contained --in data -- sh -c 'echo b > data/a'"));
    edit.exits(2).says("Read-only file system");
    assert_eq!((sandbox.read("data/a"), base.containers()), ("a\n".to_owned(), String::new()));
}

#[test]
fn a_container_gets_the_value_that_is_tried() {
    let stage = "[stage.a]\nimage = 'base'\nparams = 'lr'\nrun = 'cat params.yaml > seen'\nout = 'seen'";
    let Some((_base, sandbox)) = Base::with_pipeline(stage) else { return };
    sandbox.ok("echo 'lr: 1' > params.yaml; stagelog run --set lr=2");
    assert_eq!(sandbox.ok("cat seen params.yaml"), "lr: 2\nlr: 1\n");
}

#[test]
fn outputs_belong_to_a_caller_who_is_not_root() {
    let Some((base, sandbox)) = Base::with_pipeline("") else { return };
    // Root lends the engine's group to another user. Anyone else is such a user already.
    let script = format!(
        "as=; cp $(command -v stagelog) ..
         if [ $(id -u) = 0 ]; then
             chown -R 4321:4321 $SANDBOX; as=\"setpriv --reuid 4321 --regid 4321 --groups $(stat -Lc %g /var/run/docker.sock)\"
         fi
         $as ../stagelog record job --image {} --out made -- sh -c 'mkdir made; echo > made/file'
         stat -c %u:%g . made made/file | uniq",
        base.tag
    );
    let owners = sandbox.ok(&script);
    assert!(owners.lines().count() == 1 && owners != "0:0\n", "{owners}");
}

#[test]
fn a_container_has_its_limits_and_a_network_only_on_request() {
    let Some((_base, sandbox)) = Base::with_pipeline("") else { return };
    let limits = "cd /sys/fs/cgroup; cat memory.max cpu.max 2>&- || cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us";
    sandbox.expect(
        &format!("{CONTAINED} contained --memory 2GiB --cpus 0.5 -- sh -c '{limits}'"),
        0,
        "2147483648\n50000",
    );
    let routes = |flag| sandbox.ok(&format!("{CONTAINED} contained {flag} -- tail -n +2 /proc/net/route"));
    assert_eq!(routes(""), "");
    assert_ne!(routes("--network"), "");

    sandbox.append(
        "stagelog.toml",
        "[stage.greedy]\nimage = 'base'\nmemory = '16 MiB'\nrun = ['tail', '/dev/zero']",
    );
    sandbox.expect("stagelog run", 1, "the container ran out of memory").says("raise `memory`");
}

#[test]
fn a_gpu_that_is_asked_for_and_cannot_be_had_is_exit_3() {
    let Some((base, sandbox)) = Base::with_pipeline("[stage.job]\nimage = 'base'\ngpus = [1]\nrun = 'true'")
    else {
        return;
    };
    sandbox.expect("CUDA_VISIBLE_DEVICES= stagelog run", 3, "there is no GPU cuda:1");
    // The request reaches the engine, which has no such card.
    let run = format!("{} CUDA_VISIBLE_DEVICES=GPU-a,GPU-b stagelog run", on_two_cards(&sandbox));
    sandbox.expect(&run, 3, "NVIDIA Container Toolkit");
    assert_eq!(base.containers(), "");
}

#[test]
fn exit_codes_pass_through_and_a_failure_leaves_no_output() {
    let Some((_base, sandbox)) = Base::with_pipeline("") else { return };
    sandbox.run(&format!("{CONTAINED} contained --out x -- sh -c 'echo > x; exit 9'")).exits(9);
    sandbox.run(&format!("{CONTAINED} contained -- no-such-program")).exits(127);
    sandbox.expect(&format!("{CONTAINED} contained --out x -- sh -c :"), 125, "did not write x");
    sandbox.expect(
        &format!("{CONTAINED} contained --out x -- ln -s $PWD/stagelog.toml x"),
        125,
        "left a link",
    );
    assert!(!sandbox.has("x"));
}

#[test]
fn a_secret_reaches_the_container_and_not_the_ledger() {
    let Some((_base, sandbox)) = Base::with_pipeline("") else { return };
    let script = format!(
        "export TOKEN=hunter2hunter2; {CONTAINED} contained --secret TOKEN -- sh -c 'echo is $TOKEN'"
    );
    assert_eq!(sandbox.ok(&script), "is hunter2hunter2\n");
    assert_eq!(
        sandbox.ok("stagelog show job --stdout; fails 1 grep -r hunter2 .stagelog"),
        "is [secret TOKEN]\n"
    );
}

#[test]
fn no_container_outlives_a_timeout_an_interrupt_or_a_kill() {
    let stage = "[stage.deaf]\nimage = 'base'\nrun = 'trap \"\" INT TERM; echo started; sleep 600'\n";
    let Some((base, sandbox)) = Base::with_pipeline(stage) else { return };
    for signal in [Signal::INT, Signal::KILL] {
        let run = sandbox.start("stagelog run");
        until("a container", || !base.running().is_empty());
        run.signal(signal);
        run.wait();
        if signal == Signal::KILL {
            until("the container's end", || base.containers().is_empty());
            sandbox.await_no_stage();
        }
        assert_eq!(base.containers(), "");
        sandbox.expect("stagelog status deaf", 0, "its last run was interrupted");
    }
    sandbox.append("stagelog.toml", "timeout = 3");
    sandbox.expect("stagelog run", 1, "ran past its timeout");
    assert_eq!(
        (base.containers(), sandbox.last("stage.failed")["cause"].as_str()),
        (String::new(), Some("timed-out"))
    );
}

#[test]
fn a_replay_uses_the_recorded_id_wherever_the_tag_has_gone() {
    let stages = "[stage.inside]\nimage = 'base'\nrun = 'ls /bin > tools'\nout = 'tools'\n[stage.outside]\nrun = 'touch x'\nout = 'x'";
    let Some((base, sandbox)) = Base::with_pipeline(stages) else { return };
    sandbox.ok("stagelog run");
    sandbox.ok(&format!("head -c 1024 /dev/zero | docker import --change 'LABEL test={0}' - {0}", base.tag));
    assert_eq!(sandbox.verdicts("", 0), "base:observed inside:identical outside:identical");
    assert_eq!(sandbox.verdicts("--on docker", 3), "base:observed inside:identical outside:not-replayable");
    assert_eq!(sandbox.verdicts("--on local inside", 1), "inside:diverged");
}

#[test]
fn a_strangers_command_runs_only_in_a_container_that_reaches_nothing() {
    let stage = |name: &str, keys: &str| {
        format!("[stage.{name}]\nimage = 'base'\nrun = 'echo > {name}'\nout = '{name}'\n{keys}\n")
    };
    let stages = [stage("shut", ""), stage("online", "network = true"), stage("nosy", "secrets = 'HOME'")];
    let Some((_base, sandbox)) = Base::with_pipeline(&stages.concat()) else { return };
    sandbox.ok("stagelog run; rm -r ~/.config");
    assert_eq!(
        sandbox.verdicts("", 3),
        "base:observed shut:identical online:not-replayable nosy:not-replayable"
    );
    assert_eq!(sandbox.verdicts("--on local shut", 3), "shut:not-replayable");
    assert_eq!(sandbox.verdicts("--allow-commands online nosy", 0), "online:identical nosy:identical");
}

#[test]
fn what_is_excluded_from_an_input_is_out_of_sight() {
    let Some((_base, sandbox)) = Base::with_pipeline("") else { return };
    sandbox.ok("mkdir ../data; touch ../data/a ../data/b.tmp");
    // With no stored copy, a replay has only the live folder, and must show no more of it.
    sandbox.ok(&format!("{CONTAINED} contained --no-store --in ../data --exclude '*.tmp' --out seen -- sh -c 'ls ../data > seen'"));
    assert_eq!(sandbox.read("seen"), "a\n");
    assert_eq!(sandbox.verdicts("job", 0), "job:identical");
}

#[test]
fn what_stands_at_an_output_fares_as_it_would_on_the_host() {
    let Some((_base, sandbox)) = Base::with_pipeline("") else { return };
    sandbox.ok("echo old > log; mkdir state ../big; echo 1 > state/epoch; ln -s ../big far");
    let script = "echo new >> log; cat state/epoch > far/seen; echo 2 > state/epoch; echo > far/key; chmod 600 far/key";
    sandbox
        .ok(&format!("umask 002; {CONTAINED} contained --out log --out state --out far --persist log --persist state -- sh -c '{script}'"));
    assert_eq!(
        sandbox.ok("cat log state/epoch ../big/seen; stat -c %a far/seen far/key"),
        "old\nnew\n2\n1\n664\n600\n"
    );
    assert!(sandbox.path("far").is_symlink());
    sandbox.expect(&format!("{CONTAINED} contained --out log -- sh -c :"), 125, "did not write log");
}

#[test]
fn the_container_of_a_killed_worker_goes_when_the_next_one_starts() {
    let Some((base, sandbox)) = Base::with_pipeline("[stage.job]\nimage = 'base'\nrun = 'sleep 600'") else {
        return;
    };
    let run = sandbox.start("setsid stagelog run");
    until("a container", || !base.running().is_empty());
    run.kill_group();
    sandbox.edit("stagelog.toml", "600", "0");
    sandbox.ok("stagelog run");
    until("the orphan's end", || base.containers().is_empty());
}
