//! Contracts for the members of a folder, for columns and for the order of rows, and the lines that suggest them.

use crate::sandbox::Sandbox;

/// The stage copies `~/made`, which it does not declare, so that a test decides what each run writes.
fn copying(keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    declare(&sandbox, keys);
    sandbox.ok(
        r#"mkdir -p ~/made/runs; cd ~/made; echo '[0.3]' > weights.json; echo '[0.3]' > score.json; echo 1 > runs/a
        echo '{"log": [{"loss": 0.5, "train_runtime": 3.1}], "eval_runtime": 1.5, "at": "2024-01-01"}' > state.json
        printf 'id,p,at\n1,0.5,2024-01-01 10:00:00\n2,0.25,2024-01-01 10:00:01\n' > table.csv; cp -R . ../first"#,
    );
    sandbox.ok("stagelog run; stagelog snapshot write");
    sandbox
}

fn declare(sandbox: &Sandbox, keys: &str) {
    let text = format!("[stage.a]\nrun = 'cp -R ~/made out'\n[[stage.a.out]]\npath = 'out'\n{keys}\n");
    sandbox.write("stagelog.toml", text);
}

/// Makes later runs write the first files, as `script` changes them.
fn change(sandbox: &Sandbox, script: &str) {
    sandbox.ok(&format!("cd; rm -r made; cp -R first made; cd made; {script}"));
}

/// Returns the keys that a failed replay suggests.
fn suggestion(sandbox: &Sandbox) -> Option<String> {
    let report = sandbox.run("stagelog replay --json").exits(1).json();
    let clues = report["stages"][0]["clues"].as_array().cloned().unwrap_or_default();
    clues.iter().find_map(|clue| Some(clue.as_str()?.split_once("would pass with ")?.1.to_owned()))
}

const ROUNDED: &str = "echo '[0.30000000000000004]' >";
const SWAPPED: &str = "sed -i '2{h;d};3G' table.csv";

#[test]
fn each_member_is_held_to_its_own_contract_and_the_rest_to_their_bytes() {
    let sandbox = copying(
        r#"members = [
            { pattern = "weights.*", compare = { ulp = 1 } },
            { pattern = "state.json", volatile = "/**/*_runtime" },
            { pattern = "*.csv", unordered = true, volatile = "/at" },
            { pattern = "runs", compare = "observed" },
        ]"#,
    );
    let harmless = format!(
        "mv runs/a runs/b; sed -i 's/3.1/9.9/; s/1.5/7/' state.json; {SWAPPED}; sed -i s/10:/11:/ table.csv"
    );
    for (script, verdict) in [
        (harmless, "same-content"),
        (format!("{ROUNDED} weights.json"), "within-tolerance"),
        ("echo '[0.31]' > weights.json".to_owned(), "diverged"),
        (format!("{ROUNDED} score.json"), "diverged"),
        ("echo '[ 0.3 ]' > score.json".to_owned(), "diverged"),
        ("sed -i s/0.5/0.5000000000000001/ state.json".to_owned(), "diverged"),
        ("sed -i 's/^1,/3,/; s/^2,/1,/; s/^3,/2,/' table.csv".to_owned(), "diverged"),
        ("sed -i 2p table.csv".to_owned(), "diverged"),
        ("touch more".to_owned(), "diverged"),
    ] {
        let code = i32::from(verdict == "diverged");
        change(&sandbox, &script);
        assert_eq!(sandbox.verdicts("", code), format!("a:{verdict}"), "{script}");
        // A snapshot goes by the content digest first, which must agree.
        sandbox.run("stagelog run --force; stagelog snapshot check").exits(code);
        change(&sandbox, ":");
        sandbox.ok("stagelog run --force");
    }
    assert_eq!(sandbox.last("stage.started")["spec"]["has_members"], true);
}

#[test]
fn the_suggested_line_covers_what_is_harmless_and_no_changed_number() {
    let sandbox = copying("");
    for (script, expected) in [
        (SWAPPED, Some("unordered = true")),
        ("sed -i s/10:/11:/ table.csv", Some(r#"volatile = ["/at"]"#)),
        ("sed -i 's/10:00:00/11:00:00/; s/2024-01-01 10:00:01/0.7/' table.csv", None),
        ("sed -i 's/10:/11:/; s/0.25/0.26/' table.csv", None),
        ("sed -i s/2024/2025/ state.json; echo '[0.4]' > weights.json", None),
    ] {
        change(&sandbox, script);
        assert_eq!(suggestion(&sandbox).as_deref(), expected, "{script}");
    }

    let mixed = format!(
        "{ROUNDED} weights.json; sed -i s/2024/2025/ state.json; {SWAPPED}; echo '[ 0.3]' > score.json"
    );
    change(&sandbox, &mixed);
    let line = suggestion(&sandbox).unwrap();
    assert!(line.starts_with(r#"members = [{ pattern = "./score.json", compare = "content" }"#), "{line}");
    declare(&sandbox, &line);
    change(&sandbox, ":");
    sandbox.expect("stagelog run", 0, "was loosened from bytes to content for ./score.json");
    change(&sandbox, &mixed);
    assert_eq!(sandbox.verdicts("", 0), "a:within-tolerance");
}

#[test]
fn terms_that_leave_nothing_to_compare_draw_a_warning_and_senseless_ones_are_refused() {
    let sandbox = copying(r#"members = [{ pattern = "*", compare = "observed" }]"#);
    sandbox.expect("stagelog replay", 0, "leaves nothing to compare");
    sandbox.expect(
        "stagelog diff out/table.csv ~/made/table.csv --volatile '/*'",
        0,
        "leaves nothing to compare",
    );
    for (keys, words) in [
        (r#"members = [{ pattern = "a[" }]"#, "is not a pattern"),
        (r#"members = [{ compare = "content" }]"#, "pattern"),
        (r#"members = [{ pattern = "a", compare = "behaviour" }]"#, "for engines"),
        ("compare = 'bytes'\nunordered = true", "cannot leave the order of rows open"),
    ] {
        declare(&sandbox, keys);
        sandbox.expect("stagelog run", 2, words);
    }
}

#[test]
fn members_loosen_nothing_of_a_file_that_has_none() {
    let sandbox = Sandbox::new();
    declare(&sandbox, r#"members = [{ pattern = "*", compare = "content" }]"#);
    sandbox.ok("echo '[1]' > ~/made; stagelog run; echo '[ 1 ]' > ~/made");
    assert_eq!(sandbox.verdicts("", 1), "a:diverged");
}
