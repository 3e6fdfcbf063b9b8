//! A served ledger as its clients have it: a copy on their own host, which follows the server.
//!
//! Invariant: a mirror takes only checkpoints that extend the one it has, and signs none.

use std::{collections::HashSet, ops::Range, path::Path, sync::Arc};

use ledger_schema::{
    Entry, ObjectRef,
    merkle::{Frontier, LeafHash},
};
use rayon::prelude::*;

use super::{Inventory, Ledger, Locked, Remote, SignedCheckpoint, checkpoint, damage};
use crate::base::error::{Error, Exit, Result};

/// How much one request carries, in entries of up to 64 KiB.
const PARCEL_BYTES: usize = 1 << 20;

impl Ledger {
    /// Opens the mirror of the ledger at `url`, and brings it up to date.
    pub fn mirror(url: &str, folder: &Path) -> Result<Self> {
        let remote = Arc::new(Remote::at(url)?);
        // Before the lock, which a command that is waiting for the server may hold.
        let SignedCheckpoint { note, head } = remote.checkpoint()?;
        if !Self::exists(folder) {
            let mut next = 0;
            let pages = std::iter::from_fn(|| {
                let page = (next < head.size).then(|| remote.lines(next, head.size))?;
                next = page.as_ref().map_or(head.size, |lines| next + lines.len() as u64);
                Some(page.map_or_else(|error| vec![Err(error)], |lines| lines.into_iter().map(Ok).collect()))
            });
            Self::assemble(folder, damage::giving(head, pages.flatten()), &note, |_| Ok(()))?;
        }
        let mut ledger = Self::open(folder)?;
        ledger.check_writable()?;
        let (supplier, keeper) = (Arc::clone(&remote), Arc::clone(&remote));
        ledger.objects =
            ledger.objects.supplied_by(Arc::new(move |object, file| supplier.download(object, file)));
        ledger.objects =
            ledger.objects.backed_by(Arc::new(move |object| keeper.has(object).unwrap_or(false)));
        ledger.remote = Some(remote);
        ledger.catch_up().map(|()| ledger)
    }

    pub fn is_mirror(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether its events go to a server or a spool, and so need no checkpoint from us.
    pub fn is_indirect(&self) -> bool {
        self.is_mirror() || self.spooled.is_some()
    }

    /// Takes what others have appended through the server, if there is one.
    pub fn catch_up(&self) -> Result<()> {
        self.remote.as_ref().map_or(Ok(()), |remote| self.locked(|locked| locked.follow(remote)))
    }

    /// Refuses a mirror, for work that only the server's host can do.
    pub fn check_local(&self) -> Result<()> {
        let refusal = || {
            Error::bad_input("that cannot be done through a server")
                .old_hint("run it on the server's host, in the ledger's folder")
        };
        if self.is_mirror() { Err(refusal()) } else { Ok(()) }
    }

    /// Has the server append signed entries, after their objects. Gives as many indices as were new, from the first.
    pub(super) fn send(&self, remote: &Remote, entries: &[Entry]) -> Result<Range<u64>> {
        let upload = |object: &ObjectRef| match self.objects.path(&object.digest) {
            path if path.exists() && !remote.has(object)? => remote.upload(object, &path),
            _ => Ok(()),
        };
        self.objects_of(entries)?.par_iter().try_for_each(upload)?;

        let (mut places, mut appended, mut bytes) = (Vec::new(), 0, 0);
        let is_full = |entry: &Entry| {
            bytes = bytes % PARCEL_BYTES + entry.line().len() + super::detached_bytes(entry) as usize;
            bytes >= PARCEL_BYTES
        };
        for parcel in entries.split_inclusive(is_full) {
            let receipt = remote.deliver(parcel)?;
            places.extend(receipt.indices);
            appended += receipt.appended;
        }
        self.locked(|locked| {
            locked.follow(remote)?;
            for (&index, entry) in places.iter().zip(entries) {
                if index >= locked.size() || locked.index.line(index)? != entry.line().as_bytes() {
                    return Err(Error::damaged(format!(
                        "the server acknowledged an event as {index}, and its log has another there"
                    )));
                }
            }
            let first = places.first().copied().unwrap_or(locked.size());
            Ok(first..first + appended)
        })
    }

    pub(super) fn objects_of(&self, entries: &[Entry]) -> Result<HashSet<ObjectRef>> {
        let mut inventory = Inventory::default();
        for entry in entries {
            inventory.note(&super::resolve(0, entry.clone(), &self.objects)?);
        }
        let parts = |mention: &super::inventory::Mention| {
            self.objects.parts(&mention.object).ok().filter(|_| mention.whole).unwrap_or(vec![mention.object])
        };
        Ok(inventory.mentions.iter().flat_map(parts).collect())
    }
}

impl Locked<'_> {
    /// Takes all that the server has gained.
    pub(super) fn follow(&mut self, remote: &Remote) -> Result<()> {
        let claim = remote.checkpoint()?;
        if claim.head == self.head {
            return Ok(());
        }
        match self.extend_to(&claim, |first| remote.lines(first, claim.head.size)) {
            // Damage to an object says nothing against the log.
            Err(error)
                if error.exit == Exit::Damaged
                    && !self.index.has_failed()
                    && !self.is_continued(remote, &claim)? =>
            {
                let kept = checkpoint::keep_evidence(
                    &self.ledger.shelf(),
                    "fork",
                    Some(&self.checkpoint()?.note),
                    &claim.note,
                )?;
                let sizes = format!("it had {} events, and has {}", self.head.size, claim.head.size);
                Err(Error::damaged(format!(
                    "the server's log does not extend the one that this host last saw ({sizes})"
                ))
                .old_hint(format!(
                    "both checkpoints are in {}; its admin can restore the server from this mirror, or if the ledger was replaced on purpose, move {} away",
                    kept.display(),
                    self.ledger.folder.display()
                )))
            }
            extended => extended.map_err(|error| Error { hint: None, ..error.at("the server's log") }),
        }
    }

    /// Whether the server's lines after ours give its checkpoint, whatever they say.
    fn is_continued(&self, remote: &Remote, claim: &SignedCheckpoint) -> Result<bool> {
        let mut frontier = Frontier::load(self.tree(), self.head.size)?;
        while frontier.size() < claim.head.size {
            remote
                .lines(frontier.size(), claim.head.size)?
                .iter()
                .for_each(|line| frontier.push(LeafHash::of(line), |_, _| {}));
        }
        Ok(frontier.head() == claim.head)
    }
}
