//! `stagelog pack`: stores checkpoints and the versions of large files in less room.

use indicatif::HumanBytes;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    audit::pack::Packing,
    base::{error::Result, notice, text::count},
};

/// Store checkpoints and the versions of large files in less room
///
/// It keeps each tensor as its difference from the checkpoint before, and keeps once what several files have in
/// common. Every file keeps its digest, and is read back before its plain copy goes. Stages and a server can go on
/// meanwhile.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog pack --dry-run")]
pub struct PackArgs {
    /// Say what would be packed, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// What `stagelog pack` has done, or would with `--dry-run`.
#[derive(Serialize, JsonSchema)]
pub struct PackOutput {
    /// Whether nothing was changed, because of `--dry-run`.
    dry_run: bool,
    /// A message for each object that was found damaged, and stays as it was.
    failed: Vec<String>,
    /// How many objects were packed.
    objects: usize,
    /// How many bytes they take now. It is null with `--dry-run`.
    packed_bytes: Option<u64>,
    /// How many bytes they took before.
    plain_bytes: u64,
}

impl PackArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let packing = common.open()?.pack(self.dry_run)?;
        if common.json {
            terminal::json(&PackOutput {
                dry_run: self.dry_run,
                failed: packing.failures.iter().map(ToString::to_string).collect(),
                objects: packing.packed.objects,
                packed_bytes: if self.dry_run { None } else { Some(packing.added_bytes) },
                plain_bytes: packing.packed.bytes,
            });
        } else {
            print(&packing, self.dry_run);
        }
        let mut exit = Exit::Success;
        for error in &packing.failures {
            notice::error(error);
            exit = exit.max(error.kind().into());
        }
        Ok(exit)
    }
}

fn print(packing: &Packing, dry_run: bool) {
    let Packing { packed, added_bytes, .. } = packing;
    let objects = format!("{} ({})", count(packed.objects, "object"), HumanBytes(packed.bytes));
    if packed.objects == 0 {
        terminal::line("nothing to pack");
    } else if dry_run {
        terminal::line(format_args!("would pack {objects}"));
    } else {
        let percent = 100.0 * *added_bytes as f64 / packed.bytes as f64;
        terminal::line(format_args!(
            "packed {objects} into {}, which is {percent:.0}%",
            HumanBytes(*added_bytes)
        ));
    }
}
