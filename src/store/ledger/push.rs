//! Delivers a spool, or keeps what is refused of it as evidence.
//!
//! Invariant: a spool is only read. What it has yet to deliver is worked out from the log each time, so a push can
//! be cut off anywhere and repeated.

use std::collections::BTreeSet;

use ledger_schema::{Body, Draft, Entry, ObjectRef, ObjectType, body::SpoolAdopted};
use rayon::prelude::*;

use super::{Filter, Ledger, Remote, Spool, Writer, error::SpoolError};
use crate::base::error::Result;

/// What a push has done.
pub struct Pushed {
    /// How many events the spool holds.
    pub events: usize,
    /// How many of those the ledger did not have.
    pub appended: u64,
    /// How many of the spool's objects the ledger did not have.
    pub new_objects: usize,
    /// How many objects its events refer to that neither the spool nor the ledger has.
    pub absent_objects: usize,
}

/// What takes the events of a spool.
pub(super) enum PushTarget<'a> {
    Server(&'a Remote),
    /// This host, which signs the checkpoint with the keys of this writer.
    Local(Box<Writer<'a>>),
}

/// The events of a spool, held against the log as it is.
struct SpoolBalance {
    /// Every entry of the spool that can be parsed.
    all_entries: Vec<Entry>,
    /// The lines that the log lacks.
    new_lines: Vec<Vec<u8>>,
    /// The entries of those lines, or why the ledger refuses them.
    new_entries: Result<Vec<Entry>>,
}

/// The objects of a spool, once the ledger has them.
struct TakenObjects {
    all: Vec<ObjectRef>,
    /// How many of them the ledger lacked before.
    new: usize,
}

impl Ledger {
    /// Delivers the objects and then the events of a spool. `writer` is asked for only if this host must sign the
    /// checkpoint.
    pub fn push<'a>(&'a self, spool: &Spool, writer: impl FnOnce() -> Result<Writer<'a>>) -> Result<Pushed> {
        let balance = self.balance(spool)?;
        let entries = balance
            .new_entries
            .map_err(|source| SpoolError::CannotPush { folder: spool.folder().to_owned(), source })?;
        // A key that cannot deliver the events is found out before any object is copied.
        let target = self.push_target(writer)?;

        let new_objects = self.take_objects(spool)?.new;
        let referred_to = self.objects_of(&balance.all_entries)?;
        let absent_objects = referred_to.par_iter().filter(|object| !self.objects.has(object)).count();

        let appended = match target {
            _ if entries.is_empty() => 0..0,
            PushTarget::Server(remote) => self.send(remote, &entries)?,
            PushTarget::Local(writer) => writer.deliver(entries)?,
        };
        Ok(Pushed {
            events: balance.all_entries.len(),
            appended: appended.end - appended.start,
            new_objects,
            absent_objects,
        })
    }

    /// Keeps the refused lines of a spool as an object, with all of the spool's own objects. Returns the index of
    /// the event that holds this evidence, which may be an earlier one.
    pub fn adopt(&self, spool: &Spool, writer: &Writer<'_>) -> Result<u64> {
        let balance = self.balance(spool)?;
        let Err(refusal) = balance.new_entries else {
            return Err(SpoolError::NothingToAdopt { folder: spool.folder().to_owned() }.into());
        };
        let mut text = Vec::new();
        for line in &balance.new_lines {
            text.extend_from_slice(line);
            text.push(b'\n');
        }
        let evidence = ObjectRef::of(ObjectType::File, &text);
        if let Some(index) = self.find_adoption(evidence)? {
            return Ok(index);
        }

        // The objects are durable before the event that refers to them.
        self.objects.store_all([text.as_slice()])?;
        let objects = self.take_objects(spool)?.all;
        let readable = balance.new_lines.iter().filter_map(|line| Entry::parse(line).ok());
        let signers: BTreeSet<_> = readable.map(|entry| entry.event().keyid).collect();
        let adopted = SpoolAdopted::builder()
            .entries(evidence)
            .events(balance.new_lines.len() as u64)
            .signers(Vec::from_iter(signers))
            .refusal(refusal.to_string())
            .objects(objects)
            .build();
        Ok(writer.append(vec![Draft::witnessed(&adopted.into())])?.start)
    }

    /// Returns the index of the first event that adopted the lines in `evidence`.
    fn find_adoption(&self, evidence: ObjectRef) -> Result<Option<u64>> {
        let mut first = None;
        self.find(&Filter { kind: Some(SpoolAdopted::KIND), ..Filter::default() }, |page| {
            for logged in page {
                if let Some(Body::SpoolAdopted(adopted)) = logged.witnessed()
                    && adopted.entries == evidence
                {
                    first.get_or_insert(logged.index());
                }
            }
        })?;
        Ok(first)
    }

    fn balance(&self, spool: &Spool) -> Result<SpoolBalance> {
        let lines = spool.lines(&spool.files()?)?;
        // The detached bodies of new events are still in the spool.
        let objects = spool.objects().on_top_of(self.objects.clone());
        self.locked(|locked| {
            let all_entries: Vec<_> = lines.iter().filter_map(|line| Entry::parse(line).ok()).collect();
            if let Some(first) = all_entries.first()
                && first.event().ledger != locked.rules.ledger()
            {
                let folder = spool.folder().to_owned();
                return Err(SpoolError::OtherLedger { folder, ledger: first.event().ledger }.into());
            }
            let new_lines = locked.lacking(lines)?;
            let tried = locked.try_out(&new_lines, &objects);
            // This was only a trial. The entries are appended later, after their objects.
            locked.index.rewind();
            Ok(SpoolBalance { all_entries, new_lines, new_entries: tried? })
        })
    }

    /// Durably copies every object of the spool to the ledger.
    fn take_objects(&self, spool: &Spool) -> Result<TakenObjects> {
        let theirs = spool.objects();
        let batch = self.objects.batch();
        let mut all = Vec::new();
        for listed in theirs.list()?.iter() {
            let (digest, size) = listed?;
            // A store does not know which of its objects are manifests, and they are copied as files are.
            all.push(ObjectRef { r#type: ObjectType::File, digest, size });
        }
        let were_new: Vec<bool> = all
            .par_iter()
            .map(|object| self.take_object(object, &theirs, spool.folder(), &batch))
            .collect::<Result<_>>()?;
        batch.commit()?;
        Ok(TakenObjects { all, new: were_new.into_iter().filter(|&was_new| was_new).count() })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use ledger_schema::body::Role;

    use super::*;
    use crate::store::ledger::testing::{self, TestLedger};

    /// Signs three events into a spool.
    fn spool_for(test: &TestLedger) -> Spool {
        let folder = test.scratch().join("spool");
        let spooled = Ledger::open(test.ledger.folder()).unwrap().spooling_to(&folder).unwrap();
        let writer = Writer::new(&spooled, test.founder_key(), Vec::new(), Role::ALL).unwrap();
        writer.append(testing::drafts(3)).unwrap();
        Spool::open(&folder).unwrap()
    }

    #[test]
    fn a_spool_leaves_the_ledger_alone_and_its_events_arrive_once() {
        let test = TestLedger::with_events(2);
        let spool = spool_for(&test);
        assert_eq!(test.lines().len(), 2);
        for appended in [3, 0] {
            let pushed = test.ledger.push(&spool, || Ok(test.writer())).unwrap();
            assert_eq!((pushed.events, pushed.appended), (3, appended));
        }
        assert_eq!(test.lines().len(), 5);

        let error = test.ledger.adopt(&spool, &test.writer()).unwrap_err();
        assert!(matches!(error.fact(), Some(SpoolError::NothingToAdopt { .. })));
        let other = TestLedger::with_events(1);
        let error = other.ledger.push(&spool, || Ok(other.writer())).err().unwrap();
        assert!(matches!(error.fact(), Some(SpoolError::OtherLedger { .. })));
    }

    #[test]
    fn a_forged_spool_is_refused_whole_and_adopted_once() {
        let test = TestLedger::with_events(2);
        let spool = spool_for(&test);
        let file = spool.folder().join("events").join(spool.files().unwrap().first().unwrap());
        let mut lines: Vec<_> = fs::read_to_string(&file).unwrap().lines().map(str::to_owned).collect();
        lines[2] = testing::tampered_line(&lines[2]);
        fs::write(&file, lines.join("\n")).unwrap();

        let error = test.ledger.push(&spool, || Ok(test.writer())).err().unwrap();
        assert!(error.to_string().ends_with(": its new event 3 does not match its signature"), "{error}");
        assert_eq!(test.lines().len(), 2);
        assert_eq!(test.ledger.adopt(&spool, &test.writer()).unwrap(), 2);
        assert_eq!(test.ledger.adopt(&spool, &test.writer()).unwrap(), 2);
    }
}
