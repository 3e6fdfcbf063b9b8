use std::path::PathBuf;

use ledger_schema::{canonical, dsse};

use super::{CommonOptions, terminal};
use crate::{
    audit::audited,
    base::{
        error::{Error, Exit, Result},
        os::files,
        text,
    },
    store::keys,
    views::attestation,
};

/// Give a stage as an in-toto Statement with SLSA provenance, in a DSSE envelope that your key signs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog attest train --output train.intoto.jsonl")]
pub struct AttestArgs {
    /// The stage, whose latest success is meant
    stage: String,
    /// Take the run whose id starts so instead
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Where the envelope goes [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl AttestArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let (ledger, key) = (common.open()?, keys::require(&common.key_path()?)?);
        let (rules, lineage) = audited::lineage(&ledger, None)?;
        let run = self.run.as_ref().map(|start| ledger.locked(|locked| locked.run(start))).transpose()?;
        let steps = || lineage.steps().iter().filter(|step| run.is_none_or(|run| run == step.run.run));
        let step = steps().rfind(|step| step.run.name.as_str() == self.stage).ok_or_else(|| {
            let names: std::collections::BTreeSet<_> = steps().map(|step| step.run.name.as_str()).collect();
            Error::bad_input(format!("no stage {:?} has succeeded", self.stage)).suggest(&self.stage, names)
        })?;
        let (began, member) = ledger.locked(|locked| {
            Ok((locked.event(step.began)?.event().time, locked.member(key.private.public().id())?))
        })?;
        if member.is_none_or(|member| member.ended.is_some()) {
            return Err(Error::damaged(format!(
                "the key at {} does not count in this ledger",
                key.path.display()
            ))
            .old_hint("name one that does with --key; `stagelog key list` shows them"));
        }
        for folder in step.run.started.inputs.iter().chain(&step.run.finished.outputs) {
            // Without its listing, a folder's files would be left out in silence.
            ledger.objects().describe(folder)?;
        }
        let statement = attestation::statement(step, began, &lineage, &rules).ok_or_else(|| {
            Error::bad_input(format!("the stage {} made no file or image to attest", self.stage))
        })?;
        let line =
            text::json_line(&dsse::envelope(canonical::to_string(&statement).as_bytes(), &key.private));
        match &self.output {
            Some(output) => files::check_spares(output, r#"{"payload"#)
                .and_then(|()| files::save(output, line.as_bytes()))?,
            None => terminal::raw(line.as_bytes()),
        }
        Ok(Exit::Success)
    }
}
