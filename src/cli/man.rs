//! `stagelog man`: writes man pages from the same descriptions that `--help` shows.

use std::{
    io,
    path::{Path, PathBuf},
};

use clap::CommandFactory as _;
use clap_mangen::roff::{Roff, roman};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

/// Write a man page for each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog man ~/.local/share/man/man1")]
pub struct ManArgs {
    /// The folder, which is made if it is not there
    dir: PathBuf,
}

/// What `stagelog man --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct ManOutput {
    /// How many pages were written.
    pub pages: usize,
    /// The folder that holds the pages.
    pub path: String,
}

impl ManArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let mut all = super::Cli::command().disable_help_subcommand(true);
        all.build();
        files::create_folder(&self.dir)?;
        let pages = write_pages(&all, &self.dir)?;
        if common.json {
            terminal::json(&ManOutput { pages, path: self.dir.to_string_lossy().into_owned() });
        } else {
            terminal::line(format_args!("wrote {pages} pages to {}", self.dir.display()));
        }
        Ok(Exit::Success)
    }
}

/// Writes the page of a command, and those of its subcommands. Returns how many pages that makes.
fn write_pages(command: &clap::Command, folder: &Path) -> Result<usize> {
    let page = clap_mangen::Man::new(command.clone()).source(concat!("stagelog ", env!("CARGO_PKG_VERSION")));
    let path = folder.join(page.get_filename());
    let text = render(&page, command).doing("write", &path)?;
    files::replace(&path, &text, files::Durability::Cached)?;

    let mut pages = 1;
    for subcommand in command.get_subcommands() {
        if !subcommand.is_hide_set() {
            pages += write_pages(subcommand, folder)?;
        }
    }
    Ok(pages)
}

fn render(page: &clap_mangen::Man, command: &clap::Command) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    page.render_title(&mut text)?;
    page.render_name_section(&mut text)?;
    // The page's own synopsis would leave out values, and the `--` before a command.
    let usage = command.clone().render_usage().to_string();
    render_verbatim_section("Synopsis", usage.trim_start_matches("Usage:"), &mut text)?;
    page.render_description_section(&mut text)?;
    page.render_options_section(&mut text)?;
    if command.has_subcommands() {
        page.render_subcommands_section(&mut text)?;
    }
    // Each paragraph at the end of the help that has a heading, such as `Examples:`, becomes a section.
    let after_help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    for paragraph in after_help.split("\n\n") {
        if let Some((heading, lines)) = paragraph.split_once(":\n") {
            render_verbatim_section(heading, lines, &mut text)?;
        }
    }
    Ok(text)
}

/// Renders a section whose lines must not be joined.
fn render_verbatim_section(heading: &str, lines: &str, to: &mut Vec<u8>) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control("SH", [heading.to_uppercase().as_str()]);
    // `nf` stops roff from filling lines, and `fi` starts it again.
    roff.control("nf", []);
    for line in lines.lines() {
        roff.text([roman(line.trim_start())]);
    }
    roff.control("fi", []);
    roff.to_writer(to)
}
