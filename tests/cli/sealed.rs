//! A replay says what it borrowed, changes none of the user's files, and under `--sealed` borrows nothing.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, has_python};

/// Returns a sandbox, if this host has the namespaces that a seal needs.
fn sealable() -> Option<Sandbox> {
    let sandbox = Sandbox::new();
    if sandbox.has_namespaces() { Some(sandbox) } else { None }
}

fn sealable_with_python() -> Option<Sandbox> {
    if has_python() { sealable() } else { None }
}

#[track_caller]
fn replayed(sandbox: &Sandbox, arguments: &str, code: i32) -> Value {
    sandbox.run(&format!("stagelog replay --json {arguments}")).exits(code).json()["stages"][0].take()
}

#[track_caller]
fn assert_sealed(sandbox: &Sandbox, stage: &str) {
    for flag in ["", "--sealed"] {
        let result = replayed(sandbox, &format!("{stage} {flag}"), 0);
        assert_eq!((&result["sealed"], &result["borrowed"]), (&json!(true), &json!([])), "{flag}");
    }
}

#[test]
fn a_file_outside_the_record_is_borrowed_until_it_is_declared() {
    let Some(sandbox) = sealable() else { return };
    let in_tmp = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    let in_memory = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let home = sandbox.root().join("home");
    for (spelling, path) in [
        ("~/table.csv".to_owned(), home.join("table.csv")),
        ("$HOME/.cache/huggingface/hub/model.bin".to_owned(), home.join(".cache/huggingface/hub/model.bin")),
        (in_tmp.path().display().to_string(), in_tmp.path().to_owned()),
        (in_memory.path().display().to_string(), in_memory.path().to_owned()),
    ] {
        let path = path.to_str().unwrap();
        sandbox.write(path, "weights");
        sandbox.write("read.sh", format!("cat {spelling} > o"));
        sandbox.ok("stagelog record a --out o -- sh -e read.sh");

        let open = replayed(&sandbox, "", 0);
        assert_eq!((&open["verdict"], &open["sealed"]), (&json!("identical"), &json!(false)));
        assert_eq!(open["borrowed"], json!([{"kind": "file", "name": path}]));
        let sealed = replayed(&sandbox, "--sealed", 1);
        assert_eq!(sealed["needed"], open["borrowed"], "{sealed}");

        sandbox.ok(&format!("stagelog record a --in {path} --out o -- sh -e read.sh; echo other > {path}"));
        assert_sealed(&sandbox, "a");
        // Another user has another home folder, and none of these files.
        sandbox.ok(&format!(
            "rm {path}; HOME=$SANDBOX/tmp stagelog replay --sealed --key ~/.config/stagelog/key.pem"
        ));
    }
}

#[test]
fn what_was_borrowed_is_signed_and_shown_everywhere_but_never_hashed() {
    let Some(sandbox) = sealable() else { return };
    sandbox.ok("echo hunter2-0815 > ~/.netrc; stagelog record a --out o -- sh -c 'wc -l < ~/.netrc > o'");
    let netrc = format!("{}/home/.netrc", sandbox.root().display());
    sandbox
        .expect("stagelog replay --junit ../junit.xml", 0, "identical      a (not sealed)")
        .says(&format!(r#"in = ["{netrc}"]"#))
        .says("warning: the rerun of a borrowed");
    let signed = sandbox.last("stage.replayed");
    assert_eq!((&signed["sealed"], &signed["borrowed"][0]["name"]), (&json!(false), &json!(netrc)));

    sandbox.expect("stagelog report -o ../report.html", 0, "with caveats");
    for file in ["../junit.xml", "../report.html"] {
        let text = sandbox.read(file);
        assert!(text.contains("not sealed") && text.contains(&format!("it borrowed {netrc}")), "{file}");
    }
    let envelope = sandbox.json("stagelog attest a");
    let statement = BASE64_STANDARD.decode(envelope["payload"].as_str().unwrap()).unwrap();
    let statement: Value = serde_json::from_slice(&statement).unwrap();
    let attested = &statement["predicate"]["buildDefinition"]["internalParameters"]["replays"][0];
    assert_eq!((&attested["sealed"], &attested["borrowed"]), (&json!(false), &signed["borrowed"]));
    sandbox.run("grep -r -e hunter2 -e $(sha256sum < ~/.netrc | cut -c-64) .stagelog").exits(1);
}

#[test]
fn a_web_server_is_borrowed_until_a_stage_acquires_from_it() {
    let Some(sandbox) = sealable_with_python() else { return };
    sandbox.write("../www/data", "1");
    let (_server, url) = sandbox.host("../www");
    let fetch = format!("import urllib.request as u; u.urlretrieve('{url}data', 'o')");
    sandbox.write("fetch.py", fetch);
    sandbox.ok("stagelog record a --out o -- python fetch.py");
    let address = url.trim_start_matches("http://").trim_end_matches('/');
    let server = json!([{"kind": "network", "name": address}]);
    assert_eq!(replayed(&sandbox, "", 0)["borrowed"], server);
    sandbox.requests();
    assert_eq!(replayed(&sandbox, "--sealed", 1)["needed"], server);
    assert_eq!(sandbox.requests(), "");

    sandbox.write(
        "stagelog.toml",
        format!(
            "stage.source = {{ kind = 'acquire', url = '{url}data', out = 'data' }}
             stage.b = {{ run = 'cp data p', in = 'data', out = 'p' }}"
        ),
    );
    sandbox.ok("stagelog run");
    assert_sealed(&sandbox, "b");
    assert_eq!(replayed(&sandbox, "source --refetch", 0)["sealed"], false);
}

#[test]
fn a_live_service_is_borrowed_and_stays_within_reach_of_an_open_replay() {
    let Some(sandbox) = sealable_with_python() else { return };
    let path = sandbox.root().join("service");
    let _service = std::os::unix::net::UnixListener::bind(&path).unwrap();
    sandbox.write(
        "call.py",
        format!("import socket; socket.socket(socket.AF_UNIX).connect({path:?}); open('o', 'w')"),
    );
    sandbox.ok("stagelog record a --out o -- python call.py");
    assert_eq!(replayed(&sandbox, "", 0)["borrowed"], json!([{"kind": "service", "name": path}]));
    assert_eq!(replayed(&sandbox, "--sealed", 1)["needed"][0]["kind"], "service");
}

const SOUND: &str = r#"
import multiprocessing, os, socket, tempfile, numpy
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
for folder in ["/tmp", "/dev/shm", os.path.expanduser("~")]:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        open(file.name).read()
with multiprocessing.Pool(1) as pool:
    numpy.save("o.npy", pool.map(abs, [-1, 2]))
"#;

#[test]
fn a_sound_stage_is_sealed_with_its_packages_its_own_server_and_its_temporary_files() {
    let Some(sandbox) = sealable_with_python() else { return };
    sandbox.write("sound.py", SOUND);
    sandbox.ok("stagelog record a --out o.npy -- python sound.py");
    assert_sealed(&sandbox, "a");
}

#[test]
fn a_file_that_no_package_lists_does_not_pass_as_part_of_the_environment() {
    let Some(sandbox) = sealable_with_python() else { return };
    sandbox.ok(
        "python -m venv --without-pip ../venv; cd ../venv/lib/python*/site-packages; echo x = 1 > dropped.py",
    );
    sandbox
        .ok("stagelog record a --out o -- $SANDBOX/venv/bin/python -Bc 'import dropped; open(\"o\", \"w\")'");
    assert!(replayed(&sandbox, "", 0)["borrowed"][0]["name"].as_str().unwrap().ends_with("/dropped.py"));
    sandbox.expect("stagelog replay --sealed", 3, "which no installed package lists");
}

/// Writes in every way that it can to files outside its project, and never fails over that.
const SCRIBBLER: &str = r#"
set +e
echo theirs > $top/disk/result; echo more >> ~/notes; rm ~/old; chmod 600 ~/notes; touch $top/new /dev/shm/$name
echo done > o
"#;

#[test]
fn no_replay_changes_a_file_of_the_user_who_need_not_be_root() {
    let Some(sandbox) = sealable() else { return };
    let name = sandbox.root().file_name().unwrap().display().to_string();
    sandbox.write("scribble.sh", format!("top={}; name={name}{SCRIBBLER}", sandbox.root().display()));
    sandbox.ok(&format!(
        "mkdir ../disk; stagelog record a --out o -- sh scribble.sh; rm ../new /dev/shm/{name}"
    ));
    sandbox
        .ok("echo mine | tee ../disk/result ~/notes ~/old; chmod 644 ~/notes; cp $(command -v stagelog) ..");

    let another_user = "if [ $(id -u) = 0 ]; then chown -R 4321:4321 $SANDBOX; as='setpriv --reuid 4321 --regid 4321 --clear-groups'; fi";
    for who in ["true", another_user] {
        for flag in ["", "--sealed"] {
            let ended = sandbox.expect(
                &format!("{who}; $as ../stagelog replay {flag} --allow-commands"),
                0,
                "identical",
            );
            assert!(!ended.stderr.contains("cannot keep"), "{ended}");
            let state = format!(
                "cat ../disk/result ~/notes ~/old; stat -c %a ~/notes; ls -A ../tmp; test ! -e ../new -a ! -e /dev/shm/{name}"
            );
            assert_eq!(sandbox.ok(&state), "mine\nmine\nmine\n644\n", "{who} {flag}");
        }
    }
}

#[test]
fn a_host_that_cannot_enforce_or_tell_says_so() {
    let Some(sandbox) = sealable().filter(|sandbox| sandbox.finds("strace")) else { return };
    sandbox.ok("stagelog record a --out o -- touch o");
    // In a user namespace that may have no further ones, and with no rights, no mount namespace can be made.
    let confined = "unshare --map-root-user sh -c 'echo 0 > /proc/sys/user/max_user_namespaces; \
                    exec setpriv --bounding-set -all --inh-caps -all \"$@\"' -";
    sandbox.expect(
        &format!("{confined} stagelog replay"),
        0,
        "warning: this host cannot keep a rerun from changing",
    );
    sandbox.expect(&format!("{confined} stagelog replay --sealed"), 3, "this host cannot seal");

    // A process can have but one tracer.
    let untraceable =
        sandbox.expect("strace -f -o /dev/null -e trace=none stagelog replay --json", 0, "was not checked");
    assert_eq!(untraceable.json()["stages"][0]["sealed"], json!(null));
}

#[test]
fn a_command_that_traces_others_still_replays_and_is_not_called_sealed() {
    let Some(sandbox) = sealable().filter(|sandbox| sandbox.finds("strace")) else { return };
    sandbox.ok("stagelog record a --out o -- strace -o /dev/null touch o");
    sandbox.expect("stagelog replay", 0, "identical      a (not known to be sealed)");
    sandbox.expect("stagelog replay --sealed", 3, "cannot pass as sealed");
}

#[test]
fn a_replay_keeps_the_devices_and_libraries_of_its_own_host() {
    let sandbox = Sandbox::new();
    let show = "sh -c 'echo [$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $LD_LIBRARY_PATH $TZ] >&2; touch o'";
    sandbox.ok(&format!(
        "CUDA_VISIBLE_DEVICES=3 LD_LIBRARY_PATH=/theirs TZ=UTC stagelog record a --out o -- {show}"
    ));
    let seen = |variables: &str| {
        sandbox.ok(&format!("{variables} stagelog replay"));
        sandbox.object(&sandbox.last("stage.replayed")["evidence"]["stderr"])
    };
    assert_eq!(
        seen("CUDA_VISIBLE_DEVICES=5 CUDA_DEVICE_ORDER=PCI_BUS_ID LD_LIBRARY_PATH=/ours TZ=CET"),
        "[5 PCI_BUS_ID /ours UTC]\n"
    );
    assert_eq!(seen(""), "[ UTC]\n");
}

#[test]
fn a_traced_stage_of_a_pipeline_finds_its_gaps_and_goes_stale_with_what_it_read() {
    let sandbox =
        Sandbox::with_pipeline("stage.a = { run = 'sh make.sh', in = 'make.sh', out = 'o', trace = true }");
    sandbox.write("make.sh", "cat helper > o; cat ~/.cache/model .git/HEAD > /dev/null 2>&1 || true");
    sandbox.ok("echo 1 > helper; mkdir .git ~/.cache; touch .git/HEAD ~/.cache/model");
    sandbox
        .expect("stagelog run", 0, "it read helper")
        .says("home/.cache/model outside the project")
        .says("it read .git");
    assert_eq!(sandbox.outcomes("", 0), "a:up-to-date");
    let replay = sandbox.expect("stagelog replay", 0, "identical");
    assert!(!replay.stderr.contains("other settings"), "{replay}");
    sandbox.expect("echo 2 > helper; stagelog status", 0, "input helper changed");
    assert_eq!(sandbox.outcomes("", 0), "a:ran");

    sandbox.write("stagelog.toml", "stage.a = { run = 'true', image = 'base', trace = true }");
    sandbox.expect("stagelog run", 2, "only a command on the host can be traced");
}

/// Returns the name of each thing that `--vary` blames. It must find no other cause.
#[track_caller]
fn blamed(sandbox: &Sandbox, code: i32) -> Vec<String> {
    let report = replayed(sandbox, "--vary --error-rate 0.25", code);
    let mut names = Vec::new();
    for cause in report["vary"]["causes"].as_array().unwrap() {
        assert_eq!(cause["cause"], "borrowed", "{report:#}");
        names.push(cause["name"].as_str().unwrap().to_owned());
    }
    names
}

#[test]
fn vary_blames_the_borrowed_file_that_matters_and_no_other() {
    let Some(sandbox) = sealable() else { return };
    sandbox.write("fit.sh", "cat ~/.settings > /dev/null; cat ~/cached > o || echo fresh > o");
    sandbox.ok("echo 1 | tee ~/.settings ~/cached; stagelog record a --out o -- sh fit.sh");
    let cached = format!("{}/home/cached", sandbox.root().display());
    assert_eq!(blamed(&sandbox, 1), [cached]);
    assert_eq!(sandbox.read("../home/cached"), "1\n");

    sandbox.ok("rm ~/cached; stagelog record a --out o -- sh fit.sh");
    sandbox.expect("stagelog replay --vary", 0, "no effect      borrowed");
}

#[test]
fn vary_blames_a_server_whose_answer_has_changed() {
    let Some(sandbox) = sealable_with_python() else { return };
    sandbox.write("../www/data", "1");
    let (_server, url) = sandbox.host("../www");
    sandbox.ok(&format!("stagelog record a --out o -- curl --silent --fail --output o {url}data"));
    sandbox.write("../www/data", "2");
    assert_eq!(blamed(&sandbox, 1), [url.trim_start_matches("http://").trim_end_matches('/')]);
}

#[test]
fn a_virtualenv_in_the_project_is_held_to_its_packages_lists_too() {
    let Some(sandbox) = sealable_with_python() else { return };
    sandbox
        .ok("make-venv .venv; cd .venv/lib/python*/site-packages; mkdir faces; echo 1 > faces/weights.pth");
    sandbox.write(
        "run.sh",
        ".venv/bin/python -c 'print(1)'; cat .venv/lib/*/site-packages/faces/weights.pth > o",
    );
    sandbox.expect("stagelog record a --trace --out o -- sh run.sh", 0, "faces/weights.pth");
    let ended = sandbox.expect("stagelog replay", 0, "(not sealed)").says("faces/weights.pth");
    ended.says("its record has no lock of");
    sandbox.expect("stagelog replay --sealed", 3, "which no installed package lists");
    sandbox.expect("stagelog replay --rebuild", 3, "not-replayable");
}

#[test]
fn a_commands_own_cache_logs_and_locks_are_not_borrowed_but_a_marker_is() {
    let Some(sandbox) = sealable() else { return };
    let own = "mkdir ~/new; echo 1 > ~/new/a; mv ~/new ~/cache; cat ~/cache/a > o; echo >> ~/log; true 3<> ~/lock; rm -r ~/cache";
    sandbox.ok(&format!("echo old > ~/log; touch ~/lock; stagelog record a --out o -- sh -ec '{own}'"));
    assert_sealed(&sandbox, "a");

    for (script, name) in [
        ("ln -s ~/data ~/link; cat ~/link/a > o; rm ~/link", "link/a"),
        ("test -e ~/log; echo > ~/log; echo > o", "log"),
    ] {
        sandbox.ok(&format!(
            "mkdir -p ~/data; echo 1 > ~/data/a; stagelog record a --out o -- sh -ec '{script}'"
        ));
        sandbox.expect("stagelog replay", 0, "(not sealed)").says(&format!("home/{name}"));
    }
}
