//! Merges, extracts, attaches and audits a profile outside any pipeline, for `stagelog profile`.
//!
//! Most of this work needs no ledger. So each function hands its event, with the content of the files that the
//! event refers to, to an `append` that its caller supplies.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use ledger_schema::{
    Body, Digest, StageName,
    body::{ProfileAttached, ProfileExtracted, ProfileMerged},
};

use super::{LoadedProfile, ProfileWorkError};
use crate::{
    base::{
        error::Result,
        os::{self, files},
    },
    formats::{
        loaded_file::LoadedFile,
        profile::{
            JobProfile, JobSteps, Query, SeriesSelection,
            audit::{ExtractFindings, Files},
            extract::ExtractLevel,
            merge::{Merge, merged_file_name},
            nodes::{self, Search},
            summary::Subject,
        },
    },
    store::ledger::Ledger,
};

/// What the user said about a profile. As with sh5util's flags, each mode uses the parts that concern it.
pub struct ProfileRequest<'a> {
    pub job: Option<&'a JobSteps>,
    /// The merged file to read. By default it is named after the job.
    pub input: Option<&'a Path>,
    /// The file to write. By default it is named after the job.
    pub output: Option<&'a Path>,

    /// Where the nodes' files are. By default that is where this host's Slurm puts them.
    pub folder: Option<&'a Path>,
    /// Who ran the job. By default that is the user of this process.
    pub user: Option<&'a str>,
    /// How many nodes' files to wait for.
    pub nodes: Option<usize>,
    pub wait: Option<Duration>,
    pub keep_node_files: bool,

    pub series: Option<&'a str>,
    /// The one node to extract.
    pub node: Option<&'a str>,
    /// The one item to extract. With none, the whole series is extracted, at `level`.
    pub item: Option<&'a str>,
    pub level: ExtractLevel,
}

/// A merge that has been written to `output`.
pub struct SavedMerge {
    pub output: PathBuf,
    pub event: ProfileMerged,
    /// Whether every one of the nodes' files was removed.
    pub has_removed_all: bool,
}

/// An extract that has been written to `output`.
pub struct SavedExtract {
    pub output: PathBuf,
    pub event: ProfileExtracted,
    /// The extract of an item has a line here for each step, which says when the item peaked.
    pub peaks: Vec<String>,
}

impl ProfileRequest<'_> {
    /// Merges the nodes' files into one, and removes them unless they are to be kept.
    pub fn merge(&self, append: impl FnOnce(Body, Vec<&[u8]>) -> Result<()>) -> Result<SavedMerge> {
        let steps = self.job.ok_or(ProfileWorkError::MergeWithoutJob)?;
        let output = self.output_or(merged_file_name)?;
        let mut merge = self.merge_in_memory(steps)?;
        merge.profile.warn_of_flaws(steps);

        // Saving may take in an earlier merge, so the event is made after it. The nodes' files go last of all,
        // so that any failure leaves them to be merged again.
        merge.save(&output)?;
        let event = merge.event();
        append(event.clone().into(), vec![&merge.bytes])?;
        let mut has_removed_all = false;
        if !self.keep_node_files {
            let staying = merge.remove_inputs(&output)?;
            has_removed_all = staying == 0;
        }
        Ok(SavedMerge { output, event, has_removed_all })
    }

    /// Returns the items of the series in the merged file.
    pub fn list_items(&self) -> Result<Vec<String>> {
        let merged = self.load_merged()?;
        let selection = self.select(&merged.profile)?;
        Ok(selection.columns().into_iter().map(str::to_owned).collect())
    }

    /// Writes a series of the merged file, or one item of it, as CSV.
    pub fn extract(&self, append: impl FnOnce(Body, Vec<&[u8]>) -> Result<()>) -> Result<SavedExtract> {
        let merged = self.load_merged()?;
        let selection = self.select(&merged.profile)?;
        let extract = match (self.item, self.level) {
            (Some(item), _) => selection.item(item)?,
            (None, ExtractLevel::TimeSeries) => selection.time_series(),
            (None, ExtractLevel::Totals) => selection.totals(),
        };

        let output = self.output_or(|job| PathBuf::from(format!("extract_{job}.csv")))?;
        // A merged file may be all that is left of its job.
        if files::is_replaceable(&output) && hdf5_pure::is_hdf5(&output).unwrap_or(false) {
            return Err(ProfileWorkError::OutputIsProfile { path: output }.into());
        }
        files::save(&output, extract.csv.as_bytes())?;
        let event = selection.event(Digest::of(&merged.bytes), &extract);
        append(event.clone().into(), Vec::new())?;
        Ok(SavedExtract { output, event, peaks: extract.peaks })
    }

    /// Keeps the profile with the run of `stage` that `ledger` has in the job. It writes and removes no file.
    pub fn attach(
        &self,
        stage: &StageName,
        ledger: &Ledger,
        append: impl FnOnce(Body, Vec<&[u8]>) -> Result<()>,
    ) -> Result<ProfileAttached> {
        let subject = Subject::find(stage, self.job_id(), ledger.slurm_jobs(stage)?)?;
        let steps = match self.job {
            Some(steps) => steps.clone(),
            None => JobSteps { job: Some(subject.job), steps: subject.step.iter().cloned().collect() },
        };

        let usual_input = merged_file_name(subject.job);
        let merged = if let Some(input) = self.input {
            LoadedProfile::parse(LoadedFile::at(input)?)?
        } else if self.folder.is_none() && usual_input.exists() {
            // The job has been merged here already, and its nodes' files may be gone.
            LoadedProfile::parse(LoadedFile::at(&usual_input)?)?
        } else {
            LoadedProfile::from(self.merge_in_memory(&steps)?)
        };

        let attached = subject.attach(&merged.profile, &merged.bytes, &steps)?;
        merged.profile.warn_of_flaws(&steps);
        append(attached.clone().into(), vec![&merged.bytes])?;
        Ok(attached)
    }

    fn job_id(&self) -> Option<u64> {
        self.job?.job
    }

    /// Returns the output that the user named, or else the one that `name_for_job` names after the job.
    fn output_or(&self, name_for_job: impl FnOnce(u64) -> PathBuf) -> Result<PathBuf> {
        if let Some(output) = self.output {
            return Ok(output.to_owned());
        }
        let job = self.job_id().ok_or(ProfileWorkError::NoOutputName)?;
        Ok(name_for_job(job))
    }

    /// Finds the nodes' files of these steps, and merges them.
    fn merge_in_memory(&self, steps: &JobSteps) -> Result<Merge> {
        let folder = match self.folder {
            Some(folder) => folder.to_owned(),
            None => nodes::configured_folder().ok_or(ProfileWorkError::NoProfileFolder)?,
        };
        let user = match self.user {
            Some(user) => user.to_owned(),
            None => os::user_name().unwrap_or_default(),
        };
        let wait = self.wait.unwrap_or(nodes::DEFAULT_WAIT);
        let search = Search { folder: &folder, user: Some(&user), steps, nodes: self.nodes, wait };
        Merge::of(&search.run()?, |place| place.display().to_string())
    }

    fn load_merged(&self) -> Result<LoadedProfile> {
        let input = match self.input {
            Some(input) => input.to_owned(),
            None => merged_file_name(self.job_id().ok_or(ProfileWorkError::NoInputName)?),
        };
        let file = LoadedFile::at(&input).map_err(|source| ProfileWorkError::CannotLoadMerged { source })?;
        LoadedProfile::parse(file)
    }

    /// Chooses the tables that the user asked for, and warns of any flaws in their steps.
    fn select<'p>(&self, profile: &'p JobProfile) -> Result<SeriesSelection<'p>> {
        let steps = self.job.cloned().unwrap_or_default();
        let Some(series) = self.series else {
            let known = profile.series(&steps).into_iter().map(str::to_owned).collect();
            return Err(ProfileWorkError::NoSeriesName { known }.into());
        };
        let selection = profile.select(&Query { steps: &steps, node: self.node, series })?;
        profile.warn_of_flaws(&steps);
        Ok(selection)
    }
}

/// Audits the extracts that the user named. It fails only if they cannot be audited:
/// [`ExtractFindings::verdict`] says whether they pass.
pub fn audit(
    audited: &Files,
    append: impl FnOnce(Body, Vec<&[u8]>) -> Result<()>,
) -> Result<ExtractFindings> {
    audited.validate().map_err(|source| ProfileWorkError::AuditLacksFiles { source })?;
    let mut extracts = Vec::new();
    for path in audited.paths() {
        extracts.push(LoadedFile::at(Path::new(path))?);
    }
    let findings = audited.audit(&extracts)?;
    let evidence = extracts.iter().map(|file| file.bytes.as_slice()).collect();
    append(findings.event(&extracts).into(), evidence)?;
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_merge_claims_to_have_removed_the_files_only_if_none_stays() {
        let folder = tempfile::tempdir().unwrap();
        let node_file = folder.path().join("42_0_a.h5");
        let output = folder.path().join("merged.h5");
        let job = "42".parse().unwrap();
        let request = ProfileRequest {
            job: Some(&job),
            input: None,
            output: Some(&output),
            folder: Some(folder.path()),
            user: Some("nobody"),
            nodes: None,
            wait: None,
            keep_node_files: false,
            series: None,
            node: None,
            item: None,
            level: ExtractLevel::Totals,
        };
        for is_changed in [false, true] {
            fs::write(&node_file, include_bytes!("../../../tests/fuzz/profiles/node.h5")).unwrap();
            // The event is appended between the merge and the removal.
            let merged = request.merge(|_, _| {
                if is_changed {
                    fs::write(&node_file, "more samples").unwrap();
                }
                Ok(())
            });
            assert_eq!(merged.unwrap().has_removed_all, !is_changed);
            assert_eq!(node_file.exists(), is_changed);
        }
    }
}
