//! `stagelog prove`: makes or checks an offline proof that a file came from a logged stage.

use std::path::{Path, PathBuf};

use ledger_schema::{Digest, KeyId, RunId, StageName, Time, body::Spec};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, anchors, anchors::Cosigners, common, exit::Exit, terminal};
use crate::{
    audit::{
        audited,
        proof::{CheckedProof, FileToProve, Proved},
    },
    base::{error::Result, notice, os::files},
    store::keys,
    views::tone::Tone,
};

/// The width of the longest word that starts a line.
const WORD_WIDTH: usize = 11;
/// What no proof can show.
const NOT_CHECKED: &[&str] = &[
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

/// What `stagelog prove --json` prints when it makes a proof.
#[derive(Serialize, JsonSchema)]
pub struct ProveOutput {
    /// The index of the event with which the stage finished.
    index: u64,
    /// The proof, in the format of c2sp.org/tlog-proof.
    proof: String,
    /// The stage that wrote the file.
    stage: StageName,
}

/// What `stagelog prove --check --json` prints for a proof that holds.
#[derive(Serialize, JsonSchema)]
pub struct ProveCheckOutput {
    /// The digest of the file.
    digest: Digest,
    /// The number of events that the proof's checkpoint covers.
    events: u64,
    /// The index of the event with which the stage finished.
    index: u64,
    /// The id of the key that signed that event.
    keyid: KeyId,
    /// What no proof can show.
    not_checked: &'static [&'static str],
    /// Always true. A proof that does not hold is an error.
    ok: bool,
    /// The path in the project at which the stage wrote the file.
    path: String,
    /// The run in which it did.
    run: RunId,
    /// The name of the key that signed the event.
    signer: String,
    /// What the stage was asked to do.
    #[serde(serialize_with = "crate::base::json::sorted")]
    #[schemars(with = "Spec")]
    spec: Spec,
    /// The stage that wrote the file.
    stage: String,
    /// When the stage finished, by the signer's clock.
    time: Time,
}

impl ProveArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let file = FileToProve::hash(&self.path)?;
        // clap makes sure that --check and --trust come together.
        match (&self.check, &self.trust) {
            (Some(proof_file), Some(trust)) => self.check(&file, proof_file, trust, common)?,
            _ => self.make(&file, common)?,
        }
        Ok(Exit::Success)
    }

    fn make(&self, file: &FileToProve<'_>, common: &CommonOptions) -> Result<()> {
        let ledger = common.open()?;
        let lineage = audited::lineage_of_digest(&ledger, file.digest)?;
        let project = common::project(common::pipeline_file(None)?.as_deref(), ledger.folder())?;
        let name = project.name_of(&self.path)?;
        let proof = file.prove(&name, &ledger, &lineage)?;

        if let Some(output) = &self.output {
            // The only file that a proof may replace is another proof.
            files::check_spares(output, "c2sp.org/tlog-proof")?;
            files::save(output, proof.text.as_bytes())?;
        }
        if common.json {
            terminal::json(&ProveOutput {
                index: proof.index,
                proof: proof.text,
                stage: proof.stage.clone(),
            });
        } else if self.output.is_none() {
            terminal::raw(proof.text.as_bytes());
        }
        notice::note(format_args!(
            "it proves that the stage {} wrote {name}, and cannot rule out a later revocation",
            proof.stage
        ));
        Ok(())
    }

    fn check(
        &self,
        file: &FileToProve<'_>,
        proof_file: &Path,
        trust: &str,
        common: &CommonOptions,
    ) -> Result<()> {
        let trust = keys::trusted(trust)?;
        let witnesses = self.cosigners.read()?;
        let proof_text = anchors::read_note(proof_file)?;
        let CheckedProof { proved, cosignatures } = file.check(&proof_text, proof_file, trust, &witnesses)?;

        let output = ProveCheckOutput::of(proved, file.digest);
        if common.json {
            terminal::json(&output);
        } else {
            output.print(cosignatures.as_deref());
        }
        Ok(())
    }
}

impl ProveCheckOutput {
    fn of(proved: Proved, digest: Digest) -> Self {
        let event = proved.finished.event();
        Self {
            digest,
            events: proved.checkpoint.head.size,
            index: proved.finished.index(),
            keyid: event.keyid,
            not_checked: NOT_CHECKED,
            ok: true,
            path: proved.path,
            run: event.run,
            signer: proved.signer.name,
            spec: proved.spec,
            stage: event.stage.as_ref().map_or("", StageName::as_str).to_owned(),
            time: event.time,
        }
    }

    fn print(&self, cosignatures: Option<&str>) {
        let Self { stage, path, signer, keyid, time, index, events, spec, .. } = self;
        terminal::verdict(
            Tone::Good,
            "ok",
            WORD_WIDTH,
            format_args!("the stage {stage} wrote it, as {path}"),
        );
        let signed = format!("by {signer} ({keyid:.16}) at {time}, in event {index} of {events}");
        terminal::verdict(Tone::Neutral, "signed", WORD_WIDTH, signed);
        let params = serde_json::Value::Object(spec.params.clone());
        terminal::verdict(Tone::Neutral, "spec", WORD_WIDTH, format_args!("{} {params}", spec.kind));
        if let Some(cosignatures) = cosignatures {
            terminal::verdict(Tone::Neutral, "checked", WORD_WIDTH, cosignatures);
        }
        for what in self.not_checked {
            terminal::verdict(Tone::Doubtful, "not checked", WORD_WIDTH, what);
        }
    }
}
