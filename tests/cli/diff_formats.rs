//! `diff` and `replay` on tables, models and reports that the real libraries wrote.
//!
//! Of each format, the oracles write `a` and `same`, which have the same content, and `b`, which has one value moved.

use serde_json::{Value, json};

use crate::{
    diff::diff,
    sandbox::{Sandbox, has_python, has_torch},
};

fn written_by(oracle: &str) -> Option<Sandbox> {
    let sandbox = has_python().then(Sandbox::new)?;
    sandbox.ok(&format!("python $ORACLES/{oracle}"));
    Some(sandbox)
}

/// Returns a line for each difference that has the verdict `diverged`.
fn diverging(sandbox: &Sandbox, arguments: &str) -> Vec<String> {
    let report = diff(sandbox, arguments);
    let found = report["differences"].as_array().unwrap().iter();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let line = |found: &Value| {
        let place = [text(&found["member"]), text(&found["place"])].join(" ");
        format!("{}: {}", place.trim(), text(&found["summary"]))
    };
    found.filter(|found| found["verdict"] == "diverged").map(line).collect()
}

fn has_same_content(sandbox: &Sandbox, arguments: &str) {
    let report = diff(sandbox, &format!("{arguments} --compare content"));
    assert_eq!(report["ok"], true, "{arguments}: {report:#}");
}

fn diverges_only_at(sandbox: &Sandbox, arguments: &str, start: &str) {
    let found = diverging(sandbox, arguments);
    assert!(found.len() == 1 && found[0].starts_with(start), "{arguments}: {found:#?}");
}

/// Each case has the ending of three files, the start of their one difference, and a contract that covers it.
fn check_formats(sandbox: &Sandbox, cases: &[(&str, &str, &str)]) {
    let mut outputs = String::new();
    for (ending, start, contract) in cases {
        has_same_content(sandbox, &format!("a.{ending} same.{ending}"));
        diverges_only_at(sandbox, &format!("same.{ending} b.{ending} --compare content"), start);
        let report = diff(sandbox, &format!("same.{ending} b.{ending} --compare {contract}"));
        assert_eq!(report["verdict"], "within-tolerance", "{report:#}");
        outputs += &format!(" --out copies/a.{ending} --out copies/same.{ending} --out copies/b.{ending}");
    }

    // The signed content digests must tell the same.
    sandbox.ok(&format!(
        "stagelog record all --compare content {outputs} -- sh -c 'mkdir -p copies; cp -r a.* same.* b.* copies'"
    ));
    let recorded = sandbox.last("stage.finished")["outputs"].take();
    for (ending, ..) in cases {
        let [a, same, b] = ["a", "same", "b"].map(|stem| {
            let path = format!("copies/{stem}.{ending}");
            let output = recorded.as_array().unwrap().iter().find(|output| output["path"] == path);
            output.unwrap()["content"].as_str().unwrap().to_owned()
        });
        assert!(a == same && a != b, "{ending}");
    }
}

#[test]
fn typed_tables_are_compared_by_column_and_row() {
    let Some(sandbox) = written_by("table_files.py") else { return };
    let cell = "column score: 1 of 300 cells differs, first in row 218: 27.1875 → 27.187500000000004";
    check_formats(
        &sandbox,
        &[
            ("parquet", cell, "ulp=1"),
            ("arrow", cell, "ulp=1"),
            ("arrows", cell, "ulp=1"),
            ("sqlite", &format!("tables/results, {cell}"), "ulp=1"),
            ("xlsx", "sheets/results, column score: 1 of 300 cells differs, first in row 219", "rtol=1e-12"),
        ],
    );
    for other in ["none.parquet", "gzip.parquet", "brotli.parquet", "lz4.parquet", "same.arrow", "a.arrows"] {
        has_same_content(&sandbox, &format!("a.parquet {other}"));
    }

    for ending in ["parquet", "arrow", "sqlite", "xlsx"] {
        sandbox.expect(&format!("stagelog diff a.{ending} later.{ending}"), 1, r#"volatile = ["/loaded"]"#);
        has_same_content(&sandbox, &format!("a.{ending} later.{ending} --volatile /loaded"));
        sandbox.expect(&format!("stagelog diff a.{ending} turned.{ending}"), 1, "unordered = true");
        has_same_content(&sandbox, &format!("a.{ending} turned.{ending} --unordered"));
        // Neither term hides a changed number, and no pointer takes a whole table.
        let terms = "--unordered --volatile /loaded --volatile /table --volatile /**/results";
        let found = diverging(&sandbox, &format!("turned.{ending} b.{ending} {terms}"));
        assert!(found.len() == 1 && found[0].contains("column score: 1 of 300"), "{found:?}");
        let found = diverging(&sandbox, &format!("a.{ending} short.{ending}"));
        assert!(found.len() == 1 && found[0].ends_with("removed: 2 rows"), "{found:?}");
    }

    diverges_only_at(&sandbox, "a.parquet index.parquet", "/metadata/pandas index: added");
    diverges_only_at(&sandbox, "a.parquet narrow.parquet", "column id: i64 → i32");
    diverges_only_at(&sandbox, "a.parquet moved.parquet", "/table: the same columns in another order");
    has_same_content(&sandbox, "noted-a.parquet noted-same.parquet");
    diverges_only_at(&sandbox, "noted-a.parquet noted-b.parquet", "/metadata/accuracy");
    diverges_only_at(&sandbox, "sum-a.xlsx sum-formula.xlsx", "sheets/Sheet, column [B]");
    assert_eq!(diff(&sandbox, "sum-a.xlsx sum-moved.xlsx")["verdict"], "diverged");

    has_same_content(&sandbox, "sorts-a.parquet sorts-a.arrow");
    for pair in ["sorts-a.parquet sorts-b.parquet", "sorts-a.arrow sorts-b.arrow"] {
        let found = diverging(&sandbox, pair);
        assert_eq!(found.len(), 16, "{found:#?}");
        assert!(found.iter().all(|line| line.contains("1 of 2 cells differs, first in row 2")), "{found:#?}");
    }
    for subtle in ["rank", "arrow-rank", "zone", "name", "attrs", "cutoff", "unit", "link"] {
        let report = diff(&sandbox, &format!("subtle-{subtle}-1 subtle-{subtle}-2"));
        assert!(report["verdict"] == "diverged" && report["notes"] == json!([]), "{subtle}: {report:#}");
    }
    has_same_content(&sandbox, "parts parts-again");
    sandbox.expect("stagelog diff deep.parquet a.parquet", 1, "it is nested too deep");
    sandbox.expect("stagelog diff corner.xlsx a.xlsx", 2, "it expands to more than");
    damage_never_passes(&sandbox, &["parquet", "arrow", "arrows", "sqlite", "xlsx"]);
}

/// A file that is cut short is compared as bytes, with a warning. Two files in one do not pass for one.
fn damage_never_passes(sandbox: &Sandbox, endings: &[&str]) {
    for ending in endings {
        sandbox
            .ok(&format!("head -c -40 a.{ending} > cut.{ending}; cat a.{ending} a.{ending} > two.{ending}"));
        sandbox.expect(
            &format!("stagelog diff a.{ending} cut.{ending} --compare content"),
            1,
            "is not read as",
        );
        sandbox.expect(&format!("stagelog diff a.{ending} two.{ending} --compare content"), 1, "diverged");
    }
}

#[test]
fn models_are_compared_by_their_tensors() {
    let Some(sandbox) = written_by("model_files.py") else { return };
    let splits = "learner/gradient_booster/model/trees/1/split_conditions: 1 of 7 elements differs in f32[7]";
    let weight = "1 of 128 elements differs in f32[4, 32], first at [2, 5]";
    check_formats(
        &sandbox,
        &[
            ("h5", &format!("/layer/weights: {weight}"), "ulp=1"),
            ("gguf", &format!("/tensors/dense: {weight}"), "ulp=1"),
            ("ubj", &format!("/{splits}"), "ulp=1"),
            ("joblib", &format!("/<state>/handle/<arguments>/0/<UBJSON>/Model/{splits}"), "ulp=1"),
        ],
    );
    sandbox.expect("stagelog diff a.h5 later.h5", 1, r#"volatile = ["/@made"]"#);
    has_same_content(&sandbox, "a.h5 later.h5 --volatile /@made");

    let hidden = sandbox.ok("ls hidden-*-1.h5");
    assert_eq!(hidden.lines().count(), 13);
    for first in hidden.lines() {
        let second = first.replace("-1.h5", "-2.h5");
        sandbox.expect(
            &format!("stagelog diff {first} {second} --compare content"),
            1,
            "is not read as HDF5",
        );
    }
    damage_never_passes(&sandbox, &["h5", "gguf", "ubj"]);
}

#[test]
fn exported_programs_and_keras_models_are_compared_by_their_weights() {
    let Some(sandbox) = has_torch().then(Sandbox::new) else { return };
    sandbox.ok("$TORCH/python $TESTS/torch/exports.py");
    check_formats(
        &sandbox,
        &[
            ("pt2", "data/weights/model_weights/layer.weight: 1 of 6 elements differs in f32[2, 3]", "ulp=1"),
            ("keras", "model.weights.h5 /layers/dense/vars/0: 1 of 4 elements differs in f32[2, 2]", "ulp=1"),
        ],
    );
    diverges_only_at(&sandbox, "a.pt2 shifted.pt2", "models/model.json/graph_module/graph/nodes/2/inputs/1");
}

#[test]
fn reports_are_compared_apart_from_their_dates_and_ids() {
    let Some(sandbox) = written_by("report_files.py") else { return };
    check_formats(
        &sandbox,
        &[
            ("png", "pixels: 1 of 1536 elements differs in u8[16, 24, 4], first at [3, 9, 1]", "atol=1"),
            ("jpg", "pixels: 192 of 1536 elements differ in u8[16, 24, 4], first at [8, 16, 0]", "atol=1"),
            ("svg", "/0 svg/2 g/1 g/3 g/0 path/@d", "rtol=1e-4"),
            ("pdf", "/page 1 Contents/<stream>/", "rtol=1e-4"),
            ("yaml", "/train/rate: 0.25 → 0.25000000000000006", "ulp=1"),
            ("toml", "/train/rate: 0.25 → 0.25000000000000006", "ulp=1"),
            ("tfevents", "/train~1loss/3: ", "ulp=1"),
            ("runs", "events.out.tfevents.#1 /train~1loss/3: ", "ulp=1"),
        ],
    );
    has_same_content(&sandbox, "inks-a.jpg inks-same.jpg");
    has_same_content(&sandbox, "deep-a.png deep-same.png");
    diverges_only_at(&sandbox, "deep-a.png deep-b.png", "pixels: 3 of 1536 elements differ in u16");
    sandbox.expect("stagelog diff moving-a.png moving-same.png --compare content", 1, "several frames");

    diverges_only_at(&sandbox, "a.runs slower.runs", "events.out.tfevents.#1 /train~1train_runtime/5");
    has_same_content(&sandbox, "a.runs slower.runs --volatile '/**/*_runtime'");
    damage_never_passes(&sandbox, &["png", "jpg", "svg", "pdf", "tfevents"]);
}

#[test]
fn a_jpeg_that_hides_its_height_is_not_decoded() {
    let sandbox = Sandbox::new();
    sandbox.ok("cp $TESTS/fuzz/reports/no-height.jpg a.jpg; cp $TESTS/fuzz/reports/picture.jpg b.jpg");
    sandbox.expect("stagelog diff a.jpg b.jpg --compare content", 1, "no height in its header");
}

#[test]
fn an_ordinary_analysis_replays_with_no_alarm_once_the_suggested_lines_are_pasted() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.ok("cp $TESTS/analysis/* .; stagelog init; stagelog run");
    let said = sandbox.ok("fails 1 stagelog replay 2>&1");

    let mut pipeline = sandbox.read("stagelog.toml");
    for output in ["table.parquet", "models", "plots", "report.ipynb"] {
        let (_, rest) = said.split_once(&format!("{output} would pass with ")).expect(&said);
        let line = rest.lines().next().unwrap();
        pipeline = pipeline.replace(&format!("out = \"{output}\""), &format!("out = \"{output}\"\n{line}"));
    }
    sandbox.write("stagelog.toml", &pipeline);
    sandbox.ok("stagelog run");
    assert_eq!(
        sandbox.run("stagelog replay --json").exits(0).stages("verdict"),
        "prepare:same-content train:same-content plot:same-content report:same-content"
    );

    // With those lines, a changed result still fails every stage, and nothing is suggested that would hide it.
    let said = sandbox.ok("echo 0.5 > ~/shift; fails 1 stagelog replay 2>&1");
    assert!(!said.contains("would pass with"), "{said}");
    for place in
        ["column y: 1 of 50 cells", "/score", "points.png", "points.svg", "points.pdf", "/outputs/0/text/0"]
    {
        assert!(said.contains(place), "{place}: {said}");
    }
}
