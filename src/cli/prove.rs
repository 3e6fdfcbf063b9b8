use std::path::{Path, PathBuf};

use ledger_schema::{Digest, StagePath};
use serde_json::json;

use super::{CommonOptions, anchors, anchors::Cosigners, common, terminal};
use crate::{
    audit::{
        audited,
        proof::{Proof, Proved},
    },
    base::{
        error::{Error, Exit, Result},
        notice,
        os::files,
    },
    store::{
        keys,
        objects::{Scanner, Selection},
    },
    views::tone::Tone,
};

const WIDTH: usize = 11;
const UNCHECKED: [&str; 2] = [
    "a revocation: the proof cannot rule out that a key was revoked later, or in a history that it does not show",
    "the rest of the ledger, and whether the stage gives this file again; `verify` and `replay` do that",
];

/// Make a small proof that a file came from a logged stage, or check one offline
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog prove model.pt --output model.tlog-proof
  stagelog prove model.pt --check model.tlog-proof --trust founder.key")]
pub struct ProveArgs {
    /// An output, or a file in one
    path: PathBuf,
    /// Where the proof goes [default: stdout]
    #[arg(short, long, value_name = "FILE", conflicts_with = "check")]
    output: Option<PathBuf>,
    /// Check this proof instead, which needs no ledger
    #[arg(long, value_name = "PROOF", requires = "trust")]
    check: Option<PathBuf>,
    /// The key that must have founded the ledger, or a file that holds it
    #[arg(long, value_name = "KEY", requires = "check")]
    trust: Option<String>,
    #[command(flatten)]
    cosigners: Cosigners,
}

impl ProveArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let scan = Scanner::new(&Selection::default()).scan(&StagePath::project(), &self.path)?;
        let digest = scan
            .ok_or_else(|| Error::bad_input(format!("there is no file {}", self.path.display())))?
            .artifact
            .digest;
        match self.check.as_deref().zip(self.trust.as_deref()) {
            Some((proof, trust)) => self.check(digest, proof, trust, common.json),
            None => self.make(digest, common),
        }
        .map(|()| Exit::Success)
    }

    fn make(&self, digest: Digest, common: &CommonOptions) -> Result<()> {
        let ledger = common.open()?;
        let (_, lineage) = audited::lineage(&ledger, None)?;
        let name =
            common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?.name_of(&self.path)?;
        let origin = lineage.origin(name.as_str(), digest, u64::MAX).ok_or_else(|| {
            Error::failed(format!("no stage has written a file with the bytes of {name}"))
                .old_hint("`stagelog status` says what has changed")
        })?;
        let step = &lineage.steps()[origin.step];
        let proof =
            Proof::make(&ledger, [step.began, step.run.index], &step.run.finished.outputs[origin.output])?
                .to_string();
        match &self.output {
            Some(output) => files::check_spares(output, "c2sp.org/tlog-proof")
                .and_then(|()| files::save(output, proof.as_bytes()))?,
            None if !common.json => terminal::raw(proof.as_bytes()),
            None => {}
        }
        common.json.then(|| {
            terminal::json(&json!({ "stage": step.run.name, "index": step.run.index, "proof": proof }))
        });
        notice::note(format_args!(
            "it proves that the stage {} wrote {name}, and cannot rule out a later revocation",
            step.run.name
        ));
        Ok(())
    }

    fn check(&self, digest: Digest, file: &Path, trust: &str, json: bool) -> Result<()> {
        let (trust, witnesses) = (keys::trusted(trust)?, self.cosigners.read()?);
        let proof = Proof::parse(&anchors::read_note(file)?).ok_or_else(|| {
            Error::damaged(format!("{} is not a whole proof", file.display()))
                .old_hint("`stagelog prove` writes one")
        })?;
        let proved = proof
            .check(digest, trust)
            .map_err(|error| Error { hint: error.hint.filter(|hint| !hint.contains("repair")), ..error });
        let Proved { path, finished, spec, signer, checkpoint } =
            proved.map_err(|error| error.at(file.display()))?.ok_or_else(|| {
                Error::damaged(format!("{} is not the file that the proof is about", self.path.display()))
                    .old_hint("check that the two belong together; if so, fetch both again")
            })?;
        let (event, cosigned) = (finished.event(), witnesses.check(&checkpoint.note)?);
        let stage = event.stage.as_ref().map_or("", |stage| stage.as_str());
        if json {
            terminal::json(&json!({
                "ok": true, "path": path, "digest": digest, "stage": stage, "run": event.run, "index": finished.index(),
                "time": event.time, "keyid": event.keyid, "signer": signer.name, "spec": spec, "events": checkpoint.head.size,
                "not_checked": UNCHECKED,
            }));
            return Ok(());
        }
        terminal::verdict(Tone::Good, "ok", WIDTH, format_args!("the stage {stage} wrote it, as {path}"));
        let line = |word, text: String| terminal::verdict(Tone::Neutral, word, WIDTH, text);
        line(
            "signed",
            format!(
                "by {} ({:.16}) at {}, in event {} of {}",
                signer.name,
                event.keyid,
                event.time,
                finished.index(),
                checkpoint.head.size
            ),
        );
        line("spec", format!("{} {}", spec.kind, json!(spec.params)));
        cosigned.into_iter().for_each(|what| line("checked", what));
        UNCHECKED.iter().for_each(|what| terminal::verdict(Tone::Doubtful, "not checked", WIDTH, what));
        Ok(())
    }
}
