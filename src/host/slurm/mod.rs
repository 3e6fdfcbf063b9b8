//! Has Slurm run this very command line again on its nodes, once for each piece of the work.
//!
//! A **submission** is one job or one array, and a folder that the nodes share with us. The folder holds the order, and
//! gets a log and an answer from each task.
//!
//! Invariant: an answer does not count if Slurm says that its job was cut short. A job that is being killed may
//! see its command die first, and take that for a result. Once Slurm has forgotten a job, its own word is all there is.
//!
//! Invariant: a submission is taken up again only if Slurm knows its random name as one of this user's. Nothing that
//! merely lies in a project can pose as an answer.

mod client;
mod error;
mod folder;
mod request;
mod state;
mod submission;
mod ticket;
mod watch;

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::Digest;
use serde::Serialize;

use self::client::SlurmReceipt;
pub use self::{
    client::version,
    error::SlurmError,
    request::SlurmRequest,
    state::{JobFailure, SlurmJobReport, SlurmJobState},
    submission::Submission,
    ticket::Ticket,
    watch::Watch,
};
use crate::base::{
    error::{Doing as _, Result},
    os,
    os::{
        files::{self, Durability},
        signals,
    },
};

/// How much of a label goes into the name of its job.
const LONGEST_LABEL_CHARS: usize = 40;

/// A Slurm cluster whose controller has answered.
pub struct Cluster {
    /// Holds the folder of each submission.
    jobs_folder: PathBuf,
    /// The user's own options for sbatch, which override ours.
    options: Vec<String>,
    /// Where the cluster gathers profiles, if it does.
    pub profiles: Option<PathBuf>,
}

impl Cluster {
    /// Asks the controller for its settings. `project` must be on a file system that the nodes share.
    pub fn connect(project: &Path, options: &[String]) -> Result<Self> {
        let profiles = profiles_folder(&client::config()?);
        let jobs_folder = project.join(format!("{}-jobs", files::OWN_PREFIX));
        files::create_folder(&jobs_folder)?;
        fs::write(jobs_folder.join(".gitignore"), "*\n").doing("write in", &jobs_folder)?;
        Ok(Self { jobs_folder, options: options.to_vec(), profiles })
    }

    /// Returns the submission that an earlier command left for `subject`, if Slurm still knows it.
    pub fn resume(&self, subject: &str) -> Result<Option<Submission>> {
        let folder = self.folder_of(subject);
        let name = files::if_present(fs::read_to_string(folder.join(folder::NAME))).doing("read", &folder)?;
        let Some(name) = name else { return Ok(None) };
        let lock = folder::lock(&folder)?;
        let cluster =
            files::if_present(fs::read_to_string(folder.join(folder::CLUSTER))).doing("read", &folder)?;
        let tasks = client::tasks(&[&name], cluster.as_deref())?;
        let Some(first) = tasks.first() else { return Ok(None) };
        let receipt = SlurmReceipt { job_id: first.job_id, cluster };
        let mut submission = Submission::new(folder, name, receipt, lock);
        submission.update(&tasks);
        Ok(Some(submission))
    }

    /// Submits a job. `subject` says what it is for to a later command, and `label` says so to people.
    pub fn submit(
        &self,
        subject: &str,
        label: &str,
        order: &impl Serialize,
        request: &SlurmRequest,
    ) -> Result<Submission> {
        signals::check()?;
        let folder = self.folder_of(subject);
        // An earlier folder must not be removed while another command is watching its job.
        let _earlier_lock = if folder.is_dir() { Some(folder::lock(&folder)?) } else { None };
        files::remove(&folder);
        files::create_folder(&folder)?;
        let lock = folder::lock(&folder)?;

        // The name is written before sbatch runs. Were we killed during sbatch, the name would still find the job.
        let name = random_name(label);
        folder::prepare(&folder, &name, order)?;

        // Of two options that clash, sbatch takes the later. The user may override the request, but not the name.
        let mut options = request.options();
        options.extend_from_slice(&self.options);
        options.push(format!("--job-name={name}"));
        match client::submit(&options, &folder) {
            Ok(receipt) => {
                if let Some(cluster) = &receipt.cluster {
                    files::replace(&folder.join(folder::CLUSTER), cluster.as_bytes(), Durability::Synced)?;
                }
                Ok(Submission::new(folder, name, receipt, lock))
            }
            Err(error) => {
                files::remove(&folder);
                Err(error)
            }
        }
    }

    fn folder_of(&self, subject: &str) -> PathBuf {
        self.jobs_folder.join(format!("{:.16}", Digest::of(subject)))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let holds_only_gitignore = fs::read_dir(&self.jobs_folder).is_ok_and(|entries| entries.count() == 1);
        if holds_only_gitignore {
            files::remove(&self.jobs_folder);
        }
    }
}

/// Returns the folder in which a cluster with this configuration gathers HDF5 profiles, if it does.
fn profiles_folder(config: &str) -> Option<PathBuf> {
    let plugin = os::field(config, "AcctGatherProfileType")?;
    if !plugin.ends_with("hdf5") {
        return None;
    }
    os::field(config, "ProfileHDF5Dir").map(PathBuf::from)
}

/// Makes a name for a job that nobody can guess, and that has none of the separators of Slurm's commands.
fn random_name(label: &str) -> String {
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let label: String = label.chars().filter(is_plain).take(LONGEST_LABEL_CHARS).collect();
    format!("{label}.{:.12}", Digest::of(os::random::<16>()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_name_is_plain_and_new() {
        let name = random_name("train|a,b c");
        assert!(name.starts_with("trainabc."), "{name}");
        assert_ne!(name, random_name("train|a,b c"));
    }

    #[test]
    fn profiles_are_gathered_only_with_the_hdf5_plugin() {
        let config = |plugin| format!("AcctGatherProfileType = {plugin}\nProfileHDF5Dir = /profiles\n");
        assert_eq!(profiles_folder(&config("acct_gather_profile/hdf5")), Some("/profiles".into()));
        assert_eq!(profiles_folder(&config("(null)")), None);
    }
}
