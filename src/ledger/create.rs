//! Founding a ledger.

use std::{fs, path::Path};

use ledger_schema::{Chain, Draft, LedgerId, VerifierKey, body::LedgerCreated, merkle::Tree};

use super::{Journal, Ledger};
use crate::{
    error::{Doing as _, Error, Result},
    keys,
    os::{self, files},
    terminal,
};

/// The journal, until all else is in place. Its rename is what brings the ledger into being.
pub(super) const UNFINISHED: &str = "journal.new";

impl Ledger {
    /// Makes a ledger in `folder`, and a key at `key` if there is none. Returns false if a ledger
    /// is there already, perhaps because another process was quicker.
    pub fn create(folder: &Path, key: &Path, origin: Option<&str>) -> Result<bool> {
        if Self::exists(folder) {
            return Ok(false);
        }
        check_place(folder, key)?;
        let key = keys::load_or_create(key)?.private;
        let id = LedgerId::from(os::random());
        let origin = origin.map_or_else(|| format!("stagelog/{id}"), str::to_owned);
        VerifierKey::new(&origin, key.public())?;

        files::create_folder(folder)?;
        let _lock = super::lock(folder)?;
        if Self::exists(folder) {
            return Ok(false);
        }
        let mut tree = Tree::default();
        let created = LedgerCreated::builder().id(id).origin(&origin).founder(key.public()).build();
        let mut chain = Chain::new(id, os::random().into(), os::random().into(), key.public().id());
        let first = chain.link(Draft::witnessed(&created.into()), os::now(), || tree.head());
        let first = first.map_err(Error::bad_input)?.sign(&key);
        tree.push(first.leaf());

        let unfinished = folder.join(UNFINISHED);
        files::create_folder(&unfinished)?;
        files::create_folder(&folder.join("objects"))?;
        fs::write(folder.join(".gitignore"), "*\n").doing("write in", folder)?;
        Journal::at(unfinished.clone()).write_new([Ok(first.line().into())])?;
        super::write_checkpoint(folder, &origin, tree.head(), &key)?;
        fs::rename(&unfinished, folder.join("journal")).doing("write in", folder)?;
        files::sync_upward(folder)?;
        terminal::note(format_args!("made a ledger at {}", folder.display()));
        Ok(true)
    }
}

fn check_place(folder: &Path, key: &Path) -> Result<()> {
    let absolute = |path| std::path::absolute(path).doing("find", path);
    if absolute(key)?.starts_with(absolute(folder)?) {
        return Err(Error::bad_input("the key would lie inside the ledger, which is meant to be shared")
            .hint("give --key a path outside it"));
    }
    // The lock is the first thing that a founder makes, so with it there, the rest is ours.
    if files::has_entries(folder) && !folder.join("lock").exists() {
        return Err(Error::bad_input(format!("{} holds other files than a ledger", folder.display())).hint(
            format!("name a new or empty folder, such as {}", folder.join(files::OWN_PREFIX).display()),
        ));
    }
    Ok(())
}
