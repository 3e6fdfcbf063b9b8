//! Gives a new project a first pipeline file, with a schema for the user's editor.

use std::path::Path;

use super::{FILE_NAME, schema};
use crate::base::{error::Result, notice, os::files};

const STARTER: &str = include_str!("starter.toml");

/// Writes both files into the working folder. A file that is there already is left as it is.
pub fn write_starter() -> Result<()> {
    write_unless_present(FILE_NAME, STARTER)?;
    write_unless_present("stagelog.schema.json", &format!("{:#}\n", schema()))
}

fn write_unless_present(name: &str, text: &str) -> Result<()> {
    if !files::occupied(Path::new(name)) {
        files::save(Path::new(name), text.as_bytes())?;
        notice::note(format_args!("wrote {name}"));
        return Ok(());
    }
    notice::note(format_args!("there is a {name} already, which is left as it is"));
    // The starter's first line is a comment that tells editors where the schema is.
    let first_line = text.lines().next().unwrap_or_default();
    if first_line.starts_with('#') {
        notice::note(format_args!("for your editor, start it with the line {first_line}"));
    }
    Ok(())
}
