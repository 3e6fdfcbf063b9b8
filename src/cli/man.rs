use std::path::{Path, PathBuf};

use clap::CommandFactory as _;
use clap_mangen::roff::{Roff, roman};
use serde_json::json;

use super::Setting;
use crate::{
    error::{Doing as _, Exit, Result},
    os::files,
    terminal,
};

/// Write a man page for each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog man ~/.local/share/man/man1")]
pub struct Man {
    /// The folder, which is made if it is not there
    dir: PathBuf,
}

impl Man {
    pub fn execute(self, setting: &Setting) -> Result<Exit> {
        let mut all = super::Cli::command().disable_help_subcommand(true);
        all.build();
        files::create_folder(&self.dir)?;
        let pages = write(&all, &self.dir)?;
        match setting.json {
            true => terminal::json(&json!({ "path": self.dir.to_string_lossy(), "pages": pages })),
            false => terminal::line(format_args!("wrote {pages} pages to {}", self.dir.display())),
        }
        Ok(Exit::Success)
    }
}

/// With those of its subcommands. Returns their number.
fn write(command: &clap::Command, folder: &Path) -> Result<usize> {
    let bare = command.clone().after_help(None::<&str>);
    let page = clap_mangen::Man::new(bare).source(concat!("stagelog ", env!("CARGO_PKG_VERSION")));
    let (path, mut text) = (folder.join(page.get_filename()), Vec::new());
    page.render(&mut text).doing("write", &path)?;

    // Each paragraph after the flags is a heading and lines that must not be joined.
    let mut sections = Roff::new();
    for section in command.get_after_help().map(ToString::to_string).unwrap_or_default().split("\n\n") {
        let Some((heading, lines)) = section.split_once(":\n") else { continue };
        sections.control("SH", [heading.to_uppercase().as_str()]).control("nf", []);
        lines.lines().for_each(|line| _ = sections.text([roman(line.trim_start())]));
        sections.control("fi", []);
    }
    text.extend(sections.render().as_bytes());
    files::replace(&path, &text, files::Durability::Cached)?;
    let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    shown.map(|command| write(command, folder)).chain([Ok(1)]).sum()
}
