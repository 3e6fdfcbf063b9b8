//! The far side of a hand-off: unpacks its code, rebuilds what was left out, and holds all against the manifest.
//!
//! Invariant: only files that the signed manifest lists are written, with the bytes that it lists, and never
//! through a link or over a file of the user's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::Path,
    time::Instant,
};

use ledger_schema::{
    Digest,
    body::{Evidence, Rebuild},
};
use rayon::prelude::*;

use super::{MANIFEST, Signed, archive, manifest::Listed};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        hashing, notice,
        os::{files, files::Durability},
    },
    host::runners::{
        Echo, Launch, Logs, local,
        local::{Ending, Invocation},
    },
    stage,
    store::{
        ledger::Ledger,
        objects::{Pattern, Secrets, Selection},
    },
};

pub struct Receiver<'a> {
    pub signed: &'a Signed,
    /// The hand-off's folder, and its signature.
    pub folder: &'a Path,
    pub signature: &'a Path,
    /// Where the payload is, and the code goes.
    pub into: &'a Path,
    pub ledger: &'a Ledger,
    pub allow_commands: bool,
    pub allow_extra: bool,
    pub set_aside: bool,
}

#[derive(Default)]
pub struct Receipt {
    pub missing: BTreeSet<String>,
    pub extra: BTreeSet<String>,
    pub changed: BTreeSet<String>,
    pub rebuild: Option<Rebuild>,
    pub evidence: Option<Evidence>,
}

impl Receipt {
    pub fn is_whole(&self) -> bool {
        self.missing.is_empty() && self.changed.is_empty()
    }

    /// Holds the files below `folder` against their digests. `name` says how each is reported.
    fn check(
        &mut self,
        folder: &Path,
        files: &[(&String, Digest)],
        name: impl Fn(&str) -> String,
    ) -> Result<()> {
        let digests =
            files.par_iter().map(|(path, _)| digest_at(&folder.join(path))).collect::<Result<Vec<_>>>()?;
        for ((path, expected), found) in files.iter().zip(digests) {
            if found != Some(*expected) {
                if folder.join(path).exists() { &mut self.changed } else { &mut self.missing }
                    .insert(name(path));
            }
        }
        Ok(())
    }
}

/// `None` if no regular file is there.
fn digest_at(place: &Path) -> Result<Option<Digest>> {
    place.is_file().then(|| Ok(hashing::hash_file(place)?.digest)).transpose()
}

fn digests(files: &[Listed]) -> impl Iterator<Item = (&String, Digest)> {
    files.iter().map(|file| (&file.path, file.sha256))
}

impl Receiver<'_> {
    pub fn receive(&self) -> Result<Receipt> {
        let (manifest, mut receipt) = (&self.signed.manifest, Receipt::default());
        let parts: Vec<_> = manifest.parts().map(|part| (&part.name, part.sha256)).collect();
        receipt.check(self.folder, &parts, |name| self.part_name(name))?;
        if receipt.is_whole() {
            self.unpack(&mut receipt)?;
        }

        let code = manifest.code_files.iter().map(|(path, digest)| (path, *digest));
        let sent: Vec<_> = code.chain(digests(&manifest.payload_files)).collect();
        receipt.check(self.into, &sent, str::to_owned)?;
        // Before the rebuild, which might import one.
        receipt.extra.extend(self.strays()?);
        if let Some(argv) = &manifest.rebuild_command {
            self.rebuild(argv, &mut receipt)?;
        }
        if receipt.evidence.is_some() {
            // The command may have changed them.
            receipt.check(self.into, &sent, str::to_owned)?;
            receipt.extra.extend(self.strays()?);
        }
        receipt.check(self.into, &Vec::from_iter(digests(&manifest.rebuild_maps)), str::to_owned)?;
        Ok(receipt)
    }

    fn part_name(&self, name: &str) -> String {
        self.folder.join(name).display().to_string()
    }

    fn unpack(&self, receipt: &mut Receipt) -> Result<()> {
        let manifest = &self.signed.manifest;
        let path = self.folder.join(&manifest.code_archive.name);
        let (members, others) = File::open(&path)
            .and_then(archive::unpack)
            .doing("unpack", &path)
            .map_err(Error::into_bad_input)?;
        let in_archive = |name: &str| format!("{}/{name}", path.display());
        receipt.extra.extend(others.iter().map(|name| in_archive(name)));
        for (name, content) in members {
            match manifest.code_files.get(&name) {
                Some(&digest) if digest == Digest::of(&content) => {
                    self.place(&self.into.join(name), &content, digest)?
                }
                Some(_) => drop(receipt.changed.insert(in_archive(&name))),
                None => drop(receipt.extra.insert(in_archive(&name))),
            }
        }
        Ok(())
    }

    /// A file that is in the way stays, and is then found changed.
    fn place(&self, place: &Path, content: &[u8], digest: Digest) -> Result<()> {
        if digest_at(place)? == Some(digest) || (files::occupied(place) && !self.set_aside) {
            return Ok(());
        }
        if let Some(link) = files::link_above(self.into, place) {
            notice::warn(format_args!("{} is a link, and code is not unpacked through one", link.display()));
            return Ok(());
        }
        self.clear(place)?;
        files::replace(place, content, Durability::Cached)
    }

    /// Makes room for a file.
    fn clear(&self, place: &Path) -> Result<()> {
        if files::occupied(place) {
            files::shelve(place, &self.ledger.shelf())?;
        }
        files::create_folder(files::parent(place))
    }

    fn rebuild(&self, argv: &[String], receipt: &mut Receipt) -> Result<()> {
        let is_sound = receipt.is_whole() && (receipt.extra.is_empty() || self.allow_extra);
        if !is_sound || !self.allow_commands {
            receipt.rebuild = Some(if is_sound { Rebuild::NotAllowed } else { Rebuild::Blocked });
            return Ok(());
        }
        for (path, digest) in digests(&self.signed.manifest.rebuild_maps) {
            let place = self.into.join(path);
            if digest_at(&place)? != Some(digest) {
                self.clear(&place)?;
            }
        }

        let (objects, mut logs, began) = (self.ledger.objects(), Logs::default(), Instant::now());
        let invocation = Invocation {
            argv,
            folder: &self.into.canonicalize().doing("find", self.into)?,
            variables: &BTreeMap::new(),
            timeout: None,
            launch: &Launch::default(),
            echo: Echo::Lines(&|line| notice::stage_line("rebuild", line)),
            scratch: objects.scratch(),
        };
        let reaped = match local::run(&invocation, &mut logs)? {
            Ending::Ended(reaped) | Ending::TimedOut(reaped) => Some(reaped),
            Ending::Unstarted(error) => {
                notice::warn(format_args!("cannot run {}: {error}", argv[0]));
                None
            }
        };
        let batch = objects.batch();
        let [stdout, stderr] = stage::logs::store(logs, &batch, &Secrets::default(), objects.scratch())?;
        batch.commit()?;
        let evidence = Evidence::builder()
            .maybe_stdout(stdout)
            .maybe_stderr(stderr)
            .wall_ms(began.elapsed().as_millis() as u64)
            .maybe_cpu_ms(reaped.as_ref().map(|reaped| reaped.cpu_ms))
            .maybe_peak_memory_bytes(reaped.as_ref().map(|reaped| reaped.peak_memory_bytes));
        receipt.evidence = Some(evidence.build());
        receipt.rebuild = Some(if reaped.is_some_and(|reaped| reaped.status.success()) {
            Rebuild::Ran
        } else {
            Rebuild::Failed
        });
        Ok(())
    }

    /// Files that the manifest does not list, and that its patterns match or its folder holds.
    fn strays(&self) -> Result<BTreeSet<String>> {
        let Signed { manifest, frozen, .. } = self.signed;
        let real = |path: &Path| path.canonicalize().doing("find", path);
        let (into, folder, signature) = (real(self.into)?, real(self.folder)?, real(self.signature)?);
        let own =
            manifest.parts().map(|part| part.name.as_str()).chain([MANIFEST]).map(|name| folder.join(name));
        let selection =
            Selection::excluding(&frozen.exclude)?.skipping_virtualenvs().skipping(own.chain([signature]));

        let mut strays = BTreeSet::new();
        for pattern in &frozen.patterns {
            strays.extend(Pattern::new(pattern)?.find(&into, &selection)?);
        }
        for path in manifest.paths() {
            strays.remove(path);
        }
        if !into.starts_with(&folder) {
            strays.extend(
                Pattern::new("**")?.find(&folder, &selection)?.iter().map(|name| self.part_name(name)),
            );
        }
        Ok(strays)
    }
}
