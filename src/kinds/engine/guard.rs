//! Notices a candidate folder that is not as the ledger has it, and says what became of it.

use std::{fmt, fs, os::unix::fs::MetadataExt as _, path::Path};

use indicatif::HumanBytes;
use ledger_schema::{Artifact, Digest, StagePath};
use stagelog_replay::models::Model;

use super::{
    EngineKind, EngineReuseError,
    candidate::{self, CONFIG, MANIFEST, PROFILE},
};
use crate::{
    base::{
        error::Result,
        hashing,
        text::{count, some_of},
    },
    stage::Context,
    store::objects::Scan,
};

/// Stops at a folder that is not exactly as the ledger has it, unless the user wants it set aside.
pub fn clear_place(settings: &EngineKind, models: &[Model], context: &Context<'_>) -> Result<()> {
    let path = &context.spec().outputs[0].path;
    let place = context.locate(path);
    let Some(found) = context.look(path, &place)? else { return Ok(()) };
    let model = models.iter().find(|model| model.candidate.path == *path);
    let last_output = last_output(path, context)?;

    let is_the_model = model.is_some_and(|model| is_folder_of(model, &found));
    let is_the_last_output = last_output.as_ref().is_some_and(|output| output.is_same_as(&found.artifact));
    let is_empty = found.manifest.as_ref().is_some_and(|entries| entries.is_empty());
    if is_the_model || is_the_last_output || is_empty {
        return Ok(());
    }
    if context.run_options().set_aside {
        return context.set_aside(&place);
    }

    let mut lacking = vec![settings.backend.file(), MANIFEST, PROFILE, CONFIG];
    lacking.retain(|name| found.file(name).is_none());
    let history = match (model, &last_output) {
        (None, _) => FolderHistory::NeverBuilt,
        (Some(model), _) if has_edited_engine(model, &found) => {
            FolderHistory::EngineEdited(SharedDamage::find(model, models, context))
        }
        (Some(_), Some(output)) if lacking.is_empty() => {
            FolderHistory::Changes(context.changes(output, &found))
        }
        // The files that it lacks are explanation enough, or there is no finished run to compare it with.
        (Some(_), _) => FolderHistory::Changes(Vec::new()),
    };
    let findings = Box::new(FolderFindings { entries: list_entries(&found, &place), lacking, history });
    Err(EngineReuseError::UnknownFolder { candidate: path.clone(), findings }.into())
}

/// Returns what the stage's last successful run left at `path`.
fn last_output(path: &StagePath, context: &Context<'_>) -> Result<Option<Artifact>> {
    let Some(last) = context.last_run()? else { return Ok(None) };
    Ok(last.finished.outputs.into_iter().find(|output| output.path == *path))
}

fn is_folder_of(model: &Model, found: &Scan) -> bool {
    match model.folder {
        Some(checked_folder) => checked_folder == found.artifact.digest,
        // Until its first check, a candidate's small files are not final.
        None => candidate::holds(found, &model.candidate.files),
    }
}

/// Says whether one of the engine's files is there, and has other bytes.
fn has_edited_engine(model: &Model, found: &Scan) -> bool {
    let mut files = model.candidate.files.iter();
    files.any(|(name, &recorded)| found.file(name).is_some_and(|digest| digest != recorded))
}

fn list_entries(found: &Scan, place: &Path) -> Vec<CandidateEntry> {
    let Some(manifest) = &found.manifest else { return Vec::new() };
    let mut entries = Vec::new();
    for name in manifest.keys() {
        let name = name.to_string();
        let bytes = fs::metadata(place.join(&name)).map_or(0, |file| file.len());
        entries.push(CandidateEntry { name, bytes });
    }
    entries
}

/// What stands where a candidate is to go, and how it differs from what the ledger has.
#[derive(Debug)]
pub struct FolderFindings {
    entries: Vec<CandidateEntry>,
    /// The files that every candidate has and this folder does not.
    lacking: Vec<&'static str>,
    history: FolderHistory,
}

#[derive(Debug)]
struct CandidateEntry {
    name: String,
    bytes: u64,
}

#[derive(Debug)]
enum FolderHistory {
    NeverBuilt,
    EngineEdited(SharedDamage),
    /// The engine is not edited. These are the changes since the stage's last successful run.
    Changes(Vec<String>),
}

impl fmt::Display for CandidateEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, HumanBytes(self.bytes))
    }
}

impl fmt::Display for FolderFindings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sentences = Vec::new();
        if self.entries.is_empty() {
            sentences.push("it has no entries".to_owned());
        } else {
            sentences.push(format!("it has {}", some_of(&self.entries, 10)));
        }
        if !self.lacking.is_empty() {
            sentences.push(format!("it lacks {}", self.lacking.join(", ")));
        }
        match &self.history {
            FolderHistory::NeverBuilt => sentences.push("the ledger has no build of it".to_owned()),
            FolderHistory::EngineEdited(damage) => sentences.push(damage.to_string()),
            FolderHistory::Changes(changes) => sentences.extend_from_slice(changes),
        }
        f.write_str(&sentences.join("; "))
    }
}

/// Every place that an edit to an engine has reached, through the hardlinks that reuse makes.
#[derive(Debug)]
pub struct SharedDamage {
    /// The hash that the engine had.
    engine: Digest,
    /// The edited files in all candidates that the ledger knows.
    paths: Vec<String>,
    /// How many more links the file system counts to those files.
    unknown_links: u64,
}

impl SharedDamage {
    pub fn find(damaged: &Model, models: &[Model], context: &Context<'_>) -> Self {
        let mut edited = files_on_disk(damaged, context);
        edited.retain(|file| file.is_edited(context));

        let mut paths = Vec::new();
        for model in models {
            for file in files_on_disk(model, context) {
                if edited.iter().any(|edited| edited.shares_inode_with(&file)) {
                    paths.push(file.path.to_string());
                }
            }
        }
        let links: u64 = edited.iter().map(|file| file.metadata.nlink()).sum();
        let unknown_links = links.saturating_sub(paths.len() as u64);
        Self { engine: damaged.engine, paths, unknown_links }
    }
}

impl fmt::Display for SharedDamage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the engine is no longer {:.12}, and the change is in {}",
            self.engine,
            self.paths.join(", ")
        )?;
        if self.unknown_links > 0 {
            write!(f, ", and in {} elsewhere", count(self.unknown_links, "link"))?;
        }
        Ok(())
    }
}

/// One of an engine's own files, which exists.
struct EngineFileOnDisk {
    path: StagePath,
    recorded_digest: Digest,
    metadata: fs::Metadata,
}

impl EngineFileOnDisk {
    fn is_edited(&self, context: &Context<'_>) -> bool {
        hashing::hash_file(&context.locate(&self.path))
            .is_ok_and(|found| found.digest != self.recorded_digest)
    }

    fn shares_inode_with(&self, other: &Self) -> bool {
        self.metadata.dev() == other.metadata.dev() && self.metadata.ino() == other.metadata.ino()
    }
}

fn files_on_disk(model: &Model, context: &Context<'_>) -> Vec<EngineFileOnDisk> {
    let mut files = Vec::new();
    for (name, &recorded_digest) in &model.candidate.files {
        if let Ok(path) = model.candidate.path.join(name)
            && let Ok(metadata) = fs::metadata(context.locate(&path))
        {
            files.push(EngineFileOnDisk { path, recorded_digest, metadata });
        }
    }
    files
}
