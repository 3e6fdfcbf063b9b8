use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use indicatif::HumanBytes;
use serde_json::json;

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Exit, Result},
        quantity,
        text::count,
    },
    store::ledger::{Collection, Retention},
};

/// Drop the stored files of old runs
///
/// It keeps all that the latest successes of each stage and all recent events refer to, and what running
/// stages hold. No event is dropped, and one is added that lists what went.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog gc --keep-runs 1 --keep-within 0 --dry-run")]
pub struct GcArgs {
    /// Say what would go, and drop nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep this many successes of each stage that is not retired
    #[arg(long, value_name = "N", default_value = "3")]
    keep_runs: NonZeroU32,
    /// Keep all that events this recent refer to, such as 36h or 30d; 0 keeps nothing for its age
    #[arg(long, value_name = "DURATION", default_value = "14d", value_parser = parse_age)]
    keep_within: Duration,
}

/// A bare 30 could mean days as well as seconds.
fn parse_age(text: &str) -> Result<Duration, String> {
    let age =
        quantity::parse_wait(text).ok().filter(|age| age.is_zero() || text.contains(char::is_alphabetic));
    age.ok_or_else(|| "write a time with its unit, such as 36h or 30d".to_owned())
}

impl GcArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        ledger.check_writable()?;
        let writer = (!self.dry_run).then(|| common.writer(&ledger)).transpose()?;
        let rule = Retention { runs: self.keep_runs.get(), within: self.keep_within };
        let Collection { dropped, kept_objects, kept_bytes, litter } =
            ledger.collect(rule, writer.as_ref())?;
        let bytes: u64 = dropped.iter().map(|object| object.bytes).sum();
        if common.json {
            let objects = dropped.iter().map(
                |object| json!({ "digest": object.digest, "size": object.bytes, "stages": object.stages }),
            );
            terminal::json(&json!({
                "dry_run": self.dry_run, "dropped": objects.collect::<Vec<_>>(), "dropped_bytes": bytes,
                "kept": kept_objects, "kept_bytes": kept_bytes, "leftovers": litter.len(),
            }));
            return Ok(Exit::Success);
        }
        let [drop, keep, remove] = if self.dry_run {
            ["would drop", "keep", "would remove"]
        } else {
            ["dropped", "kept", "removed"]
        };
        let amount = |objects: usize, bytes| format!("{} ({})", count(objects, "object"), HumanBytes(bytes));
        terminal::line(format_args!(
            "{drop} {}, and {keep} {}",
            amount(dropped.len(), bytes),
            amount(kept_objects, kept_bytes)
        ));
        let mut by_stage = BTreeMap::<_, (usize, u64)>::new();
        for (object, stage) in
            dropped.iter().flat_map(|object| object.stages.iter().map(move |stage| (object, stage)))
        {
            let (objects, bytes) = by_stage.entry(stage).or_default();
            (*objects, *bytes) = (*objects + 1, *bytes + object.bytes);
        }
        for (stage, (objects, bytes)) in by_stage {
            terminal::line(format_args!("  of older runs of {stage}: {}", amount(objects, bytes)));
        }
        if !litter.is_empty() {
            terminal::line(format_args!("{remove} {} of killed runs", count(litter.len(), "leftover")));
        }
        Ok(Exit::Success)
    }
}
