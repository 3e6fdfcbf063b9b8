//! A spool: a folder of signed events and their objects, which waits for `push` to deliver it.
//!
//! Invariant: it takes no lock, here or in the ledger. Each append is a new file that appears whole, and no file of
//! events is ever changed.
//!
//! Invariant: its events name only the ledger's own checkpoints and indices, which hold wherever they will stand.

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use ledger_schema::{
    Digest, Entry,
    merkle::{LeafHash, TreeHead},
};
use stagelog_replay::{Logged, rules::Rules};

use super::{
    INDEX, Ledger, Locked, SignedCheckpoint,
    backend::{self, LedgerBackend},
    damage::{self, LogDamage},
    error::SpoolError,
    event,
    index::EventIndex,
    journal,
};
use crate::{
    base::{
        error::{Doing as _, Error, ErrorKind, Result},
        os,
        os::{files, files::Durability},
    },
    store::objects::Objects,
};

/// The folder of a spool that holds its files of events.
const EVENTS: &str = "events";
/// No index of a log with up to this many events is kept in a spool.
const QUICK_TO_INDEX_EVENTS: u64 = 256;

pub struct Spool {
    folder: PathBuf,
}

impl Spool {
    pub fn open(folder: &Path) -> Result<Self> {
        if !folder.join(EVENTS).is_dir() {
            return Err(SpoolError::Missing { folder: folder.to_owned() }.into());
        }
        Ok(Self { folder: std::path::absolute(folder).doing("find", folder)? })
    }

    fn open_or_create(folder: &Path) -> Result<Self> {
        // This is asked first. A process that makes the same spool at once starts with `events`, so its entries
        // are never taken for other files.
        let has_entries = files::has_entries(folder);
        if !folder.join(EVENTS).is_dir() {
            if has_entries || folder.is_file() {
                return Err(SpoolError::FolderInUse { folder: folder.to_owned() }.into());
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

    /// Returns the names of its files of events, in their order.
    pub(super) fn files(&self) -> Result<BTreeSet<String>> {
        let folder = self.folder.join(EVENTS);
        let mut names = BTreeSet::new();
        for entry in fs::read_dir(&folder).doing("read", &folder)? {
            if let Ok(name) = entry.doing("read", &folder)?.file_name().into_string()
                && journal::is_file_of_entries(&name)
            {
                names.insert(name);
            }
        }
        Ok(names)
    }

    /// Returns the lines of some of its files. Blank lines and changed line endings, as from a copy, do no harm.
    pub(super) fn lines(&self, names: &BTreeSet<String>) -> Result<Vec<Vec<u8>>> {
        let mut lines = Vec::new();
        for name in names {
            let bytes = files::read_data(&self.folder.join(EVENTS).join(name))?;
            for line in bytes.split(|&byte| byte == b'\n') {
                let line = line.trim_ascii_end();
                if !line.is_empty() {
                    lines.push(line.to_vec());
                }
            }
        }
        Ok(lines)
    }

    /// Durably writes events to a file that sorts after all that are there, and returns its name.
    fn add(&self, events: &[Logged]) -> Result<String> {
        let last_number = self.files()?.iter().filter_map(|name| number_of(name)).max();
        let number = last_number.map_or(0, |last| last + 1);
        // With no lock, two processes may take the same number. The random part keeps their files apart.
        let name = format!("{number:012}-{:.12}.jsonl", Digest::of(os::random::<16>()));
        let text: String = events.iter().flat_map(|logged| [logged.entry().line(), "\n"]).collect();
        files::replace(&self.folder.join(EVENTS).join(&name), text.as_bytes(), Durability::Synced)?;
        Ok(name)
    }
}

/// Returns the number with which the name of a file of events starts.
fn number_of(name: &str) -> Option<u64> {
    name.split('-').next()?.parse().ok()
}

impl Ledger {
    /// Opens the ledger in `folder` so that all that is new goes to `spool`. If the ledger is that of a `server`,
    /// the server is asked only if this host has no mirror yet.
    pub fn open_with_spool(folder: &Path, server: Option<&str>, spool: &Path) -> Result<Self> {
        let opened = match server {
            Some(url) if !Self::exists(folder) => Self::mirror(url, folder),
            Some(_) | None => Self::open(folder),
        };
        match opened {
            Ok(ledger) => ledger.spooling_to(spool),
            Err(error) if Self::exists(folder) => Err(error),
            Err(source) => Err(SpoolError::NoLog { source }.into()),
        }
    }

    /// From here on the ledger is only read, and all that is new goes to the spool in `folder`.
    pub(super) fn spooling_to(self, folder: &Path) -> Result<Self> {
        self.journal().check_is_whole()?;
        let spool = Spool::open_or_create(folder)?;
        let objects = spool.objects().on_top_of(self.objects);
        let view = Box::new(SpoolView { spool, log: Mutex::default(), indexed_files: Mutex::default() });
        let backend = LedgerBackend::Spooled { view, cache: backend::temporary_cache()? };
        Ok(Self::of(self.folder, objects, backend))
    }
}

/// A ledger as it would be with a spool's events after its own.
pub(super) struct SpoolView {
    spool: Spool,
    /// This is made when it is first needed, and again after a failure. Its mutex stands in for the ledger's lock.
    log: Mutex<Option<SpooledLog>>,
    /// The spool's files whose events are in the index of `log`.
    indexed_files: Mutex<BTreeSet<String>>,
}

/// This process's own index of the ledger's events and the spool's.
struct SpooledLog {
    rules: Rules,
    index: EventIndex,
    /// The head of the ledger's checkpoint, when it was read.
    signed_head: TreeHead,
}

impl SpoolView {
    pub fn folder(&self) -> &Path {
        self.spool.folder()
    }

    /// Runs `work` on the ledger's events and the spool's. It excludes the other threads of this process only.
    pub fn locked<T>(&self, ledger: &Ledger, work: impl FnOnce(&mut Locked<'_>) -> Result<T>) -> Result<T> {
        let mut kept_log = self.log.lock().unwrap();
        let SpooledLog { rules, index, signed_head } = match kept_log.take() {
            Some(log) => log,
            None => self.index_ledger(ledger)?,
        };
        let mut locked = Locked::new(ledger, rules, index, signed_head);
        self.index_new_files(&mut locked)?;
        let result = work(&mut locked);

        // The index lives on, so what a refused append left pending must go.
        locked.index.rewind();
        if locked.has_failed() {
            // The damaged index may be the ledger's, which a spool leaves alone. Its own is tried first from here on.
            let _ = self.index_anew(ledger, locked.rules, 0);
        } else {
            *kept_log = Some(SpooledLog { rules: locked.rules, index: locked.index, signed_head });
        }
        result
    }

    /// Opens an index with the ledger's events and none of the spool's.
    fn index_ledger(&self, ledger: &Ledger) -> Result<SpooledLog> {
        self.indexed_files.lock().unwrap().clear();
        let rules = ledger.rules()?;
        // The ledger's own index counts only where it was made. A copy of the ledger needs one in the spool.
        for folder in [self.folder().join(INDEX), ledger.folder.join(INDEX)] {
            let Some(mut index) = EventIndex::open(&folder, ledger.journal()) else { continue };
            index.continue_in(&ledger.cache().join(INDEX));
            // Even with no lock, the checkpoint covers all that an index had before, and the journal holds that.
            let checkpoint = SignedCheckpoint::read(&ledger.folder)?;
            if ledger.catch_up_index(&mut index, &rules, &checkpoint).is_ok() {
                return Ok(SpooledLog { rules, index, signed_head: checkpoint.head });
            }
        }
        self.index_anew(ledger, rules, QUICK_TO_INDEX_EVENTS)
    }

    /// Folds the ledger's journal, and keeps that index in the spool if it has more events than `quick_events`.
    fn index_anew(&self, ledger: &Ledger, rules: Rules, quick_events: u64) -> Result<SpooledLog> {
        let checkpoint = SignedCheckpoint::read(&ledger.folder)?;
        let mut index = ledger.index_into(&ledger.cache().join(INDEX), &rules, &checkpoint)?;
        if index.size() > quick_events {
            // Without it, the next command only takes longer.
            let _ = self.keep_index(&mut index, &self.folder().join(INDEX), ledger.cache());
        }
        Ok(SpooledLog { rules, index, signed_head: checkpoint.head })
    }

    /// Saves an index as `folder`, which appears whole. Of several processes that do so at once, any one will do.
    fn keep_index(&self, index: &mut EventIndex, folder: &Path, cache: &Path) -> Result<()> {
        let draft = files::temporary_in(self.folder())?;
        index.continue_in(draft.path());
        let saved = index.save(Durability::Synced);
        index.continue_in(&cache.join(INDEX));
        saved?;
        files::remove(folder);
        fs::rename(draft.path(), folder).doing("write", folder)
    }

    /// Adds the files that are new in the spool to the index. Other processes may share the spool.
    fn index_new_files(&self, locked: &mut Locked<'_>) -> Result<()> {
        let mut indexed_files = self.indexed_files.lock().unwrap();
        let new_files = &self.spool.files()? - &indexed_files;
        // A push may have delivered some of the lines already.
        let lines = locked.lacking(self.spool.lines(&new_files)?)?;
        if let Err(source) = locked.try_out(&lines, &locked.ledger.objects)? {
            return Err(SpoolError::CannotExtend { folder: self.spool.folder.clone(), source }.into());
        }
        indexed_files.extend(new_files);
        locked.head = locked.index.head();
        locked.index.commit_spooled();
        Ok(())
    }

    /// Durably adds events that the index has accepted to the spool, and then commits them to the index.
    pub fn persist(&self, locked: &mut Locked<'_>, events: &[Logged]) -> Result<()> {
        let name = self.spool.add(events)?;
        self.indexed_files.lock().unwrap().insert(name);
        locked.head = locked.index.head();
        locked.index.commit_spooled();
        Ok(())
    }
}

impl Locked<'_> {
    /// Returns those of these lines that the log does not have, each once.
    pub(super) fn lacking(&self, mut lines: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        // The log can have an entry only if it knows that entry's chain. So a new spool costs no search.
        let mut runs_to_search = BTreeSet::new();
        for entry in lines.iter().filter_map(|line| Entry::parse(line).ok()) {
            let event = entry.event();
            if self.rules.knows_chain(&self.index, event.chain)? {
                runs_to_search.insert(event.run);
            }
        }
        let mut seen: HashSet<LeafHash> = self.leaves_of(runs_to_search)?.into_keys().collect();
        lines.retain(|line| seen.insert(LeafHash::of(line)));
        Ok(lines)
    }

    /// Checks lines that were signed elsewhere as if they came next, and leaves them pending in the index. The inner
    /// error is the ledger's refusal. The outer one means that they could not be judged.
    pub(super) fn try_out(&mut self, lines: &[Vec<u8>], objects: &Objects) -> Result<Result<Vec<Entry>>> {
        let mut entries = Vec::with_capacity(lines.len());
        for line in lines {
            match self.try_line(line, objects) {
                Ok(entry) => entries.push(entry),
                Err(error) => {
                    let error = Error::from(as_spool_error(error, entries.len() + 1));
                    // Whatever this host or this release cannot do says nothing against the spool.
                    if self.has_failed() || error.kind() == ErrorKind::Unavailable {
                        return Err(error);
                    }
                    return Ok(Err(error));
                }
            }
        }
        Ok(Ok(entries))
    }

    fn try_line(&mut self, line: &[u8], objects: &Objects) -> Result<Entry> {
        let index = self.index.size();
        let logged = event::read(index, line, objects)?;
        self.index.accept(&self.rules, &logged)?;
        if !self.is_strictly_signed(&logged)? {
            return Err(damage::forged(index));
        }
        Ok(logged.entry().clone())
    }
}

/// Restates an error in the spool's terms. The event has no index yet, so it is named by its `number` among the new.
fn as_spool_error(error: Error, number: usize) -> SpoolError {
    match error.fact() {
        Some(LogDamage::BadEvent { fault, .. }) => SpoolError::BadEvent { number, fault: fault.clone() },
        Some(_) | None => SpoolError::Unjudged { source: error },
    }
}
