//! `episode-features`, and what `split` and `split-summary` make of it.

use serde_json::json;

use crate::sandbox::{Sandbox, has_python, has_torch};

const GAS: &str = r#"
[stage.split]
kind = "split"
data = "x.safetensors"
dataset = "gas"
out = ["split.json", "split.pt"]

[stage.features]
kind = "episode-features"
source = "gas.zip"
out = "x.safetensors"
"#;
const DEFAULTS: &str = r#"factors = [{ name = "methane", maximum = 300 }, { name = "ethylene" }]"#;

fn small(table: &str) -> Sandbox {
    let keys = "factors = [{ name = 'valve', thresholds = [0.5] }]\nsensors = ['flow']\n";
    let sandbox = Sandbox::with_pipeline(&(GAS.replace("gas.zip", "gas.txt") + keys));
    sandbox.write("gas.txt", table);
    sandbox
}

#[test]
fn a_recording_with_the_real_quirks_gives_what_python_computes() {
    let Some(sandbox) = has_python().then(Sandbox::new) else { return };
    sandbox.ok("python $ORACLES/gas_zip.py gas.zip 40000 2");
    let others = r#"factors = [{ name = "a", maximum = 150, fractions = [0.5, 1] }, { name = "b", thresholds = [8.33] }]
min_seconds = 20.5
early_seconds = 3
late_seconds = 40"#;
    for (settings, second_name) in
        [(DEFAULTS, "sensor0:last20_minus_first20"), (others, "sensor0:last40_minus_first3")]
    {
        sandbox.write("stagelog.toml", format!("{GAS}{settings}"));
        sandbox.ok("stagelog run");
        let computed = sandbox.last("features.computed");
        let records = &computed["records"];
        let excluded = computed["excluded"].as_array().unwrap().len();
        assert_eq!(
            sandbox.ok("python $ORACLES/episodes.py"),
            format!("{records} records and {excluded} exclusions agree\n")
        );
        assert_eq!(computed["features"][1], second_name);
        assert_eq!(sandbox.read_json("split.json"), sandbox.json("python $ORACLES/split.py"));
    }
    assert_eq!(sandbox.verdicts("", 0), "features:identical split:identical");
}

#[test]
fn each_boundary_falls_on_the_side_that_is_promised() {
    // The first episode lasts 74.5 s and the second 75. A row lies on the edge of each of its windows.
    let sandbox = small(
        "0 0 9\n74.5 0 9\n100 0.5 1\n119 0.5 2\n120 0.5 64\n154 0.5 64\n155 0.5 4\n175 0.5 6\n175 0.5 20\n",
    );
    sandbox.ok("stagelog run");
    let computed = sandbox.last("features.computed");
    let excluded = json!({"episode": 0, "start_row": 0, "end_row": 2, "duration_seconds": 74.5, "reason": "duration_less_than_75"});
    assert_eq!(computed["excluded"], json!([excluded]));
    assert_eq!(computed["features"], json!(["flow:last20_mean", "flow:last20_minus_first20"]));
    let integers = |values: &[i64]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    for (name, bytes) in [
        ("x", [10_f64, 8.5].map(f64::to_le_bytes).concat()),
        ("h", integers(&[0])),
        ("groups", integers(&[1])),
        ("early_rows", integers(&[2, 4])),
        ("late_rows", integers(&[6, 9])),
    ] {
        assert_eq!(computed["tensors"][name]["sha256"], json!(ledger_schema::Digest::of(bytes)), "{name}");
    }
}

#[test]
fn bad_recordings_and_settings_are_refused_with_their_place() {
    let sandbox = small("");
    sandbox.ok("stagelog init; cp stagelog.toml good.toml");
    for damage in [
        r"printf 'time valve flow\n1 0 5\n0.5 0 5\n' > gas.txt",
        r"printf '1 0 5\n1 0 5\n' > gas.txt; echo 'strict_time = true' >> stagelog.toml",
        r"printf '1 0 5\n2 0 inf\n' > gas.txt",
        r"printf '1 0 5 6\n' > gas.txt",
        r"printf '0 0 -1e308\n80 0 1e308\n' > gas.txt",
        r"printf '1e18 0 1\n2e18 0 1\n' > gas.txt",
        "sed -i 's/0.5/5, 1/' stagelog.toml",
        "sed -i 's/thresholds/maximum = 1, &/' stagelog.toml",
        "rm gas.txt; mkdir gas.txt; touch gas.txt/a gas.txt/b",
    ] {
        sandbox.show(&format!("{damage}; stagelog run features"));
        sandbox.ok("cp good.toml stagelog.toml; test ! -e x.safetensors");
    }
    sandbox.assert_transcript("episode_refusals");
}

#[test]
fn a_series_with_no_records_is_not_eligible_and_the_summary_says_so() {
    let sandbox = small("0 0 1\n1 0 1\n");
    sandbox.append(
        "stagelog.toml",
        "[stage.all]\nkind = 'split-summary'\nsplits = ['good.json', 'split.json']\nout = 'all.json'",
    );
    let good = json!({
        "source_records": 200, "unseen_records": 40, "seen_records": 20, "exclusions": [],
        "primary_eligible": true, "secondary_eligible": true,
    });
    sandbox.write("good.json", good.to_string());
    sandbox.expect("stagelog run", 0, "there are no records").says("not eligible: split.json");
    let summary = sandbox.read_json("all.json");
    assert_eq!([&summary["all_primary_eligible"], &summary["series"][0]["primary_eligible"]], [false, true]);
    assert_eq!(sandbox.last("split.summarized")["ineligible"], json!(["split.json"]));
    if has_torch() {
        assert_eq!(
            sandbox.json("$TORCH/python $TESTS/torch/loaded.py split.pt")["tensors"]["x"]["shape"],
            json!([0, 2])
        );
    }
    sandbox.expect("echo '{}' > good.json; stagelog run", 2, "good.json: missing field");
}

/// If a new version of `zip` fails this, recorded splits would no longer replay.
#[test]
fn the_bytes_of_a_pt_file_never_change_with_its_name_or_the_release() {
    let sandbox = small("0 0 1\n80 0 2\n81 1 3\n181 1 5\n");
    sandbox.edit("stagelog.toml", "\"split.json\"", "\"other/name.pt\"");
    sandbox.ok("stagelog run; cmp split.pt other/name.pt");
    assert_eq!(
        &sandbox.ok("sha256sum split.pt")[..64],
        "fbadfcb378bbeeca1c3de09e0e0b37bae0a63d05a0f48d176292257eee490b34"
    );
}

#[test]
fn a_zip64_is_opened_whatever_the_length_of_its_first_name() {
    let sandbox = Sandbox::with_pipeline(
        r#"stage.a = { kind = "episode-features", source = "a.zip", table = "t.txt", factors = [{ name = "g" }], out = "o" }"#,
    );
    let ended = sandbox.run("cp $TESTS/frozen/content/name-of-21-characters.pt a.zip; stagelog run");
    ended.exits(2).says("t.txt");
}
