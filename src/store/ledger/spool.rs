//! A spool: events that are signed, and their objects, until `push` delivers them.
//!
//! Invariant: it takes no lock, here or in the ledger. Each append is a new file that appears whole, and no file is
//! ever changed.
//!
//! Invariant: its events name only the ledger's own checkpoints and indices, which hold wherever they will stand.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::{
    Digest, Entry, StageName,
    merkle::{LeafHash, TreeHead},
};
use stagelog_replay::{Logged, rules::Rules};

use super::{Ledger, Locked, SignedCheckpoint, damage, index::Index};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os,
        os::{files, files::Durability},
    },
    store::objects::Objects,
};

const EVENTS: &str = "events";

pub struct Spool {
    folder: PathBuf,
}

impl Spool {
    pub fn open(folder: &Path) -> Result<Self> {
        if !folder.join(EVENTS).is_dir() {
            return Err(Error::bad_input(format!("there is no spool at {}", folder.display()))
                .old_hint("name the folder that a command was given as --spool, or several as FOLDER/*"));
        }
        Ok(Self { folder: std::path::absolute(folder).doing("find", folder)? })
    }

    fn open_or_create(folder: &Path) -> Result<Self> {
        let has_entries = files::has_entries(folder);
        if !folder.join(EVENTS).is_dir() {
            if has_entries || folder.is_file() {
                return Err(Error::bad_input(format!("{} holds other files than a spool", folder.display()))
                    .old_hint("name a new or empty folder"));
            }
            files::create_folder(&folder.join(EVENTS))?;
            files::create_folder(&folder.join("objects"))?;
            fs::write(folder.join(".gitignore"), "*\n").doing("write in", folder)?;
            files::sync_upward(folder)?;
        }
        Self::open(folder)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn objects(&self) -> Objects {
        Objects::lockless(&self.folder)
    }

    /// The names of its files of events, in their order.
    pub(super) fn files(&self) -> Result<BTreeSet<String>> {
        let folder = self.folder.join(EVENTS);
        let names = fs::read_dir(&folder).doing("read", &folder)?.map(|entry| Ok(entry?.file_name()));
        let names = names.collect::<std::io::Result<Vec<_>>>().doing("read", &folder)?;
        let names = names.into_iter().filter_map(|name| name.into_string().ok());
        Ok(names.filter(|name| name.ends_with(".jsonl") && !name.starts_with('.')).collect())
    }

    pub(super) fn lines<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<Vec<u8>>> {
        let mut lines = Vec::new();
        for name in names {
            let bytes = files::read_data(&self.folder.join(EVENTS).join(name))?;
            let own = bytes
                .split(|&byte| byte == b'\n')
                .map(<[u8]>::trim_ascii_end)
                .filter(|line| !line.is_empty());
            lines.extend(own.map(<[u8]>::to_vec));
        }
        Ok(lines)
    }

    /// Durably, after all that is there. Gives the file's name.
    fn add(&self, events: &[Logged]) -> Result<String> {
        let last = self.files()?.iter().filter_map(|name| name.split('-').next()?.parse::<u64>().ok()).max();
        let name =
            format!("{:012}-{:.12}.jsonl", last.map_or(0, |last| last + 1), Digest::of(os::random::<16>()));
        let text: String = events.iter().flat_map(|logged| [logged.entry().line(), "\n"]).collect();
        files::replace(&self.folder.join(EVENTS).join(&name), text.as_bytes(), Durability::Synced)
            .map(|()| name)
    }
}

/// A ledger as it would be with a spool's events after its own.
pub(super) struct View {
    pub spool: Spool,
    /// With the checkpoint's head. Made when it is first needed.
    folded: Mutex<Option<(Rules, Index, TreeHead)>>,
    /// The spool's files that are in it.
    taken: Mutex<BTreeSet<String>>,
}

impl Ledger {
    /// From here on the ledger is only read, and all that is new goes to the spool in `folder`.
    pub fn spooling_to(self, folder: &Path) -> Result<Self> {
        let spool = Spool::open_or_create(folder)?;
        Ok(Self {
            objects: spool.objects().on_top_of(self.objects),
            spooled: Some(View { spool, folded: Mutex::default(), taken: Mutex::default() }),
            stand_in: Some(files::temporary_in(&std::env::temp_dir())?),
            remote: None,
            folder: self.folder,
        })
    }

    /// The stages whose latest success is in the spool alone.
    pub fn unpushed_stages(&self) -> Result<Vec<StageName>> {
        let Some(view) = &self.spooled else { return Ok(Vec::new()) };
        view.with(self, |locked| {
            let runs = locked.stages()?.into_iter().filter_map(|stage| stage.success);
            Ok(runs.filter(|run| run.index >= locked.signed_size()).map(|run| run.name).collect())
        })
    }
}

impl View {
    pub fn with<T>(&self, ledger: &Ledger, work: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        let mut folded = self.folded.lock().unwrap();
        let (rules, index, signed) = match folded.take() {
            Some(folded) => folded,
            None => {
                self.taken.lock().unwrap().clear();
                // Even with no lock, the journal holds all that the checkpoint covers if that is read first.
                let (claim, rules) = (SignedCheckpoint::read(&ledger.folder)?, ledger.rules()?);
                let (index, _) = ledger.index_into(&ledger.cache().join("log"), &rules, &claim)?;
                (rules, index, claim.head)
            }
        };
        let mut locked = Locked::over(ledger, rules, index, signed);
        self.take_new_files(&mut locked)?;
        let result = work(&mut locked);
        locked.index.rewind();
        *folded = (!locked.has_failed()).then_some((locked.rules, locked.index, signed));
        result
    }

    /// Other processes may share the spool.
    fn take_new_files(&self, locked: &mut Locked<'_>) -> Result<()> {
        let mut taken = self.taken.lock().unwrap();
        let new = &self.spool.files()? - &taken;
        let lines = locked.lacking(self.spool.lines(&new)?)?;
        locked.try_out(&lines, &locked.ledger.objects)?.map_err(|refusal| {
            refusal
                .at(format_args!("the ledger refuses the spool {}", self.spool.folder.display()))
                .old_hint("keep it, and name a new one")
        })?;
        taken.extend(new);
        locked.head = locked.index.head();
        locked.index.commit()
    }

    pub fn add(&self, events: &[Logged]) -> Result<()> {
        self.spool.add(events).map(|name| _ = self.taken.lock().unwrap().insert(name))
    }
}

impl Locked<'_> {
    /// Those of these lines that the log does not have, each once.
    pub(super) fn lacking(&self, mut lines: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let entries: Vec<_> = lines.iter().filter_map(|line| Entry::parse(line).ok()).collect();
        let mut may_be_known = BTreeSet::new();
        for event in entries.iter().map(Entry::event) {
            may_be_known.extend(self.rules.knows_chain(&self.index, event.chain)?.then_some(event.run));
        }
        let mut known = self.leaves_of(may_be_known)?;
        lines.retain(|line| known.insert(LeafHash::of(line), 0).is_none());
        Ok(lines)
    }

    /// Checks lines that were signed elsewhere as if they came next, and leaves them pending. The inner error is the
    /// ledger's refusal.
    pub(super) fn try_out(&mut self, lines: &[Vec<u8>], objects: &Objects) -> Result<Result<Vec<Entry>>> {
        let mut check = |(number, line): (usize, &Vec<u8>)| {
            let index = self.index.size();
            let accepted = super::read(index, line, objects).and_then(|logged| {
                self.index.accept(&self.rules, &logged)?;
                self.is_strictly_signed(&logged)?
                    .then(|| logged.entry().clone())
                    .ok_or_else(|| damage::forged(index))
            });
            accepted.map_err(|Error { exit, message, .. }| {
                let message =
                    message.replacen(&format!("event {index}"), &format!("its new event {}", number + 1), 1);
                Error { exit, message, hint: None, typed: None }
            })
        };
        match lines.iter().enumerate().map(&mut check).collect::<Result<Vec<_>>>() {
            Err(error) if self.has_failed() || error.exit == crate::base::error::Exit::Unavailable => {
                Err(error)
            }
            tried => Ok(tried),
        }
    }
}
