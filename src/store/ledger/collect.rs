//! Drops the objects that a retention rule does not keep.
//!
//! Invariant: an object goes only after the event that says so is durable. So no crash leaves one missing
//! without a word.
//!
//! Invariant: a folder's manifest stays while any event refers to it. Lineage needs it, and it is small.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::{SystemTime, UNIX_EPOCH},
};

use ledger_schema::{Body, Digest, Draft, Entry, ObjectType, StageName, body::ObjectsCollected};

use super::{
    Journal, Ledger, Writer,
    inventory::{Inventory, Retention},
};
use crate::{
    audit::verify::Checks,
    base::{
        error::{Error, Exit, Result},
        os::{files, files::OWN_PREFIX},
    },
    store::{objects, objects::Obituaries},
};

/// So many digests fit into an entry.
const OBJECTS_PER_EVENT: usize = 800;

pub struct Collection {
    pub dropped: Vec<Dropped>,
    pub kept_objects: usize,
    pub kept_bytes: u64,
    /// What killed processes left.
    pub litter: Vec<PathBuf>,
}

pub struct Dropped {
    pub digest: Digest,
    pub bytes: u64,
    /// Those of which an older run can no longer be replayed or restored.
    pub stages: BTreeSet<StageName>,
}

impl Ledger {
    /// With no writer, it only says what would go.
    pub fn collect(&self, rule: Retention, writer: Option<&Writer<'_>>) -> Result<Collection> {
        self.check_local()?;
        let (_lock, holds) = self.objects.monopolise()?;
        let _sole = writer.map(|_| self.claim_whole()).transpose()?;
        if !self.owns_its_objects()? {
            return Err(Error::unavailable("the bucket belongs to another copy of this ledger, which may need what this one would drop")
                .old_hint("run gc there; if that copy is gone for good, or this is it, moved, run `stagelog store URL --take-over`"));
        }
        // A dead writer's last events may refer to objects, and count once they are recovered.
        writer.map(|writer| writer.append(Vec::new())).transpose()?;
        let mut inventory = Inventory::default();
        let audit = self.verify(&Checks { seal: true, ..Checks::default() }, |logged| {
            inventory.note(logged);
            Ok(())
        })?;
        audit.passed()?;

        let since = SystemTime::now().checked_sub(rule.within).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH);
        let since = since.try_into().ok().filter(|_| !rule.within.is_zero());
        let roots: HashSet<_> = inventory
            .kept(rule.runs, since)?
            .filter(|mention| mention.whole)
            .map(|mention| mention.object)
            .collect();
        let mut kept = holds.objects;
        let trees = inventory.mentions.iter().filter(|mention| mention.object.r#type == ObjectType::Tree);
        kept.extend(trees.map(|mention| mention.object.digest));
        for root in roots {
            // With a manifest unread, nothing says which files are still needed.
            let parts = self.objects.parts(&root).map_err(|error| match error.exit {
                Exit::Unavailable | Exit::Damaged => error.at("nothing was dropped"),
                _ => error,
            })?;
            kept.extend(parts.iter().map(|part| part.digest));
        }

        let (kept, dropped): (Vec<_>, Vec<_>) =
            self.objects.list()?.into_iter().partition(|(digest, _)| kept.contains(digest));
        let collection = Collection {
            dropped: self.with_users(dropped, &inventory),
            kept_objects: kept.len(),
            kept_bytes: kept.iter().map(|(_, bytes)| bytes).sum(),
            litter: holds.litter.into_iter().chain(self.litter()).collect(),
        };
        writer.map_or(Ok(()), |writer| self.carry_out(&collection, rule, writer)).map(|()| collection)
    }

    fn with_users(&self, objects: Vec<(Digest, u64)>, inventory: &Inventory) -> Vec<Dropped> {
        let mut users: HashMap<_, BTreeSet<_>> =
            objects.iter().map(|&(digest, _)| (digest, BTreeSet::new())).collect();
        let whole = inventory.mentions.iter().filter(|mention| mention.whole && !objects.is_empty());
        let uses: HashSet<_> =
            whole.filter_map(|mention| Some((mention.object, mention.stage.as_ref()?))).collect();
        for (object, stage) in uses {
            for part in self.objects.parts(&object).unwrap_or_default() {
                users.entry(part.digest).and_modify(|stages| stages.extend([stage.clone()]));
            }
        }
        let dropped =
            |(digest, bytes)| Dropped { digest, bytes, stages: users.remove(&digest).unwrap_or_default() };
        objects.into_iter().map(dropped).collect()
    }

    /// Files that were to replace the checkpoint or the seal.
    fn litter(&self) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let own = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(OWN_PREFIX));
        own.map(|entry| entry.path()).filter(|path| objects::is_abandoned(path))
    }

    fn carry_out(&self, collection: &Collection, rule: Retention, writer: &Writer<'_>) -> Result<()> {
        let event = |objects: &[Dropped]| {
            let body = ObjectsCollected::builder()
                .objects(objects.iter().map(|object| object.digest).collect())
                .bytes(objects.iter().map(|object| object.bytes).sum())
                .keep_runs(rule.runs)
                .keep_within_ms(rule.within.as_millis() as u64);
            Draft::witnessed(&body.build().into())
        };
        writer.append(collection.dropped.chunks(OBJECTS_PER_EVENT).map(event).collect())?;
        self.objects.remove(&Vec::from_iter(collection.dropped.iter().map(|object| object.digest)))?;
        collection.litter.iter().for_each(|path| files::remove(path));
        Ok(())
    }
}

/// Searches the journal when the first object is missed. It takes no lock, and only words a message.
pub(super) fn obituaries(journal: Journal) -> Obituaries {
    let search = move || {
        let finder = memchr::memmem::Finder::new(ObjectsCollected::KIND);
        let lines = (0_u64..).zip(journal.lines().into_iter().flatten().map_while(Result::ok));
        let mut found = HashMap::new();
        for (index, line) in lines.filter(|(_, line)| finder.find(&line.bytes).is_some()) {
            let Ok(entry) = Entry::parse(&line.bytes) else { continue };
            let event = entry.event();
            if let (false, Ok(Some(Body::ObjectsCollected(collected)))) =
                (event.asserted, Body::parse(&event.kind, event.body.get()))
            {
                let why: Arc<str> =
                    format!("was dropped by `gc` on {:.10} (event {index})", event.time.to_string()).into();
                found.extend(collected.objects.into_iter().map(|digest| (digest, why.clone())));
            }
        }
        found
    };
    let found = LazyLock::new(search);
    Arc::new(move |digest| found.get(digest).map(ToString::to_string))
}
