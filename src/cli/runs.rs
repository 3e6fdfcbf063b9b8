//! `stagelog runs`, which compares runs by their parameters and metrics.

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice},
    store::keys,
    views::runs::{self, RunChoice, RunCondition, RunTable},
};

/// List runs with their parameters, metrics and verdicts
///
/// The ledger is verified first. `stagelog restore STAGE --run ID` makes any of the runs current.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog runs train --sort accuracy --reverse --limit 1\n  stagelog runs --where 'loss<0.2' --csv"
)]
pub struct RunsArgs {
    /// Stages or sweeps [default: all that have parameters or metrics]
    #[arg(value_name = "STAGE")]
    stages: Vec<String>,
    /// Sort by a metric or a parameter, the least first [default: the oldest first]
    #[arg(long, value_name = "METRIC")]
    sort: Option<String>,
    /// Put the greatest, or the latest, first
    #[arg(long)]
    reverse: bool,
    /// List only the runs of which this holds, such as 'accuracy>=0.9' or model=tree
    #[arg(long = "where", value_name = "CONDITION")]
    conditions: Vec<RunCondition>,
    /// List only the first N
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print CSV, with every parameter
    #[arg(long, conflicts_with_all = ["json", "markdown"])]
    csv: bool,
    /// Print a table in Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// The key that must have founded the ledger, or a file that holds it
    #[arg(long, value_name = "KEY")]
    trust: Option<String>,
}

impl RunsArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let choice = RunChoice {
            stages: &self.stages,
            conditions: &self.conditions,
            sort: self.sort.as_deref(),
            reverse: self.reverse,
            limit: self.limit,
        };
        let founder = self.trust.as_deref().map(keys::trusted).transpose()?;
        let output = runs::list(&common.open()?, founder, &choice)?;
        if common.json {
            terminal::json(&output);
        } else if self.csv {
            terminal::raw(&RunTable::whole(&output.runs).csv());
        } else if output.runs.is_empty() {
            notice::note("there is no such run");
        } else {
            let table = RunTable::brief(&output.runs);
            for line in if self.markdown { table.markdown() } else { table.aligned() } {
                terminal::line(line);
            }
        }
        Ok(Exit::Success)
    }
}
