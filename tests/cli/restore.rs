//! Getting a whole run back, and keeping it from `gc`.

use ledger_schema::Digest;
use serde_json::{Value, json};

use crate::{
    forge,
    sandbox::{JOURNAL, Sandbox},
};

const PIPELINE: &str = "
stage.clean = { run = 'sh src/clean.sh > clean', in = ['src', 'raw', '../shared'], out = 'clean', exclude = '*.tmp' }
stage.train = { run = 'mkdir model; sh train.sh > model/weights', in = ['train.sh', 'clean'], out = 'model' }
";

/// Runs the pipeline, changes all of its sources, and runs it again. Returns the id of the first run.
fn with_two_runs() -> (Sandbox, Value) {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.write("src/clean.sh", "cat raw");
    sandbox.ok(
        "echo 1 > raw; echo 'echo old $(cat clean)' > train.sh; echo s > ../shared; ln -s clean.sh src/link",
    );
    let first = sandbox.json("stagelog run --json")["run"].take();
    sandbox.ok("echo 2 > raw; echo 'echo new $(cat clean)' > train.sh; echo >> src/clean.sh; rm src/link");
    sandbox.ok("echo helper > src/added; echo mine > src/notes.tmp; stagelog run");
    (sandbox, first)
}

fn listing(sandbox: &Sandbox, folder: &str) -> String {
    sandbox.ok(&format!("cd {folder}; find . -name .stagelog -prune -o -not -type d -print | sort | xargs"))
}

#[test]
fn a_whole_run_comes_back_into_the_project() {
    let (sandbox, first) = with_two_runs();
    sandbox.ok("echo unsaved >> train.sh");
    let restored = sandbox.json(&format!("stagelog restore --run {first} --inputs --json"));
    assert_eq!(
        (restored["inputs"].as_array().unwrap().len(), restored["outputs"].as_array().unwrap().len()),
        (4, 2)
    );
    assert_eq!(sandbox.ok("cat raw model/weights; ls src"), "1\nold 1\nclean.sh\nlink\nnotes.tmp\n");
    assert_eq!(
        sandbox.ok("cat .stagelog/aside/src.*/added; tail -1 .stagelog/aside/train.sh.*"),
        "helper\nunsaved\n"
    );
    assert_eq!(sandbox.ok("stagelog run --force >&2; cat model/weights"), "old 1\n");

    let again = sandbox.expect("stagelog restore --inputs", 0, "set aside from train.sh");
    assert!(!again.stdout.contains("restored"), "{again}");
}

#[test]
fn a_path_stands_for_its_stage_or_for_one_input() {
    let (sandbox, first) = with_two_runs();
    sandbox.expect("stagelog restore raw", 2, "recorded only as an input").says("--inputs");
    sandbox.ok(&format!("stagelog restore raw --inputs --run {first}"));
    assert_eq!(sandbox.ok("cat raw clean"), "1\n2\n");
    sandbox.ok("stagelog restore model --inputs --into ../one");
    assert_eq!(listing(&sandbox, "../one"), "./clean ./model/weights ./train.sh\n");
}

#[test]
fn an_input_that_lies_in_an_output_folder_comes_back_with_it() {
    let sandbox = Sandbox::with_pipeline(
        "stage.a = { run = 'echo 1 > d/model', out = 'd' }
         stage.b = { run = 'cp d/model o', in = 'd/model', out = 'o' }",
    );
    sandbox
        .ok("mkdir ../disk; ln -s ../disk d; stagelog run; echo mine > d/model; stagelog restore --inputs");
    assert_eq!(sandbox.read("../disk/model"), "1\n");
}

#[test]
fn an_input_outside_the_project_is_never_written_there() {
    let (sandbox, _) = with_two_runs();
    sandbox
        .expect("echo changed > ../shared; stagelog restore --inputs", 3, "outside the project")
        .says("--into");
    sandbox.expect("stagelog restore clean --inputs --into copy", 0, "lay outside the project, and is at");
    assert_eq!(sandbox.ok("cat ../shared copy/_outside/$SANDBOX/shared"), "changed\ns\n");

    sandbox.ok("mv raw ../raw; ln -s ../raw raw; echo theirs > ../raw; echo s > ../shared");
    sandbox.expect("stagelog restore --inputs", 3, "raw: it is not as it was recorded");
    assert_eq!(sandbox.read("../raw"), "theirs\n");
}

#[test]
fn an_auditor_reads_an_old_run_from_an_export() {
    let (sandbox, first) = with_two_runs();
    sandbox.ok(&format!("stagelog pin {first}; stagelog export ../site"));
    sandbox.ok("stagelog key show > ../founder.key; mkdir ../auditor");
    let before = sandbox.ok("find ../site -printf '%p %T@\\n' | sort");
    let restore = format!(
        "cd ../auditor; HOME=$PWD stagelog restore --ledger ../site --run {first} --inputs --into run"
    );
    sandbox.expect(
        &format!("{restore} --trust $(stagelog key new --key ../other.pem)"),
        4,
        "not the key you trust",
    );
    assert!(!sandbox.has("../auditor/run/raw"));

    sandbox.ok(&format!("{restore} --trust ../founder.key"));
    assert_eq!(
        sandbox.ok("cd ../auditor/run; sh src/link; sh train.sh; cat model/weights"),
        "1\nold 1\nold 1\n"
    );
    assert_eq!(sandbox.ok("ls -A ../auditor"), "run\n");
    assert_eq!(sandbox.ok("find ../site -printf '%p %T@\\n' | sort"), before);
}

#[test]
fn the_whole_project_as_an_input_is_merged_and_git_is_left_alone() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir -p .git/hooks; echo old > .git/hooks/pre-commit; echo 1 > a");
    sandbox.ok("stagelog record all --in . --out o -- cp a o");
    sandbox.ok("echo 2 > a; echo new > .git/hooks/pre-commit; echo begun > new; rm o");
    sandbox.expect("stagelog restore --inputs", 0, "did not have these, and they stay: new");
    assert_eq!(sandbox.ok("cat a o new .git/hooks/pre-commit"), "1\n1\nbegun\nnew\n");
    sandbox.ok("stagelog restore --inputs --into ../copy");
    assert_eq!(listing(&sandbox, "../copy"), "./a ./o\n");
}

#[test]
fn a_strangers_export_cannot_write_outside_the_destination() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir ../victim ../auditor");
    // The first stage brings a link to the victim's folder, and the second writes through that link.
    sandbox.ok("stagelog record a --out link -- ln -s $SANDBOX/victim link");
    sandbox.ok("stagelog record b --out d -- sh -c 'mkdir d; ln -s $SANDBOX/victim d/inner'");
    sandbox.ok("stagelog record c --out pnk1/x --out p/inner/y --out .gat/config -- sh -c \
                'mkdir -p pnk1 p/inner .gat; echo 1 | tee pnk1/x p/inner/y .gat/config'");
    let forged =
        |line: String| line.replace("pnk1", "link").replace("p/inner", "d/inner").replace(".gat", ".git");
    let lines = forge::resigned(sandbox.lines().into_iter().map(forged), &sandbox.key());
    let origin = sandbox.last("ledger.created")["origin"].take();
    sandbox.write(JOURNAL, lines.concat());
    sandbox
        .write(".stagelog/checkpoint", forge::checkpoint(origin.as_str().unwrap(), &lines, &sandbox.key()));
    sandbox.ok("rm -r .stagelog/log .stagelog/seal; stagelog export ../site");

    for destination in ["--into run", ""] {
        for _ in 0..2 {
            let restore = format!("cd ../auditor; stagelog restore --ledger ../site {destination}");
            sandbox.expect(&restore, 2, "a link in a recorded folder").says("belongs to git");
        }
    }
    assert_eq!(sandbox.ok("ls ../victim; find ../auditor -name .git"), "");
}

#[test]
fn a_pinned_run_outlasts_gc() {
    let (sandbox, first) = with_two_runs();
    let collect_and_restore = format!(
        "stagelog gc --keep-runs 1 --keep-within 0; stagelog restore --run {first} --inputs --into $(mktemp -d)"
    );
    sandbox.expect(&format!("stagelog pin {first}; stagelog pin {first}"), 0, ": clean, train");
    assert_eq!(sandbox.events("--kind run.pinned").len(), 1);
    assert_eq!(
        sandbox.json("stagelog pin --json")["pinned"],
        json!([{"run": first, "stages": ["clean", "train"]}])
    );
    sandbox.ok(&collect_and_restore);

    sandbox.expect(&format!("stagelog pin --remove {first}"), 0, "no run is pinned");
    sandbox.expect("stagelog pin --remove train", 2, "is not pinned");
    sandbox.expect("stagelog pin trian", 2, "did you mean `train`?");
    sandbox.expect(&collect_and_restore, 3, "dropped");
    sandbox.expect(&format!("stagelog pin {first}"), 0, "cannot keep what the store does not have");
    sandbox.ok("stagelog export ../site; stagelog verify ../site --objects; stagelog verify --objects");
}

#[test]
fn an_export_that_lacks_a_file_of_a_pinned_run_does_not_pass() {
    let sandbox = Sandbox::new();
    let record = |text: &str| format!("stagelog record a --out o -- sh -c 'echo {text} > o'");
    sandbox.ok(&format!("{}; stagelog pin a; {}; stagelog export ../site", record("old"), record("new")));
    sandbox.ok("stagelog verify ../site --objects");

    let digest = Digest::of("old\n").to_string();
    sandbox.ok(&format!("rm -f ../site/objects/{}/{}", &digest[..2], &digest[2..]));
    sandbox.expect("stagelog verify ../site --objects", 3, "it is needed by a (recorded at o)");
}

#[test]
fn a_retired_stage_is_called_so_and_comes_back_by_its_run() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog record a --out o -- sh -c 'echo 1 > o'; stagelog retire a; rm o");
    let run = sandbox.events("--kind stage.finished")[0]["run"].as_str().unwrap()[..8].to_owned();
    for subject in ["a", "o"] {
        let refused = sandbox.expect(&format!("stagelog restore {subject}"), 2, "the stage a is retired");
        refused.says(&format!("--run {run}"));
    }
    assert_eq!(sandbox.ok(&format!("stagelog restore a --run {run} >&2; cat o")), "1\n");
}

#[test]
fn only_a_signed_pin_counts() {
    let (sandbox, first) = with_two_runs();
    sandbox.ok(&format!(r#"echo '{{"kind": "run.pinned", "body": {{"run": {first}}}}}' | stagelog append"#));
    assert_eq!(sandbox.json("stagelog pin --json")["pinned"], json!([]));
}
