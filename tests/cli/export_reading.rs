//! Whatever `export` writes can be imported, and every reading command works on it and leaves it as it is.

use crate::{export::stranger_to, sandbox::Sandbox};

/// Records the folder `made` with one file, which holds `content`.
fn make(flags: &str, content: &str) -> String {
    format!("stagelog record make {flags} --out made -- sh -c 'mkdir -p made; echo {content} > made/file'")
}

#[test]
fn whatever_an_export_holds_is_imported() {
    let sandbox = Sandbox::new();
    let steps = [
        format!("{}; {}", make("", "first"), make("", "second")),
        "stagelog gc --keep-runs 1 --keep-within 0s".to_owned(),
        "mkdir d; echo 1 > d/a; fails 1 stagelog record failing --in d --out no -- false".to_owned(),
        make("--no-store", "unstored"),
        // The export that is kept up to date has this manifest already, and does not get its file.
        make("", "unstored"),
        "stagelog retire make".to_owned(),
    ];
    for step in steps {
        sandbox.ok(&step);
        sandbox.ok("rm -rf ../fresh ../all.zip ../imported; mkdir ../imported
            stagelog export ../fresh; stagelog export ../all.zip --objects all
            for export in fresh all.zip; do stagelog import ../$export --ledger ../imported/$export; done
            stagelog export ../kept --objects none; stagelog import ../kept --ledger ../imported/kept
            stagelog export ../kept");
    }
    sandbox.ok("stagelog verify --ledger ../imported/all.zip --objects");
}

#[test]
fn an_import_takes_no_unreadable_manifest_for_an_absent_one_and_reads_each_file_once() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("{}; {}; stagelog export ../site", make("", "older"), make("", "latest")));
    let older = sandbox.events("--kind stage.finished")[0]["body"]["outputs"][0]["digest"].take();
    let (folder, name) = older.as_str().unwrap().split_at(2);
    // A link that leads to itself cannot be read, even by root.
    sandbox.ok(&format!("cp -R ../site ../looped; ln -sf {name} ../looped/objects/{folder}/{name}"));
    sandbox.expect("stagelog import ../looped --ledger ../new", 3, name);
    assert!(!sandbox.has("../new"));

    if sandbox.finds("strace") {
        let file = sandbox.ok("grep -rlx latest ../site/objects");
        sandbox.ok("strace -f -y -o ../calls -e trace=read,pread64 stagelog import ../site --ledger ../new");
        let calls = sandbox.read("../calls");
        let reads = calls.lines().filter(|call| call.contains(r#""latest\n""#));
        assert_eq!(reads.count(), 1, "{file} in {calls}");
    }
}

const PIPELINE: &str = r#"
stage.make = { run = "mkdir -p made; cp seed made/file; echo made it", in = "seed", out = "made" }
stage.copy = { run = "cp made/file copy", in = "made", out = "copy" }
"#;

/// Lists all that is in the exports, with the times at which it last changed.
const LISTING: &str = "find ../site ../site.zip -printf '%p %s %T@ %C@\\n' | sort";

fn exported() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.ok(
        "echo 1 > seed; stagelog run; echo 2 > seed; stagelog run; stagelog replay; stagelog snapshot write
        stagelog export ../site --objects all; stagelog export ../site.zip --objects all",
    );
    sandbox
}

#[test]
fn every_reading_command_gives_of_an_export_what_it_gives_of_its_ledger() {
    let sandbox = exported();
    let runs = sandbox.events("--stage copy --kind stage.finished");
    let [first, second] = [0, 1].map(|turn| runs[turn]["run"].as_str().unwrap());
    let digest = sandbox.ok("sha256sum copy | cut -c 1-12");
    let commands = [
        ("log".to_owned(), 0),
        ("show make".to_owned(), 0),
        ("show make --stdout".to_owned(), 0),
        ("why copy".to_owned(), 0),
        ("status".to_owned(), 0),
        ("run --dry-run".to_owned(), 0),
        (format!("attest copy --run {first}"), 0),
        (format!("diff --runs {first} {second}"), 1),
        (format!("diff copy {}", digest.trim()), 0),
        ("prove copy".to_owned(), 0),
        ("snapshot check".to_owned(), 0),
        ("models --json".to_owned(), 0),
        ("bench history --json".to_owned(), 0),
        ("key list".to_owned(), 0),
        ("key show".to_owned(), 0),
        ("checkpoint".to_owned(), 0),
        ("reproductions".to_owned(), 0),
        ("report -o ../report.html".to_owned(), 0),
        ("replay --dry-run".to_owned(), 0),
    ];
    let before = sandbox.ok(LISTING);
    for (command, code) in commands {
        let own = sandbox.run(&format!("stagelog {command}")).exits(code);
        for export in ["../site", "../site.zip"] {
            let ended = sandbox.run(&format!("stagelog {command} --ledger {export}")).exits(code);
            assert_eq!(ended.stdout, own.stdout, "{ended}");
        }
    }
    sandbox.expect("stagelog verify --ledger ../site --objects", 0, "the tiles of hashes");
    assert_eq!(sandbox.verdicts("--ledger ../site", 0), "make:identical copy:identical");

    let (_server, url) = sandbox.host("../site");
    assert_eq!(sandbox.events(&format!("--ledger {url}")), sandbox.events(""));
    sandbox.expect(&format!("stagelog gc --ledger {url}"), 2, "is an export");
    assert_eq!(sandbox.ok(LISTING), before);
    assert_eq!(sandbox.ok("ls -A ../tmp"), "");
}

#[test]
fn files_are_restored_from_an_export_and_what_was_in_their_way_is_kept() {
    let sandbox = exported();
    let before = sandbox.ok(LISTING);
    for export in ["site", "site.zip"] {
        sandbox.ok(&format!(
            "mkdir ../{export}.copy; cd ../{export}.copy; echo mine > copy; stagelog restore --ledger ../{export}"
        ));
        assert_eq!(
            sandbox.ok(&format!("cd ../{export}.copy; cat made/file copy; grep -rhx mine .")),
            "2\n2\nmine\n"
        );
    }
    assert_eq!(sandbox.ok(LISTING), before);
}

#[test]
fn a_command_that_writes_refuses_an_export_and_a_damaged_export_is_not_read() {
    let sandbox = exported();
    sandbox.write("note", r#"{"kind": "x.note", "body": 1}"#);
    let before = sandbox.ok(LISTING);
    for export in ["../site", "../site.zip"] {
        for command in ["init", "run", "append note", "append note --spool ../spool", "gc", "repair", "store"]
        {
            sandbox.expect(
                &format!("stagelog {command} --ledger {export}"),
                2,
                "is an export, which can only be read",
            );
        }
        sandbox.expect(&format!("stagelog record a --ledger {export} -- touch ran"), 125, "is an export");
    }
    assert_eq!(sandbox.ok(LISTING), before);
    assert!(!sandbox.has("ran"));

    sandbox.ok("sed -i s/made.it/lost.it/ ../site/tile/entries/000.p/*");
    sandbox.expect("stagelog log --ledger ../site", 4, "ask its owner for a sound one");
}

/// Returns the first command that `text` suggests.
fn suggested(text: &str) -> &str {
    let start = text.find("`stagelog ").unwrap_or_else(|| panic!("no command in {text}"));
    text[start + 1..].split('`').next().unwrap()
}

#[test]
fn a_hint_about_an_export_works_as_it_is_pasted() {
    let operator = Sandbox::new();
    operator.ok("stagelog record 'my stage' --out o -- sh -c 'od -N8 /dev/urandom > o'");
    let auditor = stranger_to(&operator);
    let site = auditor.path("their site").display().to_string();
    operator.ok(&format!("stagelog export '{site}'; stagelog export '{site}.zip' --objects none"));

    let ended = auditor.run("stagelog replay --from 'their site' --trust key --allow-commands").exits(1);
    auditor.expect(&format!("{} --dry-run", suggested(&ended.stderr)), 0, "/dev/urandom");
    assert_eq!(
        suggested(&ended.stderr),
        "stagelog replay 'my stage' --from 'their site' --trust key --allow-commands --vary"
    );
    for command in ["log --ledger 'their site'", "replay --from 'their site' --trust key"] {
        let ended = auditor.run(&format!("stagelog {command} --run zz")).exits(2);
        auditor.expect(suggested(&ended.stderr), 0, "stage.finished");
    }
    auditor.expect(
        "stagelog restore --ledger 'their site.zip'",
        3,
        "ask its owner for an export that has its objects",
    );
}

#[test]
fn new_events_are_not_called_checked_once_an_anchor_has_failed() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "{}; stagelog checkpoint > seen; {}; stagelog export site; stagelog key new --key ../other.pem > other",
        make("", "first"),
        make("", "second")
    ));
    let new_events = "the 2 events since your checkpoint";
    assert!(
        sandbox.json("stagelog verify site --since seen --json")["checked"].to_string().contains(new_events)
    );
    let failed = sandbox.run("stagelog verify site --since seen --trust other --json").exits(4).json();
    assert!(!failed["checked"].to_string().contains(new_events), "{failed}");
    assert!(failed["not_checked"].to_string().contains(new_events), "{failed}");
}

#[test]
fn an_older_run_with_a_detached_body_needs_no_files_in_an_export() {
    let sandbox = Sandbox::new();
    // So many outputs do not fit into an entry. The body of that event is needed for good, and its files are not.
    sandbox.ok(
        "many=$(seq -f '--out many%g' 600)
        stagelog record make --out made $many -- sh -c 'mkdir made; echo 1 > made/file; seq -f many%g 600 | xargs touch'",
    );
    assert!(sandbox.lines().last().unwrap().contains(r#""detached":true"#));
    sandbox.ok(&make("", "second"));

    sandbox.ok("stagelog export ../site");
    let audit = sandbox.ok("stagelog verify ../site --objects");
    assert!(audit.contains("of older runs, which the export leaves out"), "{audit}");
    sandbox.ok("stagelog import ../site --ledger ../imported");
}

#[test]
fn an_export_may_leave_out_what_no_replay_needs_but_may_not_damage_it() {
    let sandbox = Sandbox::new();
    sandbox.ok(&[make("", "oldest"), make("", "middle"), make("", "latest")].join("; "));
    let audit_after = |change: &str, content: &str, code: i32, words: &str| {
        sandbox.ok("rm -rf ../site; stagelog export ../site --objects all");
        sandbox.ok(&format!("object=$(grep -rlx {content} ../site/objects); rm -f $object; {change}"));
        sandbox.expect("stagelog verify ../site --objects", code, words);
    };
    audit_after("", "oldest", 0, "1 object of older runs, which the export leaves out");
    audit_after("echo forged > $object", "middle", 4, "make");
    audit_after("", "latest", 3, "make");
}

#[test]
fn the_files_of_a_folder_that_was_not_stored_are_not_missed() {
    let sandbox = Sandbox::new();
    sandbox.ok(&make("--no-store", "unstored"));
    sandbox.ok("fails 1 grep -rlx unstored .stagelog/objects; stagelog export ../site");
    sandbox.ok("stagelog verify --objects; stagelog verify ../site --objects");
}
