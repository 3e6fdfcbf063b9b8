//! `acquire`, `window-features` and `split`.

use serde_json::json;

use crate::sandbox::{Sandbox, has_python};

const SMALL: &str = r#"
[stage.features]
kind = "window-features"
source = "rig"
labels = "labels.txt"
factors = [{ name = "valve", levels = [70, 100] }]
keep = { stable = 1 }
seconds = 2
windows = 2
sensors = [{ name = "T", rate = 2 }]
out = "prepared/x.safetensors"
"#;

fn small() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(SMALL);
    sandbox.write("rig/labels.txt", "70\t1\n100\t0\n");
    sandbox.write("rig/T.txt", "1\t2\t3\t4\n5\t6\t7\t8\n");
    sandbox
}

#[test]
fn bad_data_is_refused_with_its_line_and_leaves_nothing() {
    let sandbox = small();
    sandbox.ok("stagelog init; cp -R rig good");
    for damage in [
        r"printf '1 2 3 4\n5 6 7\n' > rig/T.txt",
        r"printf '1 2 3\n5 6 7\n' > rig/T.txt",
        r"printf '1 2 3 4\n' > rig/T.txt",
        r"printf '1 2 3 4\n5 nan 7 8\n' > rig/T.txt",
        r"printf '1,5;2;3;4\n5;6;7;8\n' > rig/T.txt",
        r"printf '70 1\n99.9 0\n' > rig/labels.txt",
        r"printf '70 1\n100 0.5\n' > rig/labels.txt",
        "mv rig/T.txt rig/t.txt",
        "rm -r rig; echo text > rig",
    ] {
        sandbox.show(&format!("{damage}; stagelog run"));
        assert_eq!(sandbox.ok("find prepared -mindepth 1; rm -r rig; cp -R good rig"), "");
    }
    sandbox.assert_transcript("data_refusals");
}

#[test]
fn means_equal_pythons_fsum_where_a_plain_sum_does_not() {
    let Some(sandbox) = has_python().then(small) else { return };
    sandbox.edit("stagelog.toml", "rate = 2", "rate = 500");
    let expected = sandbox.ok("python $ORACLES/hard_means.py rig/T.txt 2 2 500");
    sandbox.ok("stagelog run");
    let found = sandbox.json("python $ORACLES/tensors.py prepared/x.safetensors");
    assert_eq!(found["tensors"]["x"]["sha256"], expected.trim());
    assert_eq!(found["metadata"]["source_columns"][1], json!({"file": "T.txt", "start": 500, "end": 1000}));
}

#[test]
fn a_zip_with_a_top_folder_gives_the_same_bytes_as_a_folder() {
    let Some(sandbox) = has_python().then(small) else { return };
    let run = "stagelog run >&2; sha256sum prepared/x.safetensors";
    let expected = sandbox.ok(run);
    sandbox.ok("mkdir -p __MACOSX/rig; touch __MACOSX/rig/T.txt; python -m zipfile -c rig.zip rig __MACOSX");
    sandbox.edit("stagelog.toml", "\"rig\"", "\"rig.zip\"");
    assert_eq!(sandbox.ok(run), expected);
    sandbox.expect("truncate -s 300 rig.zip; stagelog run", 2, "rig.zip: it is not a readable zip");
    assert_eq!(sandbox.ok("sha256sum prepared/x.safetensors"), expected);
}

#[test]
fn a_source_must_match_its_pin() {
    let sandbox = Sandbox::new();
    let pin = sandbox.ok("echo 1 > set; sha256sum set")[..64].to_uppercase();
    sandbox.write(
        "stagelog.toml",
        format!("[stage.a]\nkind = 'acquire'\npath = 'set'\nout = 'copy'\nsha256 = '{pin}'"),
    );
    sandbox.expect("echo 2 > set; stagelog run", 2, "but is pinned to");
    assert!(!sandbox.has("copy"));
    sandbox.ok("echo 1 > set; stagelog run; cmp set copy");
    assert_eq!(sandbox.last("source.acquired")["pinned"], true);
}

#[test]
fn every_constant_of_a_split_does_what_an_independent_rule_says() {
    let Some(sandbox) = has_python().then(Sandbox::with_pump_data) else { return };
    let toml = sandbox.read("stagelog.toml");
    let mut distinct = std::collections::BTreeSet::new();
    for constants in [
        "",
        "combination_seed = 1\ngroup_seed = 2",
        "withhold_at_least = 11\nseen_modulus = 7\nembargo = 3",
        "withhold_fraction = 0.5\ngroup_digest_bytes = 8\nembargo = 0",
        "withhold_fraction = 1",
        "min_source = 999\nmin_unseen = 999\nmin_unseen_bindings = 9\nmin_seen = 999",
        "min_source_secondary = 321",
    ] {
        sandbox.write("stagelog.toml", format!("{toml}{constants}"));
        sandbox.ok("stagelog run");
        assert_eq!(
            sandbox.read_json("prepared/split.json"),
            sandbox.json("python $ORACLES/split.py"),
            "{constants}"
        );
        assert!(distinct.insert(sandbox.read("prepared/split.json")), "{constants} changed nothing");
    }
}

#[test]
fn masks_from_elsewhere_are_checked_against_the_rule_and_for_leaks() {
    let sandbox = Sandbox::with_pump_data();
    sandbox.ok("stagelog run; echo 'masks = \"masks.json\"' >> stagelog.toml");
    let mut rows = sandbox.read_json("prepared/split.json")["rows"].take();
    let has = |part: &str, row: usize| rows[part].as_array().unwrap().contains(&json!(row));
    let flags = |part| (0..900).map(|row| has(part, row)).collect::<Vec<_>>();
    sandbox.write(
        "masks.json",
        json!({"source": flags("source"), "unseen": flags("unseen"), "seen": flags("seen")}).to_string(),
    );
    sandbox.ok("stagelog run");
    assert_eq!(sandbox.last("split.computed")["masks_checked"], true);

    let embargoed =
        (0..900).find(|&row| !["source", "unseen", "seen"].iter().any(|part| has(part, row))).unwrap();
    rows["source"].as_array_mut().unwrap().push(json!(embargoed));
    sandbox.write("masks.json", rows.to_string());
    sandbox.expect(
        "stagelog run",
        1,
        &format!("a leak across the embargo in 1 source row (row {embargoed} "),
    );
    rows["source"] = json!([900]);
    sandbox.write("masks.json", rows.to_string());
    sandbox.expect("stagelog run", 2, "masks.json: source: 900 is not the number of one of the 900 rows");
}
