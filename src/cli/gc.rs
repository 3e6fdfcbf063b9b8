//! `stagelog gc`: drops the stored files of old runs.

use std::{collections::BTreeSet, num::NonZeroU32, time::Duration};

use indicatif::HumanBytes;
use ledger_schema::{Digest, StageName};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, set_aside::SetAsideOutput, terminal};
use crate::{
    audit::{
        gc::{Collection, ObjectTally},
        room::LedgerRoom,
    },
    base::{error::Result, notice, quantity, text::count},
    store::ledger::Retention,
};

/// The room of so many stages is printed without `--json`.
const MOST_STAGES_WITH_ROOM: usize = 5;
const PLAIN_BYTES_WORTH_PACKING: u64 = 256 << 20;

/// Drop the stored files of old runs, and say what takes the room
///
/// It keeps all that the latest successes of each stage, pinned runs and all recent events refer to, and what
/// running stages hold. No event is dropped, and one is added that lists what went. Files that were set aside
/// go only if the store keeps their bytes.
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

/// What `stagelog gc` has dropped and kept, or would with `--dry-run`.
#[derive(Serialize, JsonSchema)]
pub struct GcOutput {
    /// What had been set aside, and was removed because the store keeps its bytes.
    cleared: Vec<SetAsideOutput>,
    /// The objects that were dropped, in the order of their digests.
    dropped: Vec<GcOutputObject>,
    /// The total length of the dropped objects.
    dropped_bytes: u64,
    /// Whether nothing was changed, because of `--dry-run`.
    dry_run: bool,
    /// How many objects were kept.
    kept: usize,
    /// The total length of the kept objects.
    kept_bytes: u64,
    /// How many files and folders of killed runs were removed.
    leftovers: usize,
    /// What takes the room in the ledger's folder now.
    room: LedgerRoom,
    /// What stays set aside, because it may be the only copy.
    set_aside: Vec<SetAsideOutput>,
}

/// An object that was dropped.
#[derive(Serialize, JsonSchema)]
struct GcOutputObject {
    /// The SHA-256 of its bytes.
    digest: Digest,
    /// Its length in bytes.
    size: u64,
    /// The stages of which an older run cannot be replayed or restored without it.
    stages: BTreeSet<StageName>,
}

impl GcOutput {
    fn new(collection: Collection, room: LedgerRoom, dry_run: bool) -> Self {
        let dropped_bytes = collection.dropped_in_all().bytes;
        let mut dropped = Vec::new();
        for object in collection.dropped {
            dropped.push(GcOutputObject { digest: object.digest, size: object.bytes, stages: object.stages });
        }
        Self {
            cleared: collection.cleared.iter().map(SetAsideOutput::of).collect(),
            set_aside: collection.still_set_aside.iter().map(SetAsideOutput::of).collect(),
            dropped,
            dropped_bytes,
            dry_run,
            room,
            kept: collection.kept.objects,
            kept_bytes: collection.kept.bytes,
            leftovers: collection.litter.len(),
        }
    }
}

/// Any age but zero needs its unit, because a bare 30 could mean days as well as seconds.
fn parse_age(text: &str) -> Result<Duration, String> {
    match quantity::parse_wait(text) {
        Ok(age) if age.is_zero() || text.contains(char::is_alphabetic) => Ok(age),
        Ok(_) | Err(_) => Err("write a time with its unit, such as 36h or 30d".to_owned()),
    }
}

impl GcArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let ledger = common.open()?;
        ledger.check_writable()?;
        let writer = if self.dry_run { None } else { Some(common.writer(&ledger)?) };
        let rule = Retention { runs: self.keep_runs.get(), within: self.keep_within };
        let (collection, room) = ledger.collect(rule, writer.as_ref())?;
        if common.json {
            terminal::json(&GcOutput::new(collection, room, self.dry_run));
        } else {
            print(&collection, self.dry_run);
            print_room(&room);
            note_why_all_is_kept(&collection, rule);
        }
        Ok(Exit::Success)
    }
}

fn print(collection: &Collection, dry_run: bool) {
    let dropped = amount(collection.dropped_in_all());
    let kept = amount(collection.kept);
    if dry_run {
        terminal::line(format_args!("would drop {dropped}, and keep {kept}"));
    } else {
        terminal::line(format_args!("dropped {dropped}, and kept {kept}"));
    }
    for (stage, tally) in collection.dropped_by_stage() {
        terminal::line(format_args!("  of older runs of {stage}: {}", amount(tally)));
    }
    if collection.dropped.iter().any(|object| object.stages.len() > 1) {
        terminal::line("  an object that several stages used counts for each");
    }
    if !collection.litter.is_empty() {
        let verb = if dry_run { "would remove" } else { "removed" };
        terminal::line(format_args!("{verb} {} of killed runs", count(collection.litter.len(), "leftover")));
    }
    if !collection.cleared.is_empty() {
        let verb = if dry_run { "would clear" } else { "cleared" };
        let cleared = count(collection.cleared.len(), "set-aside item");
        terminal::line(format_args!("{verb} {cleared} that the store has"));
    }
    if !collection.still_set_aside.is_empty() {
        let kept = count(collection.still_set_aside.len(), "set-aside item");
        notice::note(format_args!("kept {kept} that the store lacks; `stagelog status` lists them"));
    }
}

fn print_room(room: &LedgerRoom) {
    let mut parts = vec![format!("{} in plain objects", HumanBytes(room.plain))];
    if room.packed > 0 {
        parts.push(format!(
            "{} in packed ones (for {})",
            HumanBytes(room.packed),
            HumanBytes(room.packed_length)
        ));
    }
    if room.set_aside > 0 {
        parts.push(format!("{} set aside", HumanBytes(room.set_aside)));
    }
    parts.push(format!("{} in the log and its index", HumanBytes(room.journal + room.other)));
    terminal::line(format_args!("the ledger has {}", parts.join(", ")));
    for stage in room.stages.iter().take(MOST_STAGES_WITH_ROOM) {
        terminal::line(format_args!("  kept for {}: {}", stage.name, HumanBytes(stage.length)));
    }
    if room.plain > PLAIN_BYTES_WORTH_PACKING {
        notice::note("`stagelog pack` stores checkpoints and the versions of large files in less room");
    }
}

fn note_why_all_is_kept(collection: &Collection, rule: Retention) {
    if !collection.dropped.is_empty() || collection.kept.objects == 0 {
        return;
    }
    if collection.kept_for_age.objects > 0 {
        notice::note(format_args!(
            "--keep-within alone keeps {}; 0 lets them go",
            amount(collection.kept_for_age)
        ));
    } else {
        let runs = count(rule.runs, "run");
        notice::note(format_args!(
            "all belong to the last {runs} of a stage, which --keep-runs keeps, or to a pin or the log"
        ));
    }
}

fn amount(tally: ObjectTally) -> String {
    format!("{} ({})", count(tally.objects, "object"), HumanBytes(tally.bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_needs_a_unit_unless_it_is_zero() {
        assert_eq!(parse_age("36h"), Ok(Duration::from_secs(36 * 3600)));
        assert_eq!(parse_age("0"), Ok(Duration::ZERO));
        assert!(parse_age("30").is_err());
    }
}
