use std::path::Path;

use serde_json::json;

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Exit, Result},
        notice,
        os::files,
    },
    pipeline,
    store::ledger::Ledger,
};

/// Make a ledger in this folder, and a key if you have none
///
/// Prints the key that auditors pass to `verify --trust`. A ledger that is there is left as it is.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stagelog init --starter && stagelog run\n  stagelog init --origin lab.example/pumps"
)]
pub struct InitArgs {
    /// The name in the ledger's checkpoints [default: stagelog/ID]
    #[arg(long, value_name = "NAME")]
    origin: Option<String>,
    /// Also write a stagelog.toml to start from, and its JSON Schema for editors
    #[arg(long)]
    starter: bool,
}

impl InitArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let folder = common.new_ledger()?;
        let created = Ledger::create(&folder, &common.key_path()?, self.origin.as_deref())?;
        let ledger = Ledger::open(&folder)?;
        let rules = ledger.locked(|locked| Ok(locked.rules().clone()))?;
        if !created {
            notice::note(format_args!("there is a ledger at {} already", folder.display()));
        }
        self.starter.then(write_starter).transpose()?;
        if common.json {
            let key = rules.founder().to_string();
            terminal::json(
                &json!({ "created": created, "path": ledger.folder().to_string_lossy(), "ledger": rules.ledger(), "key": key }),
            );
        } else {
            terminal::line(rules.founder());
        }
        Ok(Exit::Success)
    }
}

fn write_starter() -> Result<()> {
    let schema = format!("{:#}\n", pipeline::schema());
    for (name, text) in [(pipeline::FILE_NAME, pipeline::STARTER), ("stagelog.schema.json", &schema)] {
        if files::occupied(Path::new(name)) {
            notice::note(format_args!("there is a {name} already, which is left as it is"));
            let first_line = text.lines().next().filter(|line| line.starts_with('#'));
            first_line
                .inspect(|line| notice::note(format_args!("for your editor, start it with the line {line}")));
        } else {
            files::save(Path::new(name), text.as_bytes())?;
            notice::note(format_args!("wrote {name}"));
        }
    }
    Ok(())
}
