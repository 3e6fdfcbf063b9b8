//! Gives a small ledger the history of a busy year. The runs are copies of one that it really has, with other names
//! and digests. They are written straight into the journal, since to run them all would take an hour.

use std::{
    fs::{self, File},
    io::{BufWriter, Write as _},
    path::{Path, PathBuf},
    time::SystemTime,
};

use ledger_schema::{
    Body, Chain, Checkpoint, Digest, Draft, Entry, LedgerId, Note, PrivateKey, RunId,
    merkle::{Frontier, LeafHash},
};
use serde_json::{Value, json};

use crate::{Result, load::random};

/// As in a ledger that stagelog has written itself.
const SEGMENT_BYTES: usize = 64 << 20;
const RUNS_FOR_EACH_REPLAY: u64 = 10;
const STEPS_IN_EACH_EVENT: u64 = 10;

struct GrowingLog {
    journal: PathBuf,
    segment: BufWriter<File>,
    segment_bytes: usize,
    tree: Frontier,
    ledger: LedgerId,
    key: PrivateKey,
}

/// The ledger's last events must be those of one `record` with one input and one output, and of its replay. `long`
/// is the number of events of one stage that watches its steps.
pub fn run(folder: &Path, key: &str, names: u64, runs: u64, long: u64) -> Result<Value> {
    let journal = folder.join("journal");
    let mut entries = Vec::new();
    let mut tree = Frontier::default();
    for line in fs::read_to_string(journal.join(segment_name(0)))?.lines() {
        tree.push(LeafHash::of(line.as_bytes()), |_, _| {});
        entries.push(Entry::parse(line.as_bytes())?);
    }
    let [.., started, finished, replayed] = &entries[..] else { return Err("the ledger has no run".into()) };
    let body_of = |entry: &Entry| serde_json::from_str::<Value>(entry.event().body.get());
    let (mut started, mut finished, mut replayed) =
        (body_of(started)?, body_of(finished)?, body_of(replayed)?);
    let mut log = GrowingLog {
        segment: BufWriter::new(File::create(journal.join(segment_name(tree.size())))?),
        journal,
        segment_bytes: 0,
        tree,
        ledger: entries[0].event().ledger,
        key: PrivateKey::from_pem(&fs::read_to_string(key)?).ok_or("that is no private key")?,
    };

    // Such a stage has no stored files, so that the audits of objects find none missing.
    started["spec"]["no_store"] = json!(true);
    finished["evidence"] = json!({ "wall_ms": 1 });
    for number in 0..runs {
        // Each stage reads what the one before it has just written, in chains of ten.
        let stage = format!("old{}", number % names);
        let output = format!("old/{stage}");
        if number.is_multiple_of(10) {
            // The first stage of each chain has a parameter, which the others inherit.
            started["spec"]["parameters"] = json!([{ "key": "seed", "value": number }]);
            started["inputs"][0]["path"] = json!("old/source");
            started["inputs"][0]["digest"] = json!(Digest::of(format!("source {number}")));
        } else {
            started["spec"]["parameters"] = json!([]);
            started["inputs"][0] = finished["outputs"][0].clone();
        }
        started["spec"]["inputs"] = json!([started["inputs"][0]["path"]]);
        started["spec"]["outputs"][0]["path"] = json!(output);
        finished["outputs"][0]["path"] = json!(output);
        finished["outputs"][0]["digest"] = json!(Digest::of(number.to_string()));
        let run =
            log.add_run(&stage, [("stage.started", started.clone()), ("stage.finished", finished.clone())])?;

        if number.is_multiple_of(RUNS_FOR_EACH_REPLAY) {
            let digest = &finished["outputs"][0]["digest"];
            replayed["of"] = json!({ "index": log.tree.size() - 1, "ledger": log.ledger, "run": run });
            replayed["outputs"] =
                json!([{ "path": output, "recorded": digest, "replayed": digest, "verdict": "identical" }]);
            log.add_run(&stage, [("stage.replayed", replayed.clone())])?;
        }
    }

    started["spec"]["steps"] = json!({ "every": 1 });
    let steps = |event: u64| json!({ "first": event * STEPS_IN_EACH_EVENT, "end": (event + 1) * STEPS_IN_EACH_EVENT });
    let reports = (0..long).map(|event| ("steps.recorded", steps(event)));
    log.add_run(
        "long",
        [("stage.started", started)].into_iter().chain(reports).chain([("stage.finished", finished)]),
    )?;
    log.segment.flush()?;

    let old_note: Note = fs::read_to_string(folder.join("checkpoint"))?.parse()?;
    let origin = Checkpoint::claimed(&old_note)?.origin;
    let checkpoint = Checkpoint { origin: origin.clone(), head: log.tree.head() };
    let note = checkpoint.note(Checkpoint::claimed_key_event(&old_note))?.sign(&origin, &log.key)?;
    fs::write(folder.join("checkpoint"), note.to_string())?;
    Ok(json!({ "events": log.tree.size() }))
}

fn segment_name(first: u64) -> String {
    format!("{first:016}.jsonl")
}

impl GrowingLog {
    /// Adds the events of one command, each as its kind and its body.
    fn add_run(
        &mut self,
        stage: &str,
        events: impl IntoIterator<Item = (&'static str, Value)>,
    ) -> Result<RunId> {
        let run = RunId::from(random()?);
        let mut chain = Chain::new(self.ledger, run, random()?.into(), self.key.public().id());
        let seen = self.tree.head();
        for (kind, body) in events {
            let body = Body::parse(kind, &body.to_string())?.ok_or("that kind is unknown")?;
            let draft = Draft::witnessed(&body).about(stage.parse()?);
            let entry = chain.link(draft, SystemTime::now().try_into()?, || seen)?.sign(&self.key);
            if self.segment_bytes >= SEGMENT_BYTES {
                self.segment.flush()?;
                self.segment =
                    BufWriter::new(File::create(self.journal.join(segment_name(self.tree.size())))?);
                self.segment_bytes = 0;
            }
            writeln!(self.segment, "{}", entry.line())?;
            self.segment_bytes += entry.line().len() + 1;
            self.tree.push(entry.leaf(), |_, _| {});
        }
        Ok(run)
    }
}
