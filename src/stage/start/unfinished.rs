//! Remembers what the unfinished run of each stage has left at its outputs, so that the next run may resume.
//!
//! The ledger says that a run did not finish, but not which files it left. So each run of a command writes a note
//! when it starts, and its keeper adds a listing of the outputs when the last process has ended. A success removes
//! both. They are only a cache: without them, the next run starts clean.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::{Digest, RunId, canonical};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    base::{
        error::{Doing as _, Result},
        os::files::{self, Durability, FolderListing, ListingRequest},
    },
    stage::Execution,
    store::ledger::Ledger,
};

/// The folder that holds the notes.
pub struct UnfinishedRuns {
    folder: PathBuf,
}

/// The place of one stage's note.
pub struct RunNote {
    file: PathBuf,
}

/// A run that has not succeeded.
#[derive(Serialize, Deserialize)]
pub struct UnfinishedRun {
    pub run: RunId,
    /// The digest of its spec, image and inputs. It is `None` if no run may resume from this one.
    identity: Option<Digest>,
    outputs: Vec<NotedOutput>,
    /// What it left at each output. There is no listing if its host went down, or its keeper was killed too.
    #[serde(skip)]
    listings: Option<Vec<FolderListing>>,
}

/// How an output stood when its run started.
#[derive(Serialize, Deserialize)]
pub struct NotedOutput {
    pub place: PathBuf,
    /// The text of the user's link at that place.
    pub link: Option<String>,
    /// A folder stood ready there.
    pub had_folder: bool,
    /// All that lay there was accounted for.
    pub was_cleared: bool,
}

impl UnfinishedRuns {
    pub fn of(ledger: &Ledger) -> Self {
        Self { folder: ledger.own_folder().join("unfinished") }
    }

    pub(super) fn note_for(&self, execution: &Execution<'_>) -> RunNote {
        // Several projects may share a ledger.
        let subject = format!("{} {}", execution.job.name, execution.workspace.root().display());
        RunNote { file: self.folder.join(format!("{:.32}.json", Digest::of(subject))) }
    }

    /// Forgets each run that had an output at, in or around one of `places`, unless it has a listing. Call this when
    /// writing there: with no listing, what is written would be taken for that run's.
    pub fn forget_unlisted_at(&self, places: &[PathBuf]) {
        let Ok(entries) = fs::read_dir(&self.folder) else { return };
        let overlaps =
            |one: &Path| places.iter().any(|other| one.starts_with(other) || other.starts_with(one));
        for entry in entries.flatten() {
            let note = RunNote { file: entry.path() };
            if !note.listing_file().exists()
                && let Some(unfinished) = read_json::<UnfinishedRun>(&note.file)
                && unfinished.outputs.iter().any(|output| overlaps(&output.place))
            {
                note.remove();
            }
        }
    }
}

impl RunNote {
    fn listing_file(&self) -> PathBuf {
        self.file.with_extension("left")
    }

    pub fn read(&self) -> Option<UnfinishedRun> {
        let mut unfinished: UnfinishedRun = read_json(&self.file)?;
        if self.listing_file().exists() {
            unfinished.listings = Some(read_json(&self.listing_file())?);
        }
        Some(unfinished)
    }

    /// Notes that `run` starts. Returns the order for the listing of what it leaves.
    pub fn write(
        &self,
        run: RunId,
        execution: &Execution<'_>,
        outputs: Vec<NotedOutput>,
    ) -> Result<ListingRequest> {
        let places = outputs.iter().map(|output| output.place.clone()).collect();
        files::create_folder(files::parent(&self.file))?;
        self.remove();
        // Until the command starts, this listing shows that whatever appears at the outputs is not its work.
        let listing = ListingRequest { places, file: self.listing_file() };
        listing.carry_out()?;
        self.save(&UnfinishedRun { run, identity: Some(identity(execution)), outputs, listings: None })?;
        Ok(listing)
    }

    /// Notes what a run that has failed leaves, and whether the next may resume from that.
    pub fn close(&self, listing: Option<&ListingRequest>, can_resume: bool) -> Result<()> {
        if !can_resume && let Some(mut unfinished) = self.read() {
            unfinished.identity = None;
            self.save(&unfinished)?;
        }
        match listing {
            Some(listing) => listing.carry_out(),
            None => Ok(()),
        }
    }

    fn save(&self, unfinished: &UnfinishedRun) -> Result<()> {
        let json = serde_json::to_vec(unfinished).doing("write", &self.file)?;
        files::replace(&self.file, &json, Durability::Cached)
    }

    pub fn remove(&self) {
        // The note goes first, since a note with no listing vouches for everything.
        files::remove(&self.file);
        files::remove(&self.listing_file());
    }
}

impl UnfinishedRun {
    /// Says whether `execution` has the same spec, image and inputs, and so would do the same work.
    pub fn is_continued_by(&self, execution: &Execution<'_>) -> bool {
        self.identity == Some(identity(execution))
    }

    /// Returns how the output at `place` stood when the run started, and what the run left there if that is known.
    pub fn output(&self, place: &Path) -> Option<(&NotedOutput, Option<&FolderListing>)> {
        let position = self.outputs.iter().position(|output| output.place == place)?;
        let listing = self.listings.as_ref().and_then(|listings| listings.get(position));
        Some((&self.outputs[position], listing))
    }
}

fn identity(execution: &Execution<'_>) -> Digest {
    let inputs: Vec<_> = execution.inputs().iter().map(|input| &input.artifact).collect();
    let image = execution.setup.image.map(|image| &image.id);
    Digest::of(canonical::to_string(&(&execution.job.spec, image, inputs)))
}

fn read_json<T: DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}
