use serde_json::json;
use stagelog_replay::{MemoryStore, history, reproductions::Reproduction};

use super::{CommonOptions, anchors::Anchors, terminal};
use crate::{
    base::{
        error::{Error, Exit, Result},
        notice,
    },
    host::environment,
    views::tone::Tone,
};

/// List who replayed each stage, with what verdict and on which hardware
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog reproductions train")]
pub struct ReproductionsArgs {
    /// Only these stages
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// Someone else's ledger folder, an export or its URL [default: your ledger]
    #[arg(long, value_name = "SOURCE")]
    from: Option<String>,
    #[command(flatten)]
    anchors: Anchors,
}

impl ReproductionsArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let (mut store, mut all) = (MemoryStore::default(), Vec::new());
        let audit = common.source(self.from.as_deref())?.verify(&self.anchors.checks()?, |logged| {
            all.extend(Reproduction::of(logged));
            Ok(history::fold(&mut store, logged)?)
        })?;
        let ((keyring, _), stages) = (audit.into_parts()?, history::stages(&store)?);
        let known = || {
            stages
                .iter()
                .map(|stage| &stage.name)
                .chain(all.iter().map(|one| &one.stage))
                .map(|name| name.as_str())
        };
        if let Some(typed) = self.stages.iter().find(|typed| known().all(|name| name != *typed)) {
            return Err(
                Error::bad_input(format!("the ledger has no stage {typed:?}")).suggest(typed, known())
            );
        }

        let mut listed = Vec::new();
        for Reproduction { index, stage, signer, time, replayed, .. } in &all {
            if !self.stages.is_empty() && !self.stages.iter().any(|typed| typed == stage.as_str()) {
                continue;
            }
            let (of, name) =
                (&replayed.of, keyring.member(*signer).map(|member| member.name).unwrap_or_default());
            let is_here = of.ledger == keyring.rules.ledger();
            let latest = history::stage(&store, stage)?
                .and_then(|stage| stage.success)
                .filter(|run| is_here && run.index == of.index);
            let hardware = replayed.environment.as_ref().map(environment::hardware);
            listed.push(json!({
                "stage": stage, "verdict": replayed.verdict, "of": of, "latest": latest.is_some(), "index": index, "time": time,
                "keyid": signer, "signer": name, "hardware": hardware, "environment": replayed.environment,
            }));
            let which = match latest {
                Some(_) => String::new(),
                None if is_here => ", since rerun".to_owned(),
                None => format!(" of the ledger {:.8}", of.ledger),
            };
            let place = hardware.map(|hardware| format!(", on {hardware}")).unwrap_or_default();
            let text =
                format!("{stage} (event {}{which}): by {name} on {:.10}{place}", of.index, time.to_string());
            (!common.json).then(|| terminal::verdict(Tone::of(replayed.verdict), replayed.verdict, 14, text));
        }
        match common.json {
            true => terminal::json(&json!({ "reproductions": listed })),
            false if listed.is_empty() => notice::note("nobody has signed a verdict yet"),
            false => {}
        }
        Ok(Exit::Success)
    }
}
