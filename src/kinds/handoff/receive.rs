//! The far side of a hand-off: unpacks its code, rebuilds what was left out, and holds all against the manifest.
//!
//! Invariant: only files that the signed manifest lists are written, with the bytes that it lists, and never
//! through a link or over a file of the user's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::{Path, PathBuf},
    time::Instant,
};

use ledger_schema::{
    Digest, Draft,
    body::{Evidence, HandoffReceived, Rebuild},
};
use rayon::prelude::*;

use super::{HandoffRefusal, MANIFEST, SignedHandoff, archive, receipt::HandoffReceipt};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice::{self, Activity},
        os::{
            files::{self, Durability},
            signals,
        },
        project::Project,
    },
    host::{
        environment,
        runners::{
            Echo, Launch, Logs,
            local::{self, Ending, Invocation},
        },
    },
    kinds::digest_at,
    stage,
    store::{
        ledger::{Ledger, Writer},
        objects::{Pattern, Secrets, Selection},
        shelf::Shelf,
    },
};

/// A signed hand-off, and how the user wants it received.
pub struct HandoffReceiver<'a> {
    pub signed: &'a SignedHandoff,
    /// The hand-off's own folder.
    pub folder: &'a Path,
    pub signature: &'a Path,
    /// Where the payload is, and the code goes.
    pub into: &'a Path,
    /// This host's ledger, which keeps the rebuild command's logs and whatever is set aside.
    pub ledger: &'a Ledger,
    pub allow_commands: bool,
    pub allow_extra: bool,
    pub set_aside: bool,
}

/// What came of receiving a hand-off.
pub struct ReceiveOutcome {
    /// The event that was appended.
    pub received: HandoffReceived,
    /// Why the hand-off did not pass, if it did not.
    pub refusal: Option<HandoffRefusal>,
}

/// A file that the manifest lists.
struct ExpectedFile {
    place: PathBuf,
    /// How the receipt names it.
    name: String,
    digest: Digest,
}

impl HandoffReceiver<'_> {
    /// Takes the hand-off over, and appends the result to the ledger whether or not it passes.
    pub fn receive(&self, writer: &Writer<'_>, project: &Project) -> Result<ReceiveOutcome> {
        files::create_folder(self.into)?;
        signals::watch()?;
        let receipt = self.unpack_and_check()?;
        let refusal = receipt.refusal(&self.signed.manifest, self.folder, self.allow_extra);

        let sent = &self.signed.event;
        let received = HandoffReceived::builder()
            .manifest(self.signed.frozen.manifest)
            .sender_ledger(sent.ledger)
            .sender_key(sent.keyid)
            .into(project.name_of(self.into)?)
            .passed(refusal.is_none())
            .missing(receipt.missing.into_iter().collect())
            .extra(receipt.extra.into_iter().collect())
            .changed(receipt.changed.into_iter().collect())
            .maybe_rebuild(receipt.rebuild)
            .maybe_evidence(receipt.evidence)
            .environment(environment::capture(project.root(), Launch::default().allowed_variables()))
            .build();
        let mut draft = Draft::witnessed(&received.clone().into());
        if let Some(stage) = &sent.stage {
            draft = draft.about(stage.clone());
        }
        writer.append(vec![draft])?;
        Ok(ReceiveOutcome { received, refusal })
    }

    fn unpack_and_check(&self) -> Result<HandoffReceipt> {
        let _activity = Activity::start("receiving");
        let mut receipt = HandoffReceipt::default();
        check_files(&self.enclosed_files(), &mut receipt)?;
        if receipt.is_whole() {
            self.unpack(&mut receipt)?;
        }

        // Extra files are sought before the rebuild, which might import one.
        self.check_code_and_payload(&mut receipt)?;
        if let Some(argv) = &self.signed.manifest.rebuild_command {
            if !receipt.is_sound(self.allow_extra) {
                receipt.rebuild = Some(Rebuild::Blocked);
            } else if !self.allow_commands {
                receipt.rebuild = Some(Rebuild::NotAllowed);
            } else {
                self.rebuild(argv, &mut receipt)?;
                // The command may have changed the code or the payload.
                self.check_code_and_payload(&mut receipt)?;
            }
        }
        check_files(&self.files_to_rebuild(), &mut receipt)?;
        Ok(receipt)
    }

    fn check_code_and_payload(&self, receipt: &mut HandoffReceipt) -> Result<()> {
        let manifest = &self.signed.manifest;
        let mut sent = Vec::new();
        for (path, &digest) in &manifest.code_files {
            sent.push(self.expected(path, digest));
        }
        for file in &manifest.payload_files {
            sent.push(self.expected(&file.path, file.sha256));
        }
        check_files(&sent, receipt)?;
        receipt.extra.extend(self.extra_files()?);
        Ok(())
    }

    fn files_to_rebuild(&self) -> Vec<ExpectedFile> {
        self.signed.manifest.rebuild_maps.iter().map(|file| self.expected(&file.path, file.sha256)).collect()
    }

    fn expected(&self, path: &str, digest: Digest) -> ExpectedFile {
        ExpectedFile { place: self.into.join(path), name: path.to_owned(), digest }
    }

    fn enclosed_files(&self) -> Vec<ExpectedFile> {
        let mut expected = Vec::new();
        for file in self.signed.manifest.enclosed_files() {
            let place = self.folder.join(&file.name);
            expected.push(ExpectedFile { name: place.display().to_string(), place, digest: file.sha256 });
        }
        expected
    }

    /// Writes those members of the archive that are as the manifest has them, and notes all others.
    fn unpack(&self, receipt: &mut HandoffReceipt) -> Result<()> {
        let manifest = &self.signed.manifest;
        let path = self.folder.join(&manifest.code_archive.name);
        let code = File::open(&path)
            .and_then(archive::unpack)
            .doing("unpack", &path)
            .map_err(Error::into_bad_input)?;
        let in_archive = |name: &str| format!("{}/{name}", path.display());
        for name in &code.others {
            receipt.extra.insert(in_archive(name));
        }
        for (name, content) in &code.files {
            let Some(&digest) = manifest.code_files.get(name) else {
                receipt.extra.insert(in_archive(name));
                continue;
            };
            if digest == Digest::of(content) {
                self.write_code(&self.into.join(name), content, digest)?;
            } else {
                receipt.changed.insert(in_archive(name));
            }
        }
        Ok(())
    }

    fn write_code(&self, place: &Path, content: &[u8], digest: Digest) -> Result<()> {
        if digest_at(place)? == Some(digest) {
            return Ok(());
        }
        // A file that is in the way stays, and the check that follows finds it changed.
        if files::occupied(place) && !self.set_aside {
            return Ok(());
        }
        if let Some(link) = files::link_above(self.into, place) {
            notice::warn(format_args!("{} is a link, and code is not unpacked through one", link.display()));
            return Ok(());
        }

        self.make_room(place)?;
        files::replace(place, content, Durability::Cached)
    }

    /// Sets aside whatever is at `place`, and makes the folder above it.
    fn make_room(&self, place: &Path) -> Result<()> {
        if files::occupied(place) {
            Shelf::at(self.ledger.shelf()).take_and_warn(place)?;
        }
        files::create_folder(files::parent(place))
    }

    /// Runs the rebuild command, and puts how it ended and its logs into `receipt`.
    fn rebuild(&self, argv: &[String], receipt: &mut HandoffReceipt) -> Result<()> {
        // The command will write these files, so other bytes that stand there are set aside first.
        for file in self.files_to_rebuild() {
            if digest_at(&file.place)? != Some(file.digest) {
                self.make_room(&file.place)?;
            }
        }

        let objects = self.ledger.objects();
        let mut logs = Logs::default();
        let began = Instant::now();
        let invocation = Invocation {
            argv,
            folder: &self.into.canonicalize().doing("find", self.into)?,
            variables: &BTreeMap::new(),
            timeout: None,
            launch: &Launch::default(),
            echo: Echo::Lines(&|lines| notice::stage_lines("rebuild", lines)),
            scratch: objects.scratch(),
            stragglers: local::StragglerPolicy::WaitWhileBusy,
            reservation: None,
            listing: None,
        };
        let reaped = match local::run(&invocation, &mut logs)? {
            // The rebuilt files are held against their signed digests, which shows any work that was cut short.
            Ending::Ended(reaped, _) | Ending::TimedOut(reaped) => Some(reaped),
            Ending::Unstarted(error) => {
                notice::warn(format_args!("cannot run {}: {error}", argv[0]));
                None
            }
        };
        let batch = objects.batch();
        let stored = stage::logs::store_masked(logs, &batch, &Secrets::default(), objects.scratch())?;
        batch.commit()?;
        let evidence = Evidence::builder()
            .maybe_stdout(stored.stdout)
            .maybe_stderr(stored.stderr)
            .wall_ms(began.elapsed().as_millis() as u64)
            .maybe_cpu_ms(reaped.as_ref().map(|reaped| reaped.cpu_ms))
            .maybe_peak_memory_bytes(reaped.as_ref().map(|reaped| reaped.peak_memory_bytes));
        receipt.evidence = Some(evidence.build());

        let succeeded = reaped.is_some_and(|reaped| reaped.status.success());
        receipt.rebuild = Some(if succeeded { Rebuild::Ran } else { Rebuild::Failed });
        Ok(())
    }

    /// Finds the files that the manifest does not list, and that the sender's patterns match or the hand-off's own
    /// folder holds.
    fn extra_files(&self) -> Result<BTreeSet<String>> {
        let SignedHandoff { manifest, frozen, .. } = self.signed;
        let into = self.into.canonicalize().doing("find", self.into)?;
        let folder = self.folder.canonicalize().doing("find", self.folder)?;

        let mut own_files: Vec<PathBuf> =
            manifest.enclosed_files().map(|file| folder.join(&file.name)).collect();
        own_files.push(folder.join(MANIFEST));
        own_files.push(self.signature.canonicalize().doing("find", self.signature)?);
        let selection = Selection::excluding(&frozen.exclude)?.skipping_virtualenvs().skipping(own_files);

        let mut extra = BTreeSet::new();
        for pattern in &frozen.patterns {
            extra.extend(Pattern::new(pattern)?.find(&into, &selection)?);
        }
        for path in manifest.paths() {
            extra.remove(path);
        }
        // The hand-off's folder holds nothing else, unless the user receives into it.
        if !into.starts_with(&folder) {
            for name in Pattern::new("**")?.find(&folder, &selection)? {
                extra.insert(self.folder.join(name).display().to_string());
            }
        }
        Ok(extra)
    }
}

/// Hashes the files, and notes in `receipt` each that is missing or changed.
fn check_files(files: &[ExpectedFile], receipt: &mut HandoffReceipt) -> Result<()> {
    let digests = files.par_iter().map(|file| digest_at(&file.place)).collect::<Result<Vec<_>>>()?;
    for (file, found) in files.iter().zip(digests) {
        if found == Some(file.digest) {
            continue;
        }
        if file.place.exists() {
            receipt.changed.insert(file.name.clone());
        } else {
            receipt.missing.insert(file.name.clone());
        }
    }
    Ok(())
}
