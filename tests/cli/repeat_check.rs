//! `bench compare` in the form that CI jobs call, which must not change.

use crate::sandbox::{Sandbox, has_python};

const COMPARE: &str = "stagelog bench compare --first a.json --second b.json --output out.json";

pub fn rows(times: &[(u32, &str)]) -> String {
    let row = |(tp, time): &(u32, &str)| {
        format!(r#"{{"tensor_parallel_size": {tp}, "config": {{"batch_spec": "q2k"}}, "mean_time": {time}}}"#)
    };
    format!(r#"{{"rows": [{}]}}"#, Vec::from_iter(times.iter().map(row)).join(", "))
}

fn agreeing() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("a.json", rows(&[(1, "199"), (2, "0.5")]));
    sandbox.write("b.json", rows(&[(1, "201"), (2, "0.5")]));
    sandbox
}

#[test]
fn its_report_and_stdout_are_pythons_byte_for_byte() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    assert_eq!(sandbox.ok("python $ORACLES/repeat_check.py"), "FAIL PASS\n");
    assert!(!sandbox.has(".stagelog"));
}

#[test]
fn bad_input_names_its_row_and_leaves_no_stale_pass() {
    let sandbox = agreeing();
    sandbox.ok("cp b.json good.json");
    let mut damages = Vec::from(
        ["NaN", "Infinity", "1e999", "0", "-1", r#""fast""#, "null"]
            .map(|time| format!("sed -i 's/0.5/{time}/' b.json")),
    );
    damages.extend(
        [
            r#"sed -i 's/0.5/null, "error": "CUDA out of memory"/' b.json"#,
            r#"sed -i 's/0.5/0.5, "error": "0"/' b.json"#,
            r#"sed -i 's/size": 2/size": "1"/' b.json"#,
            r#"sed -i 's/size": 2/size": 4/' b.json"#,
            r#"sed -i 's/size": 2/size": 2.5/' b.json"#,
            r#"echo '{"rows": []}' > b.json"#,
            "echo '{}' > b.json",
            "truncate -s 50 b.json",
            "rm b.json",
        ]
        .map(str::to_owned),
    );
    for damage in damages {
        assert_eq!(
            sandbox.ok(&format!("cp good.json b.json; {COMPARE}")),
            "{\"status\": \"PASS\", \"max\": 0.01}\n"
        );
        sandbox.show(&format!("{damage}; {COMPARE}"));
        assert!(!sandbox.has("out.json"), "{damage}");
    }
    sandbox.assert_transcript("bench_refusals");
}

#[test]
fn bad_usage_leaves_no_stale_pass_either_and_removes_no_input() {
    let sandbox = agreeing();
    for flags in [
        "--max-relative-difference nan",
        "--max-relative-difference -1",
        "--max-relative-difference 5%",
        "--second",
    ] {
        sandbox.expect(&format!("{COMPARE}; {COMPARE} {flags}"), 2, "error");
        assert!(!sandbox.has("out.json"), "{flags}");
    }
    sandbox.expect(&COMPARE.replace("out.json", "./b.json"), 2, "both an input and the output");
    sandbox.ok("mkdir runs; cp b.json runs; echo PASSWORD > notes");
    sandbox.expect(
        "stagelog bench compare --first a.json --second runs --output runs/b.json",
        2,
        "both an input and the output",
    );
    sandbox.expect("stagelog bench compare --first a.json --output notes", 2, "--second");
    assert_eq!(sandbox.read("runs/b.json") + &sandbox.read("notes"), sandbox.read("b.json") + "PASSWORD\n");
    sandbox.expect(
        "touch runs/more.out; stagelog bench compare --first a.json --second runs",
        0,
        "passed over: more.out",
    );
    sandbox.expect(&COMPARE.replace("out.json", "/dev/stdout"), 0, "first_mean_s");

    sandbox.write("a.json", rows(&[(1, "1e308")]));
    sandbox.write("b.json", rows(&[(1, "1.7e308")]));
    sandbox.expect(COMPARE, 1, "FAIL");
}

#[test]
fn it_appends_to_a_ledger_if_it_may() {
    let sandbox = agreeing();
    sandbox.ok(&format!("stagelog init; {COMPARE}"));
    let compared = sandbox.last("benchmark.compared");
    assert_eq!(sandbox.object(&compared["second_files"][0]["object"]), sandbox.read("b.json"));
    assert_eq!(sandbox.object(&compared["report"]), sandbox.read("out.json"));
    sandbox.expect(&format!("{COMPARE} --key none.pem"), 0, "nothing will be appended");
    sandbox.expect("rm -r .stagelog/objects/*; stagelog verify --objects", 3, "needed by event 1");
}
