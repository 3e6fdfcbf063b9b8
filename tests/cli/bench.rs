//! `bench`, past the repeat check: other formats, noise, regressions and history.

use serde_json::json;

use crate::{
    parts::shared,
    repeat_check::rows,
    sandbox::{Sandbox, has_python},
};

fn with_data() -> Option<Sandbox> {
    let data = shared("data/bench")?;
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("ln -s '{}' data", data.display()));
    Some(sandbox)
}

#[test]
fn every_real_file_gives_what_an_independent_reading_does() {
    if !has_python() {
        return;
    }
    let Some(sandbox) = with_data() else { return };
    assert_eq!(sandbox.ok("python $ORACLES/benchmarks.py data"), "27 files agree\n");
}

#[test]
fn real_pairs_are_judged() {
    let Some(sandbox) = with_data() else { return };
    for (first, second, flags, code, text) in [
        (
            "criterion/run1",
            "criterion/run2/estimates.json",
            "--max-relative-difference 0.5",
            0,
            "Batching/crossbeam/1024 mean",
        ),
        ("criterion/change*", "criterion/change*", "", 2, "the change between two runs"),
        ("vllm_serving/tpu_run1*", "vllm_serving/tpu_run2*", "", 0, "mean_ttft_ms"),
        (
            "vllm_serving/tpu_run1*",
            "vllm_serving/gpu_short_rate1*",
            "--regression --metric p99_ttft",
            2,
            "did you mean `p99_ttft_ms`?",
        ),
        (
            "google_benchmark/*run1*",
            "google_benchmark/*run2*",
            "--max-relative-difference 2",
            0,
            "10x1x1/manual_time real_time",
        ),
        ("google_benchmark/*0809*", "google_benchmark/*0910*", "", 2, "Only on the second: none"),
        ("trtexec/*fp32*", "trtexec/*fp16*", "", 1, "inference latencyMs"),
        ("trtexec/*fp32*", "trtexec/*fp16*", "--regression", 0, "PASS"),
        (
            "perf_analyzer/*v2*",
            "perf_analyzer/inception.csv",
            "--regression --metric Inferences/Second",
            1,
            "163.6 inferences/s → 69.2",
        ),
        ("perf_analyzer/inception.csv", "perf_analyzer/*v1*", "--regression", 0, "PASS"),
        ("hyperfine/one.json", "trtexec/*fp16*", "", 2, "the first side is from hyperfine"),
    ] {
        sandbox.expect(
            &format!("stagelog bench compare --first data/{first} --second data/{second} {flags}"),
            code,
            text,
        );
    }
    // As `cargo bench` leaves them.
    sandbox.ok("mkdir -p c/x/change; cp -R data/criterion/run1 c/x/base; cp -R data/criterion/run2 c/x/new; chmod -R u+w c");
    sandbox.ok("cp data/criterion/change* c/x/change/estimates.json");
    assert_eq!(sandbox.ok("stagelog bench show c"), sandbox.ok("stagelog bench show data/criterion/run2"));
}

#[test]
fn a_run_that_failed_or_is_in_another_unit_is_not_misread() {
    let sandbox = Sandbox::new();
    let google = |time: f64, unit: &str| {
        json!({ "benchmarks": [
        { "name": "a_mean", "run_name": "a", "aggregate_name": "mean", "real_time": time, "time_unit": unit },
        { "name": "a_stddev", "run_name": "a", "aggregate_name": "stddev", "repetitions": 9, "real_time": time / 100.0, "time_unit": unit },
    ] })
    };
    sandbox.write("ns", google(2000.0, "ns").to_string());
    sandbox.write("us", google(2.0, "us").to_string());
    sandbox.expect("stagelog bench compare --first ns --second us", 0, "2 µs → 2 µs (0%, 0% to");
    sandbox.write(
        "some",
        json!({ "results": [{ "command": "a", "mean": 1, "median": 1 }, { "command": "b", "mean": 1 }] })
            .to_string(),
    );
    sandbox.expect("stagelog bench show some --metric median", 2, "some, row 1: it has no metric median");
    for failed in [
        json!({ "benchmarks": [{ "name": "a", "error_occurred": true, "real_time": 1, "time_unit": "ns" }] }),
        json!({ "results": [{ "command": "a", "mean": 1, "exit_codes": [0, 127] }] }),
        json!({ "model_id": "a", "output_throughput": 9, "failed": 3 }),
        json!({ "model_id": "a", "output_throughput": 9, "completed": 6, "num_prompts": 9 }),
    ] {
        sandbox.write("failed", failed.to_string());
        sandbox.expect("stagelog bench show failed", 2, "the benchmark failed");
    }
}

#[test]
fn noise_is_never_a_pass_and_hides_no_clear_result() {
    let sandbox = Sandbox::new();
    sandbox.write("a", r#"{"t": 100}"#);
    sandbox.write("b", r#"{"t": [70, 100, 130]}"#);
    sandbox.expect("stagelog bench compare --first a --second b --value-field t", 3, "NOISY");
    sandbox.write("a", r#"{"t": [100, 100.1, 99.9, 100]}"#);
    for (samples, flags, code) in [
        ("101, 101.1, 100.9", "", 0),
        ("70, 100, 130", "", 3),
        ("80, 110, 140", "", 3),
        ("270, 300, 330", "", 1),
        ("104, 105, 105.5", "", 0),
        ("105, 106, 106.5", "", 1),
        ("40, 50, 60", "--regression --better lower", 0),
        ("40, 50, 60", "--regression --better higher", 1),
        ("40, 50, 60", "--regression --unit ops/s", 1),
        ("40, 50, 60", "--regression", 2),
    ] {
        sandbox.write("b", format!(r#"{{"t": [{samples}]}}"#));
        let ended = sandbox
            .run(&format!("stagelog bench compare --first a --second b --value-field t {flags}"))
            .exits(code);
        ended.says(["PASS", "FAIL", "whether more t is better", "too noisy to judge"][code as usize]);
    }
}

#[test]
fn any_json_or_csv_is_read_by_its_named_fields() {
    let sandbox = Sandbox::new();
    let show = "stagelog bench show f --key-field job.size --value-field ms --unit ms --samples";
    let rows = r#"{"job": {"size": 8}, "ms": 1.5}, {"job": {"size": 8}, "ms": "2.5"}"#;
    for text in [
        "job.size,ms\n8,1.5\n8,2.5\n".to_owned(),
        "\u{feff}Timings\r\n\r\nMS;job.size;\r\n\"1.5\";8;\r\n;;\r\n2.5;8;".to_owned(),
        format!("[{rows}]"),
        format!(r#"{{"tags": ["x"], "runs": [{rows}]}}"#),
        rows.replace("}, {", "}\n{"),
    ] {
        sandbox.write("f", &text);
        assert_eq!(sandbox.ok(show), "8 ms: 2 ms ± 6.353 ms\n", "{text}");
    }
    sandbox.expect(&show.replace("--samples", ""), 2, "f, row 1: the key 8 is a duplicate of f, row 0");
    for (text, refusal) in [
        ("job.size;ms\n\n8;1,5", "f:3: ms is \"1,5\""),
        ("job.size,ms\n8,1,5", "f:2: the row has 3 cells"),
        ("job.size,ms\n8,\n", "f:2: ms is empty"),
        ("job.size,ms\n8,5\n8,-1", "f:3: ms is -1"),
        (r#"{"a": [{}], "b": [{}]}"#, "its rows may be a or b"),
    ] {
        sandbox.write("f", text);
        sandbox.expect(show, 2, refusal);
    }
}

#[test]
fn a_regression_is_sought_against_the_ledgers_history() {
    let sandbox = Sandbox::new();
    sandbox.ok("stagelog init");
    for (time, flags) in [
        ("1", "--baseline last"),
        ("1", "--baseline last --first now.json"),
        ("1.04", "--baseline last"),
        ("1.2", "--baseline last"),
        ("1.2", "--baseline last"),
        ("1.08", "--baseline last-pass"),
        ("1.08", "--baseline first"),
        ("0.5", "--baseline 3"),
        ("1", "--baseline 99"),
    ] {
        sandbox.write("now.json", rows(&[(1, time)]));
        sandbox.show(&format!("stagelog bench compare --name decode --second now.json {flags}"));
    }
    sandbox.show("stagelog bench history decoder");
    sandbox.assert_transcript("bench_history");
    let history = sandbox.json("stagelog bench history decode --json")["history"].take();
    let baselines: Vec<_> =
        history.as_array().unwrap().iter().map(|compared| &compared["result"]["baseline"]).collect();
    assert_eq!(json!(baselines), json!([null, 1, 2, 2, 2, 1, 3]));
    sandbox.expect("stagelog bench history", 0, "FAIL  decode: event 3");
}

#[test]
fn a_stage_replays_from_stored_evidence_and_leaves_no_stale_pass() {
    let sandbox = Sandbox::with_pipeline(
        "[stage.check]\nkind = 'bench-compare'\nfirst = 'a.json'\nsecond = 'runs'\nbaseline = 'last-pass'\nout = 'out.json'",
    );
    sandbox.write("a.json", rows(&[(1, "1")]));
    let run = |time, code| {
        sandbox.write("runs/b.json", rows(&[(1, time)]));
        sandbox.run("stagelog run").exits(code);
        sandbox.has("out.json").then(|| sandbox.read_json("out.json")["status"].take())
    };
    assert_eq!(run("1.04", 0), Some(json!("PASS")));
    sandbox.ok("stagelog snapshot write");
    assert_eq!(run("1.08", 0), Some(json!("PASS")));
    sandbox.ok("stagelog snapshot check");
    assert_eq!(run("NaN", 2), None);
    assert_eq!(run("2", 1), Some(json!("FAIL")));
    assert_eq!(sandbox.last("benchmark.compared")["comparisons"][0]["first"]["value"], 1.08);

    let pipeline = sandbox.read("stagelog.toml");
    sandbox.append("stagelog.toml", "\nafter = 'time'\n[stage.time]\nrun = 'false'");
    sandbox.write("out.json", r#"{"status": "PASS"}"#);
    assert_eq!(
        (sandbox.outcomes("", 1), sandbox.has("out.json")),
        ("time:failed check:blocked".into(), false)
    );
    sandbox.write("stagelog.toml", pipeline);
    sandbox.ok("rm -r runs a.json; stagelog verify --objects");
    assert_eq!(sandbox.verdicts("", 0), "check:identical");
}

#[test]
fn an_earlier_verdict_is_set_aside_if_its_stored_copy_is_damaged() {
    let sandbox = Sandbox::with_pipeline(
        "[stage.check]\nkind = 'bench-compare'\nfirst = 'a.json'\nsecond = 'b.json'\nout = 'out.json'",
    );
    sandbox.write("a.json", rows(&[(1, "1")]));
    sandbox.ok("cp a.json b.json; stagelog run");
    let verdict = sandbox.read("out.json");
    let digest = sandbox.last("stage.finished")["outputs"][0]["digest"].take();
    let (folder, name) = digest.as_str().unwrap().split_at(2);
    let stored = format!(".stagelog/objects/{folder}/{name}");
    sandbox.ok(&format!("chmod u+w {stored}"));
    sandbox.damage(&stored);

    sandbox.write("b.json", rows(&[(1, "NaN")]));
    sandbox.expect("stagelog run", 2, "out.json is now at");
    assert_eq!(sandbox.ok("find .stagelog/aside -type f -exec cat {} +"), verdict);
}
