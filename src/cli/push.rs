use std::path::PathBuf;

use ledger_schema::body::Role;
use serde_json::json;

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Error, Exit, Result},
        notice,
        notice::Activity,
        text::count,
    },
    store::ledger::{Ledger, Pushed, Spool},
};

/// Deliver the events and objects of spools to the ledger
///
/// Each event arrives once, however often this is repeated. A spool is never changed: remove it once it is delivered
/// and its job has ended.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog run --spool spools/$SLURM_JOB_ID
  stagelog push spools/*")]
pub struct PushArgs {
    /// The spools [default: that of --spool]
    #[arg(value_name = "SPOOL")]
    spools: Vec<PathBuf>,
    /// As an admin, keep a spool that the ledger refuses as evidence, which satisfies no rule
    #[arg(long)]
    adopt: bool,
}

impl PushArgs {
    pub fn execute(mut self, common: &CommonOptions, default: Option<PathBuf>) -> Result<Exit> {
        self.spools.extend(default.filter(|_| self.spools.is_empty()));
        if self.spools.is_empty() {
            return Err(
                Error::bad_input("there is no spool to push").old_hint("name one, or set STAGELOG_SPOOL")
            );
        }
        let spools = self.spools.iter().map(|folder| Spool::open(folder)).collect::<Result<Vec<_>>>()?;
        let (ledger, mut exit, mut reports) = (common.open()?, Exit::Success, Vec::new());
        for (spool, name) in spools.iter().zip(self.spools.iter().map(|path| path.to_string_lossy())) {
            let activity = Activity::start(&name);
            let done = if self.adopt { adopt(&ledger, spool, common) } else { push(&ledger, spool, common) };
            drop(activity);
            let mut report = match done {
                Ok((report, words)) => {
                    (!common.json).then(|| terminal::line(format_args!("{name}: {words}")));
                    exit = exit.max(if report["absent_objects"].as_u64() > Some(0) {
                        Exit::Unavailable
                    } else {
                        Exit::Success
                    });
                    report
                }
                // One job's spool does not hold up the others.
                Err(error) => {
                    notice::error(&error);
                    exit = exit.max(error.exit);
                    json!({ "error": error.message })
                }
            };
            report["path"] = name.into();
            reports.push(report);
        }
        common.json.then(|| terminal::json(&json!({ "ok": exit == Exit::Success, "spools": reports })));
        Ok(exit)
    }
}

fn push(ledger: &Ledger, spool: &Spool, common: &CommonOptions) -> Result<(serde_json::Value, String)> {
    let pushed @ Pushed { events, appended, new_objects, absent_objects } =
        ledger.push(spool, || common.writer_as(ledger, Role::ALL))?;
    if absent_objects > 0 {
        let absent = count(absent_objects, "object");
        notice::error(
            &Error::unavailable(format!("the spool lacks {absent}"))
                .old_hint("if it was copied in part, complete it and push again"),
        );
    }
    let words = format!(
        "delivered {} ({appended} new) and {}",
        count(events, "event"),
        count(new_objects, "new object")
    );
    Ok((json!(pushed), words))
}

fn adopt(ledger: &Ledger, spool: &Spool, common: &CommonOptions) -> Result<(serde_json::Value, String)> {
    let index = ledger.adopt(spool, &common.writer_as(ledger, &[Role::Admin])?)?;
    Ok((json!({ "adopted": index }), format!("kept as evidence in event {index}")))
}
