use std::{
    io,
    path::{Path, PathBuf},
};

use clap::CommandFactory as _;
use clap_mangen::roff::{Roff, roman};
use serde_json::json;

use super::{CommonOptions, terminal};
use crate::base::{
    error::{Doing as _, Exit, Result},
    os::files,
};

/// Write a man page for each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog man ~/.local/share/man/man1")]
pub struct ManArgs {
    /// The folder, which is made if it is not there
    dir: PathBuf,
}

impl ManArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let mut all = super::Cli::command().disable_help_subcommand(true);
        all.build();
        files::create_folder(&self.dir)?;
        let pages = write(&all, &self.dir)?;
        match common.json {
            true => terminal::json(&json!({ "path": self.dir.to_string_lossy(), "pages": pages })),
            false => terminal::line(format_args!("wrote {pages} pages to {}", self.dir.display())),
        }
        Ok(Exit::Success)
    }
}

/// With those of its subcommands. Returns their number.
fn write(command: &clap::Command, folder: &Path) -> Result<usize> {
    let page = clap_mangen::Man::new(command.clone()).source(concat!("stagelog ", env!("CARGO_PKG_VERSION")));
    let path = folder.join(page.get_filename());
    let text = render(&page, command).doing("write", &path)?;
    files::replace(&path, &text, files::Durability::Cached)?;
    let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    shown.map(|command| write(command, folder)).chain([Ok(1)]).sum()
}

fn render(page: &clap_mangen::Man, command: &clap::Command) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    page.render_title(&mut text).and_then(|()| page.render_name_section(&mut text))?;
    // The page's own synopsis would leave out values, and the `--` before a command.
    section("Synopsis", command.clone().render_usage().to_string().trim_start_matches("Usage:"), &mut text)?;
    page.render_description_section(&mut text).and_then(|()| page.render_options_section(&mut text))?;
    command.has_subcommands().then(|| page.render_subcommands_section(&mut text)).transpose()?;
    let after = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    for (heading, lines) in after.split("\n\n").filter_map(|paragraph| paragraph.split_once(":\n")) {
        section(heading, lines, &mut text)?;
    }
    Ok(text)
}

/// Of lines that must not be joined.
fn section(heading: &str, lines: &str, to: &mut Vec<u8>) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control("SH", [heading.to_uppercase().as_str()]).control("nf", []);
    lines.lines().for_each(|line| _ = roff.text([roman(line.trim_start())]));
    roff.control("fi", []).to_writer(to)
}
