//! A served ledger as its clients have it: a copy on their own host, which follows the server.
//!
//! Invariant: a mirror takes only checkpoints that extend the one it has, and signs none.

use std::{collections::HashSet, ops::Range, path::Path, sync::Arc};

use ledger_schema::{
    Entry, ObjectRef,
    merkle::{Frontier, LeafHash},
};
use rayon::prelude::*;
use stagelog_replay::Logged;

use super::{
    Inventory, Journal, Ledger, Locked, Remote, SignedCheckpoint, backend::LedgerBackend, catch_up,
    checkpoint, damage, error::ServedLogError, event,
};
use crate::{
    base::{
        error::{Doing as _, ErrorKind, Result},
        notice, os,
    },
    store::objects::ObjectError,
};

/// Every release of the server takes this much in one request.
const SAFE_PARCEL_BYTES: u64 = 1 << 20;

/// How much of the journal a mirror keeps.
#[derive(Clone, Copy, PartialEq)]
enum MirrorExtent {
    /// The mirror is a whole ledger, which works with no server and can replace a lost one.
    Whole,
    /// The mirror keeps only the last segment.
    Recent,
}

impl MirrorExtent {
    fn chosen_by_user() -> Result<Self> {
        let Some(typed) = os::variable("STAGELOG_MIRROR") else { return Ok(Self::Whole) };
        match typed.trim().to_lowercase().as_str() {
            "whole" => Ok(Self::Whole),
            "recent" => Ok(Self::Recent),
            _ => Err(ServedLogError::UnknownExtent { typed }.into()),
        }
    }
}

impl Ledger {
    /// Opens the mirror, in `folder`, of the ledger at `url`, and brings it up to date.
    pub fn mirror(url: &str, folder: &Path) -> Result<Self> {
        let extent = MirrorExtent::chosen_by_user()?;
        let remote = Arc::new(Remote::at(url)?);
        // The server is asked before the lock is taken, which a command that is waiting for the server may hold.
        let SignedCheckpoint { note, head } = remote.checkpoint()?;
        if !Self::exists(folder) {
            let lines = damage::giving(head, download_lines(&remote, head.size));
            let write_journal = |journal: &Journal| match extent {
                MirrorExtent::Whole => journal.write_new(lines),
                MirrorExtent::Recent => journal.write_new_and(lines, |full| journal.drop_segment(full)),
            };
            Self::assemble_with(folder, write_journal, &note, |_| Ok(()))?;
        }
        let local = Self::open(folder)?;
        local.check_writable()?;

        let supplier = Arc::clone(&remote);
        let keeper = Arc::clone(&remote);
        let objects = local
            .objects
            .supplied_by(Arc::new(move |object, file| supplier.download(object, file)))
            .backed_by(Arc::new(move |object| keeper.has(object)));
        let mirror = Self::of(local.folder, objects, LedgerBackend::Served(remote));
        mirror.catch_up()?;
        // Nothing is dropped before the server has shown that its log extends the mirror's.
        if extent == MirrorExtent::Recent {
            mirror.locked(|locked| locked.drop_full_segments())?;
        }
        Ok(mirror)
    }

    /// Has the server append signed entries. The result starts at the index of the first entry, and is as long as
    /// the number of entries that were new.
    pub(super) fn send(&self, remote: &Remote, entries: &[Entry]) -> Result<Range<u64>> {
        // The objects go first, so that no event on the server refers to one that is yet to come.
        let objects = self.objects_of(entries)?;
        objects.par_iter().try_for_each(|object| self.upload_if_lacking(remote, object))?;

        // The server is asked for its limit only if that may matter.
        let mut parcels = into_parcels(entries, SAFE_PARCEL_BYTES);
        if parcels.len() > 1
            && let Some(most_bytes) = remote.limits()?.largest_parcel
        {
            parcels = into_parcels(entries, most_bytes);
        }
        if parcels.len() > 1 {
            notice::warn(format_args!(
                "these events are more than the server takes at once, so they go in {} parts; if it refuses one, \
                 the earlier ones stay",
                parcels.len()
            ));
        }

        let mut indices = Vec::new();
        let mut appended = 0;
        for parcel in parcels {
            let receipt = remote.deliver(parcel)?;
            indices.extend(receipt.indices);
            appended += receipt.appended;
        }

        // A receipt is only the server's word. The proof is a checkpoint whose log has the entries there.
        self.locked(|locked| {
            locked.follow(remote)?;
            for (&index, entry) in indices.iter().zip(entries) {
                if index >= locked.size() || locked.line(index)? != entry.line().as_bytes() {
                    return Err(ServedLogError::FalseReceipt { index }.into());
                }
            }
            let first = indices.first().copied().unwrap_or(locked.size());
            Ok(first..first + appended)
        })
    }

    fn upload_if_lacking(&self, remote: &Remote, object: &ObjectRef) -> Result<()> {
        let path = self.objects.path(&object.digest);
        // A failed look must not pass for an absent file, or the server would take an event without its object.
        let is_here = path.try_exists().doing("read", &path)?;
        if is_here && !remote.has(object)? {
            remote.upload(object, &path)?;
        }
        Ok(())
    }

    /// Returns the objects that entries refer to, with the files of those folders that were stored whole.
    pub(super) fn objects_of(&self, entries: &[Entry]) -> Result<HashSet<ObjectRef>> {
        let mut inventory = Inventory::default();
        for entry in entries {
            // The entries have no indices yet, and their objects do not depend on those.
            inventory.note(&event::resolve(0, entry.clone(), &self.objects)?)?;
        }
        let mut objects = HashSet::new();
        for mention in inventory.mentions() {
            let mention = mention?;
            match self.objects.parts(&mention.object) {
                Ok(parts) if mention.whole => objects.extend(parts),
                // The manifest may be sound, and then its files must go along.
                Err(error) if mention.whole && error.fact::<ObjectError>().is_none() => return Err(error),
                Ok(_) | Err(_) => {
                    objects.insert(mention.object);
                }
            }
        }
        Ok(objects)
    }
}

/// Downloads the server's first `size` lines, a page at a time. A failure is the last item.
fn download_lines(remote: &Remote, size: u64) -> impl Iterator<Item = Result<Vec<u8>>> {
    let mut next = 0;
    let pages = std::iter::from_fn(move || {
        if next >= size {
            return None;
        }
        match remote.lines(next, size) {
            Ok(lines) => {
                next += lines.len() as u64;
                Some(lines.into_iter().map(Ok).collect())
            }
            Err(error) => {
                next = size;
                Some(vec![Err(error)])
            }
        }
    });
    pages.flatten()
}

/// Splits entries into as few parcels as keep to `most_bytes`, detached bodies included. An entry that is longer
/// goes alone.
fn into_parcels(entries: &[Entry], most_bytes: u64) -> Vec<&[Entry]> {
    let mut parcels = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for (position, entry) in entries.iter().enumerate() {
        let entry_bytes = entry.line().len() as u64 + 1 + event::detached_bytes(entry);
        if position > start && bytes + entry_bytes > most_bytes {
            parcels.push(&entries[start..position]);
            start = position;
            bytes = 0;
        }
        bytes += entry_bytes;
    }
    if start < entries.len() {
        parcels.push(&entries[start..]);
    }
    parcels
}

impl Locked<'_> {
    /// Takes all that the server has gained.
    pub(super) fn follow(&mut self, remote: &Remote) -> Result<()> {
        let theirs = remote.checkpoint()?;
        if theirs.head == self.head {
            return Ok(());
        }
        let Err(error) = self.extend_to(remote, &theirs) else { return Ok(()) };

        // Damage of any sort may mean a fork. But damage to an object, or to this host's index, says nothing
        // against the server's log, so the hashes of the lines decide.
        let may_be_fork = error.kind() == ErrorKind::Damaged && !self.has_failed();
        if may_be_fork && !self.is_continued_by(remote, &theirs)? {
            let ours = self.checkpoint()?;
            let evidence =
                checkpoint::keep_evidence(&self.ledger.shelf(), "fork", Some(&ours.note), &theirs.note)?;
            let mirror = self.ledger.folder.clone();
            return Err(ServedLogError::Forked {
                had: self.head.size,
                has: theirs.head.size,
                evidence,
                mirror,
            }
            .into());
        }
        Err(ServedLogError::Unusable { source: error }.into())
    }

    fn drop_full_segments(&mut self) -> Result<()> {
        let journal = self.ledger.journal();
        let full_segments = journal.full_segments(&self.journal_end)?;
        if full_segments.is_empty() {
            return Ok(());
        }
        // Each command folds what the saved index lacks, and that must not lie in a dropped segment.
        self.index.save(self.ledger.index_durability())?;
        self.needs_new_seal = true;
        for name in full_segments {
            journal.drop_segment(&name)?;
        }
        Ok(())
    }

    /// Adds the server's lines, a page at a time, until they make up `target`, which then becomes the checkpoint.
    fn extend_to(&mut self, remote: &Remote, target: &SignedCheckpoint) -> Result<()> {
        // An earlier attempt may have left pages past the checkpoint, for which nothing vouches.
        if self.ledger.journal().cut(&self.journal_end, &self.ledger.shelf())?.is_some() {
            self.needs_new_seal = true;
        }
        loop {
            let first = self.index.size();
            let events = self.accept_page(remote, target.head.size)?;
            let is_last_page = self.index.size() >= target.head.size;
            if is_last_page {
                // The last page is written only if the whole log is the one that a log key has signed.
                if self.index.head() != target.head {
                    return Err(damage::mismatch(self.index.size(), target.head));
                }
                target.check(&self.rules, &self.index)?;
            }
            self.write_to_journal(first, &events)?;
            if is_last_page {
                return self.publish(&target.note);
            }
            self.index.commit(&self.journal_end)?;
        }
    }

    /// Has the index accept the server's next page of events. There is none if the index has `size` already.
    fn accept_page(&mut self, remote: &Remote, size: u64) -> Result<Vec<Logged>> {
        let mut events = Vec::new();
        if self.index.size() < size {
            for line in remote.lines(self.index.size(), size)? {
                let logged = event::read(self.index.size(), &line, &self.ledger.objects)?;
                catch_up::accept_covered(&self.rules, &mut self.index, &logged)?;
                events.push(logged);
            }
        }
        Ok(events)
    }

    /// Returns whether our lines and the server's later ones hash to its checkpoint, whatever those lines say.
    fn is_continued_by(&self, remote: &Remote, theirs: &SignedCheckpoint) -> Result<bool> {
        let mut frontier = Frontier::load(self.tree(), self.head.size)?;
        while frontier.size() < theirs.head.size {
            for line in remote.lines(frontier.size(), theirs.head.size)? {
                frontier.push(LeafHash::of(&line), |_, _| {});
            }
        }
        Ok(frontier.head() == theirs.head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ledger::testing::{self, TestLedger};

    #[test]
    fn every_entry_is_in_one_parcel_and_only_a_single_entry_passes_the_limit() {
        let test = TestLedger::with_events(1);
        let entries = vec![test.sign(&test.founder, testing::drafts(1)).remove(0); 7];
        let entry_bytes = entries[0].line().len() as u64 + 1;
        let lengths = |most_bytes| {
            into_parcels(&entries, most_bytes).iter().map(|parcel| parcel.len()).collect::<Vec<_>>()
        };
        assert_eq!(lengths(7 * entry_bytes), [7]);
        assert_eq!(lengths(4 * entry_bytes - 1), [3, 3, 1]);
        assert_eq!(lengths(1), [1; 7]);
        assert!(into_parcels(&[], 1).is_empty());
    }
}
