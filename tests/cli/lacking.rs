//! A stage that this host cannot try is `not-replayable`, and one that broke is never excused.

use serde_json::json;

use crate::sandbox::{Sandbox, has_python};

/// Makes a virtualenv beside the project, whose package `imaging-kit` has the module `pixels`.
fn with_package() -> Option<Sandbox> {
    let sandbox = has_python().then(Sandbox::new)?;
    sandbox.ok("python -m venv --without-pip ../venv; ln -s $SANDBOX/venv/lib/*/site-packages ../site");
    sandbox.write("../site/pixels.py", "N = 4");
    sandbox.write("../site/imaging_kit-1.2.dist-info/RECORD", "pixels.py,,\n");
    Some(sandbox)
}

const RECORD: &str = "stagelog record train --out o -- $SANDBOX/venv/bin/python -B train.py";
const UNINSTALL: &str = "mkdir ../away; mv ../site/* ../away";

#[test]
fn a_missing_package_is_named_with_its_version_and_does_not_stay_in_the_report() {
    let Some(sandbox) = with_package() else { return };
    sandbox.write("train.py", "import pixels\nopen('o', 'w').write(str(pixels.N))");
    sandbox.ok(&format!("{RECORD}; {UNINSTALL}"));
    sandbox.expect(
        "stagelog replay",
        3,
        "it imports the package imaging-kit 1.2, which is not on this machine",
    );
    assert_eq!(sandbox.last("stage.replayed")["verdict"], "not-replayable");
    sandbox.expect(
        "mv ../away/* ../site; stagelog replay; stagelog report",
        0,
        "every stage passed its replay",
    );
}

#[test]
fn a_missing_package_excuses_no_other_failure() {
    let Some(sandbox) = with_package() else { return };
    sandbox.write("helper.py", "");
    for failing_line in ["import helper", "open('helper.py')"] {
        let optional = "import traceback\ntry:\n import pixels\nexcept ImportError:\n traceback.print_exc()";
        sandbox.write("train.py", format!("{optional}\n{failing_line}\nopen('o', 'w')"));
        sandbox.ok(&format!("{RECORD}; {UNINSTALL}"));
        sandbox.expect("stagelog replay", 1, "it seems to need helper.py");
        sandbox.ok("mv ../away/* ../site; rmdir ../away");
    }
    // A package in the project is an input, which this stage has not declared.
    sandbox.write("train.py", "import pixels\nopen('o', 'w')");
    sandbox.ok(&format!("mkdir vendor; mv ../site/* vendor; PYTHONPATH=vendor {RECORD}"));
    assert_eq!(sandbox.verdicts("", 1), "train:diverged");
}

/// Earlier releases signed `diverged` for a missing package, and those verdicts stay in their ledgers.
#[test]
fn the_report_forgets_a_signed_divergence_only_if_its_log_shows_a_missing_package() {
    let Some(sandbox) = with_package() else { return };
    sandbox.write("train.py", "import pixels\nopen('o', 'w')");
    // With a namesake on PYTHONPATH in the project, this release signs such a verdict too.
    sandbox.ok(&format!("PYTHONPATH=lib {RECORD}; {UNINSTALL}; mkdir lib; touch lib/pixels.py"));
    assert_eq!(sandbox.verdicts("", 1), "train:diverged");
    sandbox.expect("stagelog report", 0, "1 of 1 stage diverged");
    sandbox.expect(
        "mv ../away/* ../site; stagelog replay; stagelog report",
        0,
        "every stage passed its replay",
    );
    assert!(sandbox.read("report.html").contains("its host lacked the package imaging-kit 1.2"));

    sandbox.ok("echo 'raise KeyError' > ../site/pixels.py; fails 1 stagelog replay; : > ../site/pixels.py");
    sandbox.expect("stagelog replay; stagelog report", 0, "1 of 1 stage diverged");
}

#[test]
fn a_program_that_a_script_calls_may_be_missing_but_one_of_the_project_may_not() {
    let sandbox = Sandbox::new();
    sandbox.ok(r#"mkdir ../bin bin; echo 'echo 1' | tee ../bin/outer bin/inner; chmod +x ../bin/* bin/*
        echo 'outer > a' > a.sh; echo 'inner > b' > b.sh; touch flag
        PATH=$SANDBOX/bin:bin:$PATH
        stagelog record host --out a -- sh a.sh
        stagelog record project --out b -- sh b.sh
        stagelog record branch --out c -- sh -c 'touch c; test -e fla? || never-installed'
        rm ../bin/outer"#);
    let ended = sandbox.run("stagelog replay --json").exits(1);
    assert_eq!(ended.stages("verdict"), "host:not-replayable project:diverged branch:diverged");
    assert_eq!(ended.json()["stages"][0]["reason"], json!("the program outer is not on this machine"));
}

#[test]
fn a_lack_that_a_pipe_or_a_script_hides_counts_unless_the_recorded_run_had_it_too() {
    let Some(sandbox) = with_package() else { return };
    sandbox.write("train.py", "import pixels\nprint(pixels.N)");
    sandbox.ok(&format!(
        r#"mkdir ../bin; echo 'echo 1' > ../bin/outer; chmod +x ../bin/outer; PATH=$SANDBOX/bin:$SANDBOX/venv/bin:$PATH
        echo "python -B train.py | cat > a" > a.sh
        echo 'outer > b; true' > b.sh; echo 'never-installed; date +%N > c' > c.sh
        mkdir lib; touch lib/helper.py; echo 'import sys; sys.path.append("lib"); import helper' > own.py
        echo 'python -B own.py && touch d' > d.sh
        stagelog record piped --in train.py --out a -- sh a.sh
        stagelog record own --in own.py --out d -- sh d.sh
        stagelog record script --out b -- sh b.sh
        stagelog record clock --out c -- sh c.sh
        rm ../bin/outer; {UNINSTALL}"#
    ));
    assert_eq!(
        sandbox.verdicts("", 1),
        "piped:not-replayable own:diverged script:not-replayable clock:diverged"
    );
}
