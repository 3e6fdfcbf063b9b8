//! Finds the stored object that the user named by the start of its digest, and a name under which it was recorded.

use std::collections::{HashMap, HashSet};

use ledger_schema::{Digest, ObjectRef, ObjectType, manifest::Node};
use stagelog_replay::history::Success;

use super::ViewError;
use crate::{
    audit::{ancestry, audited, verify::Checks},
    base::error::{Error, Result},
    formats::diff,
    store::{
        ledger::Ledger,
        objects::{DigestPrefix, ObjectError, Objects},
        temporary_map::TemporarySet,
    },
};

/// Returns the object whose digest starts with `prefix`, which the user `typed`. With it comes a recorded name that
/// tells its format, or an empty name if none does.
pub fn find(ledger: &Ledger, typed: &str, prefix: &DigestPrefix) -> Result<(ObjectRef, String)> {
    let objects = ledger.objects();
    if let Err(error) = objects.by_prefix(prefix) {
        if ledger.locked(|locked| locked.run(typed)).is_ok() {
            return Err(ViewError::OperandIsRun { source: error }.into());
        }
        if !objects.is_cache() {
            return Err(blame_gc(error, ledger, prefix));
        }
    }

    let mut search = DigestSearch::new(prefix, objects);
    search.look_in_runs(ledger)?;
    if objects.is_cache() {
        if search.found.is_empty() && objects.by_prefix(prefix).is_err() {
            search.look_in_all_events(ledger)?;
        }
        // A server, a bucket or an export is not listed, so what has this start is fetched from there first.
        for object in &search.found {
            objects.is_present(object)?;
        }
    }
    let object = objects.by_prefix(prefix).map_err(|error| blame_gc(error, ledger, prefix))?;
    Ok((object, search.names.remove(&object.digest).unwrap_or_default()))
}

/// Explains why no stored object has a digest with this start, if that is because `gc` has dropped it.
fn blame_gc(error: Error, ledger: &Ledger, prefix: &DigestPrefix) -> Error {
    if !matches!(error.fact(), Some(ObjectError::UnknownPrefix { .. })) {
        return error;
    }
    let mut search = DigestSearch::new(prefix, ledger.objects());
    // The wording of a message is not worth an audit of the whole log, so only the index is asked.
    if search.look_in_indexed_runs(ledger).is_err() {
        return error;
    }
    for object in &search.found {
        if let dropped @ ObjectError::Dropped { .. } = ledger.objects().absence(object.digest) {
            return ViewError::OperandWasDropped { source: dropped.into() }.into();
        }
    }
    error
}

/// A search of the record for the objects whose digests have one start.
struct DigestSearch<'a> {
    prefix: &'a DigestPrefix,
    objects: &'a Objects,
    /// Many runs have the same folders, and each manifest is read only once.
    searched_folders: TemporarySet<ObjectRef>,
    found: HashSet<ObjectRef>,
    /// The first name of each found digest that tells a format.
    names: HashMap<Digest, String>,
}

impl<'a> DigestSearch<'a> {
    fn new(prefix: &'a DigestPrefix, objects: &'a Objects) -> Self {
        Self {
            prefix,
            objects,
            searched_folders: TemporarySet::default(),
            found: HashSet::new(),
            names: HashMap::new(),
        }
    }

    /// Searches the inputs and outputs of the successful runs, the oldest first.
    fn look_in_runs(&mut self, ledger: &Ledger) -> Result<()> {
        if self.look_in_indexed_runs(ledger)? {
            return Ok(());
        }
        let (_, archive) = audited::runs(ledger, None)?;
        for step in archive.steps() {
            self.look_in_run(&step?.run)?;
        }
        Ok(())
    }

    /// Searches the runs that the index of lineage names. Returns false if that index cannot answer.
    fn look_in_indexed_runs(&mut self, ledger: &Ledger) -> Result<bool> {
        // Whatever keeps the index from answering is reported by an audit, if it matters.
        let Ok(Some(runs)) = ancestry::runs_with(ledger, self.prefix) else { return Ok(false) };
        for run in &runs {
            self.look_in_run(run)?;
        }
        Ok(true)
    }

    fn look_in_run(&mut self, run: &Success) -> Result<()> {
        for artifact in run.finished.outputs.iter().chain(run.ingredients()) {
            let object = artifact.object();
            self.consider(object, artifact.path.as_str());
            if object.r#type != ObjectType::Tree || self.searched_folders.contains(&object)? {
                continue;
            }
            self.searched_folders.add(&object)?;
            // Without its manifest, a folder's files are unknown.
            let Ok(manifest) = self.objects.manifest(&object) else { continue };
            for (name, node) in manifest {
                if let Node::File { digest, size, .. } = node {
                    self.consider(ObjectRef { r#type: ObjectType::File, digest, size }, &name.to_string());
                }
            }
        }
        Ok(())
    }

    /// Searches all that any event refers to. That finds a log, or a file of a run that failed.
    fn look_in_all_events(&mut self, ledger: &Ledger) -> Result<()> {
        for mention in ledger.audited_inventory(&Checks::default())?.mentions() {
            self.consider(mention?.object, "");
        }
        Ok(())
    }

    fn consider(&mut self, object: ObjectRef, name: &str) {
        if !self.prefix.starts(&object.digest) {
            return;
        }
        self.found.insert(object);
        if diff::names_format(name) {
            self.names.entry(object.digest).or_insert_with(|| name.to_owned());
        }
    }
}
