//! Packs the context of an image build, as it is sent to the Docker engine.
//!
//! Invariant: times, owners and the user's umask stay out of the archive, as they do of the recorded input.

use std::{
    fs::File,
    io::{self, BufWriter},
    path::Path,
};

use ledger_schema::manifest::{Manifest, Node};
use tar::{EntryType, Header};

use crate::base::os::files::os_path;

/// The name of the Dockerfile as it is sent. The engine drops it from the context, because `.dockerignore` names it.
pub const PINNED_DOCKERFILE: &str = ".stagelog.Dockerfile";

const DOCKERIGNORE: &str = ".dockerignore";
const PLAIN_MODE: u32 = 0o644;
const EXECUTABLE_MODE: u32 = 0o755;

/// Writes the archive `to`, with the `entries` of `folder` and the text of the Dockerfile.
pub fn pack(folder: &Path, entries: &Manifest, dockerfile: &str, to: &Path) -> io::Result<()> {
    let mut tar = tar::Builder::new(BufWriter::new(File::create(to)?));
    for (name, node) in entries {
        let name = os_path(name);
        // The user's own rules have been applied to `entries`, and ours take their place.
        if name == DOCKERIGNORE {
            continue;
        }
        match node {
            Node::File { size, executable, .. } => {
                let mode = if *executable { EXECUTABLE_MODE } else { PLAIN_MODE };
                let file = File::open(folder.join(name))?;
                tar.append_data(&mut header(EntryType::Regular, mode, *size), name, file)?;
            }
            Node::Folder => {
                tar.append_data(&mut header(EntryType::Directory, EXECUTABLE_MODE, 0), name, io::empty())?;
            }
            Node::Link { target } => {
                tar.append_link(&mut header(EntryType::Symlink, EXECUTABLE_MODE, 0), name, os_path(target))?;
            }
        }
    }

    let ignored = format!("{PINNED_DOCKERFILE}\n{DOCKERIGNORE}\n");
    for (name, text) in [(PINNED_DOCKERFILE, dockerfile), (DOCKERIGNORE, &ignored)] {
        tar.append_data(
            &mut header(EntryType::Regular, PLAIN_MODE, text.len() as u64),
            name,
            text.as_bytes(),
        )?;
    }
    // Dropping the archive or the buffer would finish them too, but would lose an error.
    tar.into_inner()?.into_inner()?;
    Ok(())
}

fn header(entry_type: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(entry_type);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
