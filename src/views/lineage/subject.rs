//! What a user means by a path or a digest.

use std::{collections::BTreeSet, path::Path};

use ledger_schema::{Digest, StagePath, body::EngineInstalled};
use stagelog_replay::lineage::Lineage;

use crate::{
    base::{
        error::{Error, Result},
        hashing, notice,
    },
    store::objects::DigestPrefix,
};

/// One version of a file, a folder, an image or an installed model.
pub struct Subject {
    pub path: String,
    pub digest: Digest,
    /// The ledger knows it under this very path.
    pub is_recorded: bool,
}

/// The name and digest of all that the ledger knows, the oldest first.
fn known(lineage: &Lineage) -> impl Iterator<Item = (String, Digest)> {
    lineage.steps().iter().flat_map(|step| {
        let run = &step.run;
        let files = run
            .started
            .inputs
            .iter()
            .chain(&run.finished.outputs)
            .flat_map(|artifact| lineage.parts(artifact));
        let images = run
            .started
            .image
            .clone()
            .into_iter()
            .chain(run.image())
            .map(|image| (image.reference, image.id.0));
        let installed = step.installs().flat_map(|(folder, install)| {
            let files: Vec<_> =
                install.files.iter().map(|(name, &digest)| (format!("{folder}/{name}"), digest)).collect();
            files.into_iter().chain([(folder, install.engine)])
        });
        files.chain(images).chain(installed)
    })
}

impl Subject {
    /// `typed` is recorded as `name`, and would be at `place`. A file that is there counts as the version that it is.
    pub fn find(lineage: &Lineage, typed: &str, name: &StagePath, place: &Path) -> Result<Self> {
        let versions: Vec<_> =
            known(lineage).filter(|(path, _)| path == name.as_str() || path == typed).collect();
        let live = place.is_file().then(|| hashing::hash_file(place)).transpose()?.map(|file| file.digest);
        let is_live = |(_, digest): &(String, Digest)| Some(*digest) == live;
        if let Some((path, digest)) = versions.iter().rfind(|version| is_live(version)).cloned() {
            return Ok(Self { path, digest, is_recorded: true });
        }
        if let Some((path, digest)) =
            known(lineage).filter(is_live).last().filter(|(_, digest)| *digest != Digest::of(""))
        {
            notice::note(format_args!("{typed} has the bytes that were recorded as {path}"));
            return Ok(Self { path: name.to_string(), digest, is_recorded: false });
        }
        if let Some((path, digest)) = versions.last().cloned() {
            live.inspect(|_| {
                notice::warn(format_args!(
                    "{typed} has changed since it was recorded; this is about its last recorded version"
                ))
            });
            return Ok(Self { path, digest, is_recorded: true });
        }
        let Some(prefix) = DigestPrefix::parse(typed) else {
            let paths: BTreeSet<_> = known(lineage).map(|(path, _)| path).collect();
            return Err(Error::bad_input(format!("no successful run read or wrote {typed}"))
                .suggest(name.as_str(), paths));
        };
        let matching: Vec<_> = known(lineage).filter(|(_, digest)| prefix.starts(digest)).collect();
        let digest = prefix.choose(matching.iter().map(|(_, digest)| *digest).collect(), "the ledger")?;
        Ok(Self { path: matching[0].0.clone(), digest, is_recorded: true })
    }

    /// The other digests that its path has had.
    pub fn other_versions(&self, lineage: &Lineage) -> BTreeSet<Digest> {
        known(lineage)
            .filter(|(path, digest)| *path == self.path && *digest != self.digest)
            .map(|(_, digest)| digest)
            .collect()
    }

    /// The same bytes are as bad under any name, unless there are none.
    pub(super) fn matches(&self, path: &str, digest: Digest) -> bool {
        digest == self.digest && (path == self.path || digest != Digest::of(""))
    }

    pub(super) fn is_in_install(&self, folder: &str, install: &EngineInstalled) -> bool {
        match self.path.strip_prefix(folder) {
            Some("") => install.engine == self.digest,
            inner => {
                inner.and_then(|inner| install.files.get(inner.strip_prefix('/')?)) == Some(&self.digest)
            }
        }
    }
}
