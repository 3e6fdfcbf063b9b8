//! The `handoff` stage, and `handoff receive`.

use ledger_schema::{Chain, Digest, Draft, PrivateKey, VerifierKey, body::HandoffFrozen, merkle::Tree};
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, has_python};

const STAGE: &str = r#"
[stage.handoff]
kind = "handoff"
code = ["src/**/*.py", "src/a.py", "pyproject.toml"]
payload = ["data/*.bin"]
rebuild_maps = ["data/map.bin"]
rebuild = "cat data/a.bin data/b.bin > data/map.bin"
signatures = { project = "pyproject.toml" }
settings = { seed = 7, epochs = 2, steps = 100, optimizer = { rate = 1e-5, decay = 0.0 } }
out = "handoff"
"#;
const RECEIVE: &str = "stagelog handoff receive --trust sender.key";

/// The order of the names is that in which they are made.
fn sender(names: [&str; 5]) -> Sandbox {
    let sandbox = Sandbox::with_pipeline(STAGE);
    let litter = ["src/notes.txt", "src/.hidden.py", "src/__pycache__/a.py"];
    for name in names.into_iter().chain(litter).chain(["pyproject.toml", "data/a.bin", "data/b.bin"]) {
        sandbox.write(name, format!("{name}\n"));
    }
    sandbox.ok("cat data/a.bin data/b.bin > data/map.bin");
    sandbox
}

const NAMES: [&str; 5] = ["src/a.py", "src/a/z.py", "src/a-b.py", "src/Z.py", "src/é ü.py"];

/// A host with what travels.
fn far_side(sender: &Sandbox) -> Sandbox {
    let far = Sandbox::new();
    let to = far.path(".").display().to_string();
    sender.ok(&format!(
        "stagelog key show > sender.key; cp -R --parents handoff handoff.sig sender.key data/?.bin '{to}'"
    ));
    far.ok("stagelog init");
    far
}

fn sent() -> (Sandbox, Sandbox) {
    let sender = sender(NAMES);
    sender.ok("stagelog run");
    let far = far_side(&sender);
    (sender, far)
}

#[test]
fn its_bytes_depend_on_neither_folder_times_umask_nor_locale() {
    let mut reversed = NAMES;
    reversed.reverse();
    let first = sender(NAMES);
    let second = sender(reversed);
    first.ok("umask 022; LC_ALL=C TZ=UTC stagelog run; stagelog snapshot write");
    second.ok("umask 077; chmod 700 src/a.py; find . -type f -exec touch -d 2001-01-01 {} +; \
               mv src/a ../elsewhere; ln -s ../../elsewhere src/a; LC_ALL=C.UTF-8 TZ=Asia/Tokyo stagelog run");
    second.ok(&format!(
        "diff -r handoff '{0}/handoff'; stagelog snapshot check '{0}/snapshots'",
        first.path(".").display()
    ));
    assert_eq!(second.verdicts("", 0), "handoff:identical");

    let members = "pyproject.toml\nsrc/Z.py\nsrc/a/z.py\nsrc/a-b.py\nsrc/a.py\nsrc/é ü.py\n";
    assert_eq!(first.ok("tar --quoting-style=literal -tzf handoff/code.tar.gz"), members);
    first.ok("mkdir ../x; tar -xzf handoff/code.tar.gz -C ../x; cmp ../x/src/a/z.py src/a/z.py");
    if has_python() {
        assert_eq!(first.ok("PYTHONUTF8=1 python $ORACLES/handoff.py handoff"), members);
    }
    first.show("ls handoff; cat handoff/manifest.json");
    first.assert_transcript("handoff_manifest");
}

#[test]
fn a_signature_that_a_receiver_would_refuse_makes_the_stage_stale() {
    let sandbox = sender(NAMES);
    sandbox.ok("stagelog run");
    // The entry stays well formed, and its body is still the recorded one.
    let signature = sandbox.read_json("handoff.sig")["sig"].take();
    let signature = signature.as_str().unwrap();
    let other_start = if signature.starts_with('0') { '1' } else { '0' };
    sandbox.edit("handoff.sig", signature, &format!("{other_start}{}", &signature[1..]));

    sandbox.expect("stagelog status", 0, "its signature handoff.sig is damaged");
    sandbox.expect("stagelog replay", 0, "its signature handoff.sig is damaged");
    assert_eq!(sandbox.outcomes("", 0), "handoff:ran");
    assert_eq!(sandbox.outcomes("", 0), "handoff:up-to-date");
    sandbox.ok("stagelog handoff receive");
}

#[test]
fn patterns_order_the_stage_and_keep_it_fresh() {
    let sandbox = sender(NAMES);
    sandbox.append("stagelog.toml", "[stage.more]\nrun = 'echo c > data/c.bin'\nout = 'data/c.bin'");
    assert_eq!(sandbox.outcomes("", 0), "more:ran handoff:ran");
    assert_eq!(sandbox.last("handoff.frozen")["payload_files"], 3);
    for (change, reason) in
        [("touch src/new.py", "input src/new.py was added"), ("rm handoff.sig", "handoff.sig is missing")]
    {
        sandbox.expect(&format!("{change}; stagelog status"), 0, reason);
        assert_eq!(sandbox.outcomes("", 0), "more:up-to-date handoff:ran");
    }
    assert_eq!(sandbox.outcomes("", 0), "more:up-to-date handoff:up-to-date");
    sandbox.ok("stagelog handoff receive");

    for (old, new, text) in [
        ("*.py", "*.pyy", "no file matches src/**/*.pyy"),
        ("src/a.py", "../a.py", "must lead down"),
        ("cat data/a.bin", "./src/a.py", "as in `sh ./src/a.py`"),
        ("seed", "format", "no setting can have it"),
        ("1e-5", "nan", "JSON cannot hold the setting optimizer"),
        ("steps = 100", "steps = 0.5", "not a whole number"),
        ("= 7", "= 9007199254740993", "write it as a string"),
    ] {
        sandbox.write("stagelog.toml", STAGE.replace(old, new));
        sandbox.expect("stagelog run", 2, text);
    }
}

#[test]
fn a_plan_is_checked_and_frozen_beside_the_manifest() {
    let sandbox = sender(NAMES);
    sandbox.write(
        "stagelog.toml",
        "[stage.h]\nkind = 'handoff'\ncode = 'src'\nplan = 'p.json'\nsettings.seed = 7\nout = 'handoff'",
    );
    let digest = Digest::of("data/a.bin\n");
    let plan = json!({
        "format": "ours", "seed": 7, "epochs": 3, "signatures": { "tokenizer": digest },
        "payload_files": [{ "path": "./data/a.bin", "bytes": 11, "sha256": digest }, "data/b.bin", "data/map.bin"],
        "rebuild_maps": ["data/map.bin"],
    })
    .to_string();
    sandbox.write("p.json", &plan);
    sandbox.ok("stagelog run; cmp p.json handoff/plan.json; stagelog replay");
    let manifest = sandbox.read_json("handoff/manifest.json");
    let paths = |key: &str| {
        Value::from_iter(manifest[key].as_array().unwrap().iter().map(|file| file["path"].clone()))
    };
    assert_eq!(
        [paths("payload_files"), paths("rebuild_maps")],
        [json!(["data/a.bin", "data/b.bin"]), json!(["data/map.bin"])]
    );
    assert_eq!([&manifest["epochs"], &manifest["signatures"]["tokenizer"]], [&json!(3), &json!(digest)]);

    let far = far_side(&sandbox);
    far.damage("handoff/plan.json");
    far.expect(&format!("touch data/c.bin; {RECEIVE}"), 1, "changed  handoff/plan.json")
        .says("extra    data/c.bin");

    for (old, new, code, text) in [
        (":11", ":12", 1, "has 11 bytes, but the plan says 12"),
        ("./data/a.bin", "data/b.bin", 1, "but the plan says"),
        (":7", ":8", 2, "p.json: it has 8 as seed, but the stage has 7"),
        ("\"epochs\"", "\"seed\"", 2, "seed"),
        ("./data", "../data", 2, "cannot be handed off"),
        ("data/b.bin", "data/none.bin", 2, "p.json refers to it"),
        ("data/b.bin", "data", 2, "lists the folder data"),
    ] {
        sandbox.write("p.json", plan.replace(old, new));
        sandbox.expect("stagelog run", code, text);
    }
}

#[test]
fn what_the_far_side_sees() {
    let (sender, far) = sent();
    for step in [
        RECEIVE.to_owned(),
        format!("{RECEIVE} --allow-commands"),
        format!(
            "printf X | dd of=data/a.bin conv=notrunc status=none; rm data/b.bin; touch data/c.bin data/notes src/x.py handoff/y; {RECEIVE} --allow-commands"
        ),
        format!("echo data/a.bin > data/a.bin; echo data/b.bin > data/b.bin; {RECEIVE} --allow-extra"),
        format!("rm data/c.bin src/x.py handoff/y; echo mine > src/a.py; {RECEIVE} --json"),
        "stagelog log --kind handoff.received".to_owned(),
    ] {
        far.show(&step);
    }
    far.assert_transcript("handoff_receive");
    assert_eq!(far.read("src/a.py"), "mine\n");
    far.ok(&format!("{RECEIVE} --set-aside; grep -r mine .stagelog/aside; stagelog verify --objects"));
    assert_eq!(far.read("src/é ü.py"), sender.read("src/é ü.py"));
    assert_eq!(far.last("handoff.received")["manifest"], sender.last("handoff.frozen")["manifest"]);
}

#[test]
fn a_rebuild_that_fails_differs_or_spoils_the_payload_is_caught() {
    for (command, text) in [
        ("echo why >&2; false", "the rebuild command failed"),
        ("date > data/map.bin", "changed  data/map.bin"),
        ("cat data/a.bin data/b.bin > data/map.bin; echo >> data/a.bin", "changed  data/a.bin"),
    ] {
        let sender = sender(NAMES);
        sender.edit("stagelog.toml", "cat data/a.bin data/b.bin > data/map.bin", command);
        sender.ok("stagelog run");
        let far = far_side(&sender);
        far.expect(&format!("{RECEIVE} --allow-commands"), 1, text);
        assert_eq!(far.last("handoff.received")["passed"], false);
    }
}

#[test]
fn a_rebuild_waits_for_extra_code_to_go_and_keeps_what_it_replaces() {
    let (_sender, far) = sent();
    far.expect(
        &format!("mkdir src; touch src/json.py; {RECEIVE} --allow-commands"),
        1,
        "remove the extra files",
    );
    assert!(!far.has("data/map.bin"));
    far.ok(&format!(
        "rm src/json.py; echo mine > data/map.bin; {RECEIVE} --allow-commands; grep -r mine .stagelog/aside"
    ));
}

#[test]
fn nothing_is_unpacked_or_run_without_a_trusted_signature_and_its_archive() {
    let (_sender, far) = sent();
    far.ok("stagelog key show > own.key; cp -R handoff handoff.sig ..");
    for (script, code, text) in [
        ("stagelog handoff receive".to_owned(), 4, "not one that you trust"),
        ("stagelog handoff receive --trust own.key".to_owned(), 4, "not one that you trust"),
        (format!("rm handoff.sig; {RECEIVE}"), 4, "has no signature"),
        (
            format!("sed -i 's/\"seed\": 7/\"seed\": 8/' handoff/manifest.json; {RECEIVE}"),
            4,
            "is not the manifest",
        ),
        (format!("sed -i s/data/date/ handoff.sig; {RECEIVE}"), 4, "does not match its key"),
        (
            "head -1 .stagelog/journal/* > handoff.sig; stagelog handoff receive".to_owned(),
            4,
            "another event",
        ),
        (format!("echo >> handoff/code.tar.gz; {RECEIVE}"), 1, "changed  handoff/code.tar.gz"),
        (format!("mkdir ../out; ln -s ../out src; {RECEIVE}"), 1, "is a link"),
    ] {
        far.expect(&format!("{script} --allow-commands"), code, text);
        far.ok("test ! -e src/a.py; test ! -e data/map.bin; cp -R ../handoff ../handoff.sig .");
    }
}

/// Signs any manifest, as a trusted but hostile sender could.
fn forge(far: &Sandbox, code_files: Value) {
    let archive = std::fs::read(far.path("handoff/code.tar.gz")).unwrap();
    let mut manifest =
        json!({ "format": "stagelog-handoff-v1", "payload_files": [], "rebuild_maps": [], "signatures": {} });
    manifest["code_archive"] =
        json!({ "name": "code.tar.gz", "bytes": archive.len(), "sha256": Digest::of(&archive) });
    manifest["code_files"] = code_files;
    far.write("handoff/manifest.json", manifest.to_string());

    let frozen = json!({
        "path": "handoff", "manifest": Digest::of(manifest.to_string()), "code_archive": Digest::of(&archive),
        "code_files": 1, "payload_files": 0, "payload_bytes": 0, "rebuild_maps": 0, "patterns": [],
    });
    let draft = Draft::witnessed(&serde_json::from_value::<HandoffFrozen>(frozen).unwrap().into());
    let key = PrivateKey::from_seed([1; 32]);
    let mut chain = Chain::new([1; 16].into(), [1; 16].into(), [1; 16].into(), key.public().id());
    let event = chain.link(draft, "2026-01-02T03:04:05Z".parse().unwrap(), || Tree::default().head());
    far.write("handoff.sig", event.unwrap().sign(&key).line());
    far.write("sender.key", VerifierKey::new("sender", key.public()).unwrap().to_string());
}

#[test]
fn not_even_a_trusted_archive_writes_what_it_should_not() {
    let far = Sandbox::new();
    let empty = Digest::of("");
    far.ok("mkdir handoff ../in; cd ../in; touch ok unlisted ../up; ln -s .. link; \
            tar -Pczf ../project/handoff/code.tar.gz ok unlisted link ../up; rm ../up");
    for path in ["../up", "/tmp/up", ".git/hooks/pre-commit", ".stagelog/checkpoint", "a/../../up"] {
        forge(&far, json!({ path: empty }));
        far.expect(RECEIVE, 2, "cannot be handed off");
    }
    forge(&far, json!({ "ok": empty, "link": empty }));
    let receipt = far.run(&format!("{RECEIVE} --json")).exits(1).json();
    assert_eq!(
        receipt["extra"],
        json!(["../up", "link", "unlisted"].map(|name| format!("handoff/code.tar.gz/{name}")))
    );
    assert_eq!(receipt["missing"], json!(["link"]));
    assert_eq!(["ok", "unlisted", "link", "../up"].map(|path| far.has(path)), [true, false, false, false]);
}
