//! Any one file of a ledger is flipped, cut or deleted.

use std::{fs, os::unix::fs::PermissionsExt as _};

use fastrand::Rng;

use crate::{
    effort, parts,
    sandbox::{JOURNAL, Sandbox},
};

const PIPELINE: &str = r#"
stage.first = { run = "mkdir -p made; cp data/a made/a; rev data/b > made/b", in = "data", out = "made" }
stage.second = { run = "cat made/a made/b > both", in = "made", out = "both" }
"#;

/// Each gives the sound ledger's answer, or says that it cannot answer.
const QUESTIONS: [&str; 11] = [
    "log --json",
    "log --stage second",
    "status",
    "show first --json",
    "why both",
    "checkpoint",
    "run --dry-run",
    "snapshot check",
    "replay --key ../none --allow-commands",
    "gc --dry-run --keep-within 0",
    "restore",
];

#[derive(Clone, Copy, Debug)]
enum Harm {
    Flip,
    Cut,
    Empty,
    Delete,
}

fn ledger() -> Sandbox {
    let sandbox = Sandbox::with_pipeline(PIPELINE);
    sandbox.write("events", format!(r#"{{"kind":"x.long","body":"{}"}}"#, "x".repeat(61_000)));
    sandbox.ok("mkdir data; echo one > data/a; echo two > data/b");
    sandbox.ok("stagelog run; stagelog append events; stagelog snapshot write");
    // This file is packed, and no question but `verify` needs it.
    sandbox.ok(r"printf '\223NUMPY' > t.npy; seq 60000 >> t.npy; stagelog record t --in t.npy -- true; stagelog retire t");
    sandbox.ok("stagelog pack");
    sandbox
}

/// Returns false if the file is as it was.
fn harm(sandbox: &Sandbox, file: &str, harm: Harm, random: &mut Rng) -> bool {
    let path = sandbox.path(file);
    let mut bytes = fs::read(&path).unwrap();
    let before = bytes.clone();
    let at = random.usize(..bytes.len().max(1));
    match harm {
        Harm::Flip if bytes.is_empty() => bytes.push(1),
        Harm::Flip => bytes[at] ^= 1 << random.u8(..8),
        Harm::Cut => bytes.truncate(at),
        Harm::Empty => bytes.clear(),
        Harm::Delete => return fs::remove_file(path).is_ok(),
    }
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644))
        .and_then(|()| fs::write(path, &bytes))
        .unwrap();
    bytes != before
}

/// Says whether `file` is the recipe of a packed object, and is whole up to the slot of its only piece. A slot only
/// guides a later `pack`, so the object is still sound if the recipe can be read.
fn differs_only_in_slot(harmed: &Sandbox, sound: &Sandbox, file: &str) -> bool {
    if !file.contains("packed") {
        return false;
    }
    let recipe = sound.read(file);
    let (before_slot, _) = recipe.split_once("slot").unwrap();
    fs::read(harmed.path(file)).is_ok_and(|bytes| bytes.starts_with(before_slot.as_bytes()))
}

/// Leaves out what two copies of a ledger may rightly differ in: their folders, and the room that their caches take.
fn plain(answer: &str, sandbox: &Sandbox) -> String {
    let answer = answer.replace(sandbox.root().to_str().unwrap(), "");
    let lines: Vec<&str> =
        answer.lines().filter(|line| !line.ends_with("in the log and its index")).collect();
    lines.join("\n")
}

#[test]
fn no_command_panics_hangs_or_answers_wrongly_and_repair_mends_all() {
    let sound = ledger();
    let mut random = effort::random();
    let answers = QUESTIONS.map(|question| plain(&sound.ok(&format!("stagelog {question}")), &sound));
    let sealed = || {
        let copy = sound.copy();
        let files =
            copy.ok("stagelog checkpoint > ../kept; stagelog why both >&2; find .stagelog -type f -printf '%p %s\\n' | sort");
        (copy, files)
    };
    let mut vital = Vec::new();
    let mut others = Vec::new();
    for (position, line) in sealed().1.lines().enumerate() {
        let is_vital =
            ["journal", "checkpoint", "objects", "packed", "pieces"].iter().any(|part| line.contains(part));
        let harms = if line.ends_with(" 0") {
            &[Harm::Flip, Harm::Delete][..]
        } else {
            &[Harm::Flip, Harm::Cut, Harm::Empty, Harm::Delete]
        };
        let repeats = if line.ends_with(" 0") { 1 } else { 3 };
        let cases = harms.repeat(repeats).into_iter().map(|harm| (position, harm, random.u64(..)));
        if is_vital { &mut vital } else { &mut others }.extend(cases);
    }

    let try_one = |&(position, how, seed): &(usize, Harm, u64), is_vital: bool| {
        let ((sandbox, files), mut random) = (sealed(), Rng::with_seed(seed));
        let file = files.lines().nth(position).unwrap().split(' ').next().unwrap();
        let is_harmed = harm(&sandbox, file, how, &mut random);
        let may_be_harmless = is_harmed && differs_only_in_slot(&sandbox, &sound, file);
        let story = format!("{how:?} {file}");

        let mut asked: Vec<_> = QUESTIONS.iter().zip(&answers).collect();
        // The first to meet the damage may mend it.
        random.shuffle(&mut asked);
        for (question, answer) in asked {
            let ended = sandbox.run(&format!("timeout 60 stagelog {question}"));
            let is_right = ended.code == 0 && plain(&plain(&ended.stdout, &sandbox), &sound) == *answer;
            let has_warned = ended.code == 0
                && ["objects", "packed", "pieces"].iter().any(|part| file.contains(part))
                && (ended.stderr.contains("warning") || question.starts_with("gc"));
            assert!(is_right || (is_vital && (has_warned || matches!(ended.code, 3 | 4))), "{story}{ended}");
            assert!(!ended.stderr.contains("panicked"), "{story}{ended}");
        }
        let ended = sandbox.run("timeout 60 stagelog verify --objects");
        let right_codes: &[i32] = if may_be_harmless {
            &[0, 4]
        } else if is_vital && is_harmed {
            &[3, 4]
        } else {
            &[0]
        };
        assert!(right_codes.contains(&ended.code), "{story}{ended}");
        let ended = sandbox.run("timeout 60 stagelog record more -- true");
        assert!(ended.code == 0 || (is_vital && ended.code == 125), "{story}{ended}");

        let ended = sandbox
            .run("stagelog repair --objects; stagelog verify --objects --since ../kept; stagelog replay first second");
        assert!(ended.code == 0 && sandbox.read(JOURNAL).starts_with(&sound.read(JOURNAL)), "{story}{ended}");
        // A damaged recipe or piece stays where it is, behind the plain file that the repair has stored.
        let is_of_packed = file.contains("packed") || file.contains("pieces");
        let keeps_bytes = is_vital && is_harmed && !is_of_packed && !matches!(how, Harm::Delete);
        assert!(!keeps_bytes || sandbox.has(".stagelog/aside"), "{story}: the damaged bytes are gone");
    };
    effort::try_cases("damage to the journal, checkpoint or an object", vital, 12, |case| {
        try_one(case, true)
    });
    effort::try_cases("damage to other files", others, 6, |case| try_one(case, false));
}

#[test]
fn a_bad_object_names_every_stage_that_it_affects_and_a_loss_is_not_papered_over() {
    let sandbox = ledger();
    let digest = sandbox.ok("sha256sum made/b");
    let object = format!(".stagelog/objects/{}/{}", &digest[..2], &digest[2..64]);
    sandbox.ok(&format!("rm -f {object}; echo OWT > {object}; rm made/b"));
    sandbox.expect(
        "stagelog verify --objects",
        4,
        "does not match its digest; it is needed by first, second",
    );
    sandbox.expect("stagelog repair --objects", 3, "no file of the project has its bytes");
    assert_eq!(sandbox.ok(&format!("cat .stagelog/aside/{}*", &digest[2..64])), "OWT\n");
    sandbox.ok("stagelog run; stagelog verify --objects");
}

#[test]
fn a_ledger_on_read_only_media_verifies_and_is_not_written_to() {
    let sandbox = ledger();
    if !parts::require("mount namespaces", sandbox.run("unshare -rm true").code == 0) {
        return;
    }
    let read_only = |script: &str| {
        sandbox.run(&format!("unshare -rm sh -ec 'mount --bind -o ro .stagelog .stagelog; {script}'"))
    };
    let stamps = || sandbox.ok("find .stagelog -printf '%p %s %C@\\n' | sort");
    let before = stamps();
    read_only("stagelog verify --objects").exits(0).says("only the journal was read");
    read_only("stagelog log; stagelog status; stagelog snapshot check; stagelog why both").exits(0);
    read_only("stagelog replay").exits(0).says("the verdicts will not be appended");
    for command in ["append events", "repair", "gc"] {
        read_only(&format!("stagelog {command}")).exits(3).says("cannot be written");
    }
    sandbox.ok("stagelog verify .stagelog --objects");
    assert_eq!(stamps(), before);
}
