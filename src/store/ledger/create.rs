//! Founding a ledger.

use std::{fs, path::Path};

use ledger_schema::{Chain, Draft, LedgerId, Note, VerifierKey, body::LedgerCreated, merkle::Tree};

use super::{Journal, Ledger, checkpoint};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice, os,
        os::files,
    },
    store::{keys, objects::Objects},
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
        check_key_place(folder, key)?;
        let key = keys::load_or_create(key)?.private;
        let id = LedgerId::from(os::random());
        let origin = origin.map_or_else(|| format!("stagelog/{id}"), str::to_owned);
        VerifierKey::new(&origin, key.public())?;

        let mut tree = Tree::default();
        let created = LedgerCreated::builder().id(id).origin(&origin).founder(key.public()).build();
        let mut chain = Chain::new(id, os::random().into(), os::random().into(), key.public().id());
        let first = chain.link(Draft::witnessed(&created.into()), os::now(), || tree.head());
        let first = first.map_err(Error::bad_input)?.sign(&key);
        tree.push(first.leaf());

        let note = checkpoint::sign(&origin, tree.head(), 0, [&key])?;
        let made = Self::assemble(folder, [Ok(first.line().into())], &note, |_| Ok(()))?;
        made.then(|| notice::note(format_args!("made a ledger at {}", folder.display())));
        Ok(made)
    }

    /// Makes a ledger of these lines, whole or not at all. `fill` adds its objects. Returns false if one is there.
    pub fn assemble(
        folder: &Path,
        lines: impl IntoIterator<Item = Result<Vec<u8>>>,
        note: &Note,
        fill: impl FnOnce(&Objects) -> Result<()>,
    ) -> Result<bool> {
        // The lock is the first thing that a founder makes, so with it there, the rest is ours.
        if files::has_entries(folder) && !folder.join("lock").exists() && !Self::exists(folder) {
            return Err(Error::bad_input(format!("{} holds other files than a ledger", folder.display()))
                .old_hint(format!(
                    "name a new or empty folder, such as {}",
                    folder.join(files::OWN_PREFIX).display()
                )));
        }
        files::create_folder(folder)?;
        let _lock = super::lock(folder)?;
        if Self::exists(folder) {
            return Ok(false);
        }
        let unfinished = folder.join(UNFINISHED);
        files::create_folder(&unfinished)?;
        files::create_folder(&folder.join("objects"))?;
        fs::write(folder.join(".gitignore"), "*\n").doing("write in", folder)?;
        fill(&Objects::of(folder))?;
        Journal::at(unfinished.clone()).write_new(lines)?;
        checkpoint::write(folder, note)?;
        fs::rename(&unfinished, folder.join("journal")).doing("write in", folder)?;
        files::sync_upward(folder).map(|()| true)
    }
}

/// Refuses a place for a private key that is inside a ledger's folder.
pub fn check_key_place(folder: &Path, key: &Path) -> Result<()> {
    let absolute = |path| std::path::absolute(path).doing("find", path);
    if absolute(key)?.starts_with(absolute(folder)?) {
        return Err(Error::bad_input("the key would lie inside the ledger, which is meant to be shared")
            .old_hint("name a path outside it"));
    }
    Ok(())
}
