//! Delivers a spool, or keeps what is refused of it as evidence.
//!
//! Invariant: a spool is only read. What it still owes is worked out from the log each time, so a push can be cut off
//! anywhere and repeated.

use ledger_schema::{Body, Draft, Entry, ObjectRef, ObjectType, body::SpoolAdopted};
use rayon::prelude::*;
use serde::Serialize;

use super::{Filter, Ledger, Spool, Writer};
use crate::base::error::{Error, Result};

#[derive(Serialize)]
pub struct Pushed {
    /// In the spool.
    pub events: usize,
    /// Those that the ledger did not have.
    pub appended: u64,
    pub new_objects: usize,
    /// Those that its events refer to, and that neither it nor the ledger has.
    pub absent_objects: usize,
}

/// What a spool holds, against the log as it is.
struct Owed {
    all: Vec<Entry>,
    /// Those that the log lacks.
    lines: Vec<Vec<u8>>,
    /// The error is the ledger's refusal.
    entries: Result<Vec<Entry>>,
}

impl Ledger {
    /// `writer` is asked for only if this host must sign a checkpoint.
    pub fn push<'a>(&'a self, spool: &Spool, writer: impl FnOnce() -> Result<Writer<'a>>) -> Result<Pushed> {
        let Owed { all, entries, .. } = self.owed(spool)?;
        let entries = entries.map_err(|refusal| {
            let cure =
                "the spool is as it was; an admin can keep it as evidence, with `stagelog push --adopt`";
            refusal.at(format_args!("the ledger refuses {}", spool.folder().display())).old_hint(cure)
        })?;
        let writer = self.remote.is_none().then(writer).transpose()?;
        let new_objects = self.take_objects(spool)?.1;
        let absent_objects =
            self.objects_of(&all)?.par_iter().filter(|object| !self.objects.has(object)).count();
        let appended = match (writer, &self.remote) {
            _ if entries.is_empty() => 0..0,
            (Some(writer), _) => writer.deliver(entries)?,
            (None, remote) => self.send(remote.as_ref().expect("there is no writer"), &entries)?,
        };
        Ok(Pushed { events: all.len(), appended: appended.end - appended.start, new_objects, absent_objects })
    }

    /// Gives the index of the event that holds the evidence, which may be an earlier one.
    pub fn adopt(&self, spool: &Spool, writer: &Writer<'_>) -> Result<u64> {
        let Owed { lines, entries, .. } = self.owed(spool)?;
        let Err(refusal) = entries else {
            return Err(Error::bad_input(format!(
                "the ledger refuses nothing of {}",
                spool.folder().display()
            ))
            .old_hint("leave out --adopt"));
        };
        let text: Vec<u8> = lines.iter().flat_map(|line| line.iter().chain(b"\n")).copied().collect();
        let (entries, mut earlier) = (ObjectRef::of(ObjectType::File, &text), None);
        self.find(&Filter { kind: Some(SpoolAdopted::KIND), ..Filter::default() }, |page| {
            let is_it =
                |body: &Body| matches!(body, Body::SpoolAdopted(adopted) if adopted.entries == entries);
            earlier = earlier.or(page
                .iter()
                .find(|logged| logged.witnessed().is_some_and(is_it))
                .map(|logged| logged.index()));
        })?;
        if let Some(index) = earlier {
            return Ok(index);
        }
        self.objects.store_all([text.as_slice()])?;
        let signers = lines.iter().filter_map(|line| Some(Entry::parse(line).ok()?.event().keyid));
        let adopted = SpoolAdopted::builder()
            .entries(entries)
            .events(lines.len() as u64)
            .signers(Vec::from_iter(signers.collect::<std::collections::BTreeSet<_>>()))
            .refusal(refusal.message)
            .objects(self.take_objects(spool)?.0);
        Ok(writer.append(vec![Draft::witnessed(&adopted.build().into())])?.start)
    }

    fn owed(&self, spool: &Spool) -> Result<Owed> {
        let (lines, objects) =
            (spool.lines(&spool.files()?)?, spool.objects().on_top_of(self.objects.clone()));
        self.locked(|locked| {
            let all = Vec::from_iter(lines.iter().filter_map(|line| Entry::parse(line).ok()));
            let owner = all.first().map(|entry| entry.event().ledger);
            if let Some(other) = owner.filter(|&owner| owner != locked.rules.ledger()) {
                return Err(Error::bad_input(format!(
                    "{} is for another ledger, {other}",
                    spool.folder().display()
                ))
                .old_hint("name that one with --ledger"));
            }
            let lines = locked.lacking(lines)?;
            let entries = locked.try_out(&lines, &objects);
            locked.index.rewind();
            Ok(Owed { all, lines, entries: entries? })
        })
    }

    /// Gives all that the spool holds, and how many of those the ledger lacked.
    fn take_objects(&self, spool: &Spool) -> Result<(Vec<ObjectRef>, usize)> {
        let (theirs, batch) = (spool.objects(), self.objects.batch());
        let held = theirs.list()?.into_iter().map(|(digest, size)| ObjectRef {
            r#type: ObjectType::File,
            digest,
            size,
        });
        let held: Vec<_> = held.collect();
        let take = |object: &ObjectRef| {
            let is_new = match &self.remote {
                Some(remote) => !remote.has(object)?,
                None => !self.objects.has(object),
            };
            let taken = match &self.remote {
                Some(remote) if is_new => {
                    theirs.open(object).and_then(|_| remote.upload(object, &theirs.path(&object.digest)))
                }
                Some(_) => Ok(()),
                None => batch.put_from(&theirs, object),
            };
            taken.map(|()| usize::from(is_new)).map_err(|error| error.at(spool.folder().display()))
        };
        let new = held.par_iter().map(take).sum::<Result<_>>()?;
        batch.commit().map(|()| (held, new))
    }
}
