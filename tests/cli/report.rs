//! `report`, in a real browser.

use serde_json::{Value, json};

use crate::{
    parts::{require, shared},
    sandbox::{JOURNAL, Sandbox, has_python},
};

const MARKUP: &str = "</script></pre><img src=x onerror=alert(1)>";

fn has_browser() -> bool {
    has_python() && require("Chromium", Sandbox::new().run("command -v chromium").code == 0)
}

/// `STAGELOG_SCREENSHOTS` names a folder for the page and its screenshots.
fn browse(sandbox: &Sandbox, name: &str, code: i32, search: &str) -> Value {
    sandbox.run(&format!("stagelog report --trust key -o {name}.html")).exits(code);
    let seen = sandbox.json(&format!("python $ORACLES/browser.py {name}.html '{search}'"));
    std::env::var("STAGELOG_SCREENSHOTS")
        .iter()
        .for_each(|folder| drop(sandbox.ok(&format!("cp {name}.* '{folder}'"))));
    seen
}

#[track_caller]
fn shows(seen: &Value, texts: &[&str]) {
    let page = seen["text"].as_str().unwrap();
    for text in texts {
        assert!(page.contains(text), "no {text:?} in {page}");
    }
}

#[test]
fn it_shows_verdicts_a_tensor_splits_benchmarks_and_profiles() {
    if !has_browser() {
        return;
    }
    let Some(nodes) = shared("data/slurm/b-batch-two-steps-26.05/nodes") else { return };
    let sandbox = Sandbox::with_example("pump");
    sandbox.write(
        "tune.py",
        "import numpy, safetensors.numpy\nweights = numpy.ones(4096, 'f4')\nweights[17] += numpy.random.rand()\n\
         safetensors.numpy.save_file({'head.weight': weights}, 'tuned.safetensors')",
    );
    sandbox.ok(&format!(
        "stagelog run; stagelog run --force time repeat; stagelog run --force time repeat; stagelog key show > key
        mkdir -p prof/me; cp '{}'/* prof/me
        SLURM_JOB_ID=$(ls prof/me | head -c 4) stagelog record tune --in model --out tuned.safetensors -- python tune.py
        stagelog profile --attach tune -p prof --user me
        stagelog replay || test $? = 1",
        nodes.display()
    ));
    let seen = browse(&sandbox, "pump", 0, "replayed tune");
    shows(
        &seen,
        &[
            "1 of 12 stages diverged",
            "Not checked",
            "head.weight",
            "1 of 4096 differ, first at [17]",
            " unseen",
            "Largest difference",
            "Resident memory",
        ],
    );
    let graph = seen["graph"].as_array().unwrap();
    assert!(
        graph.contains(&json!("tune: diverged, bad")) && graph.contains(&json!("split: identical, good")),
        "{graph:?}"
    );
    assert_eq!(seen["found"].as_array().unwrap().len(), 1);

    sandbox.edit(JOURNAL, "tune.py", "tame.py");
    let seen = browse(&sandbox, "damaged", 4, "");
    shows(&seen, &["The ledger failed verification", "does not match its signature"]);
    assert_eq!(seen["graph"], json!([]));
}

#[test]
fn markup_stays_text_and_100000_events_stay_out_of_the_document() {
    let Some(sandbox) = has_browser().then(Sandbox::new) else { return };
    sandbox.write("say", format!("echo 'log {MARKUP}'; echo '{MARKUP}' $$ > '<b>out'"));
    sandbox.write("note", json!({ "kind": "x.note", "body": format!("needle {MARKUP}") }).to_string());
    sandbox.ok(&format!(
        r#"stagelog record a --out '<b>out' -- sh say; stagelog key show > key; stagelog replay || test $? = 1
        stagelog key add "$(stagelog key new --key ../other.pem)" --name 'name {MARKUP}'
        seq 99994 | sed 's/.*/{{"kind":"x.n","body":&}}/' | cat - note | stagelog append"#
    ));
    let seen = browse(&sandbox, "markup", 0, "needle");
    shows(&seen, &["<b>out", &format!("log {MARKUP}"), &format!("name {MARKUP}")]);
    assert_eq!(seen["second_page"], "26–50 of 100,000");
    let found = seen["found"][0].as_str().unwrap();
    assert!(found.starts_with("99999") && found.contains(MARKUP), "{found}");
    let tags = seen["tags"].as_array().unwrap();
    assert!(tags.len() < 1000 && !tags.contains(&json!("img")) && !tags.contains(&json!("b")));
}
