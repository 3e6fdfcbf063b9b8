//! A job or an array, as the command that submitted it sees it.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{BufRead as _, BufReader, Seek as _, SeekFrom},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;

use super::{
    JobFailure, SlurmError, SlurmJobReport, SlurmJobState,
    client::{SlurmReceipt, SlurmTask},
    folder,
};
use crate::base::{
    error::{Error, Relayed, Result},
    notice,
    os::files,
};

/// A network file system may take this long to show what a node wrote.
const LAG: Duration = Duration::from_secs(5);

/// The reasons to wait that are not worth a note.
const USUAL_WAITS: [&str; 5] = ["None", "Dependency", "Priority", "Resources", "JobArrayTaskLimit"];

/// What Slurm last said of a task.
struct SlurmTaskStatus {
    state: SlurmJobState,
    /// The task's nodes, or why it waits.
    detail: String,
}

pub struct Submission {
    folder: PathBuf,
    /// The random name under which Slurm knows the job.
    pub(super) name: String,
    pub id: u64,
    /// The cluster that `sbatch` named, if it named one.
    pub(super) cluster: Option<String>,
    /// The status of each task, by index. `None` stands for all tasks that are not listed.
    statuses: HashMap<Option<usize>, SlurmTaskStatus>,
    /// How much of each task's log has been given out.
    log_offsets: HashMap<usize, u64>,
    /// The reasons to wait that the user has been told.
    noted_waits: HashSet<String>,
    lock: File,
}

impl Submission {
    pub(super) fn new(folder: PathBuf, name: String, receipt: SlurmReceipt, lock: File) -> Self {
        let pending = SlurmTaskStatus { state: SlurmJobState::Pending, detail: String::new() };
        Self {
            folder,
            name,
            id: receipt.job_id,
            cluster: receipt.cluster,
            statuses: HashMap::from([(None, pending)]),
            log_offsets: HashMap::new(),
            noted_waits: HashSet::new(),
            lock,
        }
    }

    /// Takes in what Slurm says of the tasks of this and other submissions.
    pub(super) fn update(&mut self, tasks: &[SlurmTask]) {
        // An end that was seen once stays, even when Slurm has forgotten it.
        self.statuses.retain(|_, status| status.state.is_over());
        for task in tasks {
            if task.name != self.name {
                continue;
            }
            if task.state == SlurmJobState::Pending {
                self.note_unusual_wait(&task.detail);
            }
            self.statuses
                .insert(task.index, SlurmTaskStatus { state: task.state, detail: task.detail.clone() });
        }
    }

    fn note_unusual_wait(&mut self, reason: &str) {
        if USUAL_WAITS.contains(&reason) {
            return;
        }
        let is_new = self.noted_waits.insert(reason.to_owned());
        if is_new {
            notice::note(format_args!("job {} waits: {reason}", self.id));
        }
    }

    fn status(&self, task: usize) -> Option<&SlurmTaskStatus> {
        self.statuses.get(&Some(task)).or(self.statuses.get(&None))
    }

    pub fn state(&self, task: usize) -> SlurmJobState {
        self.status(task).map_or(SlurmJobState::Forgotten, |status| status.state)
    }

    /// Says how far a task has come, as in `job 7 waits: Priority`.
    pub fn progress(&self, task: usize) -> String {
        let detail = self.status(task).map_or("", |status| &status.detail);
        if self.state(task) == SlurmJobState::Pending {
            format!("job {} waits: {detail}", self.id)
        } else {
            format!("job {} on {detail}", self.id)
        }
    }

    /// Returns the folder in which the tasks may leave files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Reads back the order that the tasks were given.
    pub fn order<T: DeserializeOwned>(&self) -> Result<T> {
        folder::read_json(&self.folder.join(folder::ORDER))
    }

    /// Returns the whole lines that a task has printed since the last call.
    pub fn new_lines(&mut self, task: usize) -> Vec<String> {
        let mut lines = Vec::new();
        let Ok(log) = File::open(folder::log_file(&self.folder, task)) else { return lines };
        let mut log = BufReader::new(log);
        let offset = self.log_offsets.entry(task).or_default();
        let _ = log.seek(SeekFrom::Start(*offset));
        loop {
            let mut line = Vec::new();
            let Ok(length) = log.read_until(b'\n', &mut line) else { break };
            // A line that has no end yet is left for a later call.
            let Some(text) = line.strip_suffix(b"\n") else { break };
            *offset += length as u64;
            lines.push(String::from_utf8_lossy(text).into_owned());
        }
        lines
    }

    /// Returns how a task that is over has ended, and what it has answered.
    pub fn answer<T: DeserializeOwned>(&self, task: usize) -> (SlurmJobReport, Result<T>) {
        let is_array_task = self.statuses.contains_key(&Some(task));
        let id = if is_array_task { format!("{}_{task}", self.id) } else { self.id.to_string() };
        match self.trusted_answer(task) {
            Ok(answer) => (SlurmJobReport { id, job_failure: None }, answer.map_err(Error::from)),
            Err(failure) => {
                let error = SlurmError::JobFailed { job: id.clone(), failure };
                (SlurmJobReport { id, job_failure: Some(failure) }, Err(error.into()))
            }
        }
    }

    /// Reads the answer of a task, which may itself be an error, or says why there is none that counts.
    fn trusted_answer<T: DeserializeOwned>(&self, task: usize) -> Result<Result<T, Relayed>, JobFailure> {
        if let SlurmJobState::CutShort(failure) = self.state(task) {
            return Err(failure);
        }
        let path = folder::answer_file(&self.folder, task);
        let since = Instant::now();
        loop {
            // Listing a folder makes NFS look again.
            files::has_entries(&self.folder);
            if let Ok(answer) = folder::read_json(&path) {
                return Ok(answer);
            }
            if since.elapsed() >= LAG {
                return Err(JobFailure::NoAnswer);
            }
            std::thread::sleep(LAG / 20);
        }
    }

    /// Removes the folder. Call this once all that the tasks have answered is in the ledger, or has been reported.
    pub fn discard(self) {
        // NFS cannot remove a folder while a file in it is open.
        drop(self.lock);
        files::remove(&self.folder);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn submission(folder: &Path) -> Submission {
        let receipt = SlurmReceipt { job_id: 7, cluster: None };
        Submission::new(folder.to_owned(), "ours".to_owned(), receipt, folder::lock(folder).unwrap())
    }

    fn task(name: &str, index: usize, state: SlurmJobState) -> SlurmTask {
        SlurmTask { name: name.to_owned(), job_id: 7, index: Some(index), state, detail: "n1".to_owned() }
    }

    #[test]
    fn an_answer_does_not_count_if_its_job_was_cut_short() {
        let folder = tempfile::tempdir().unwrap();
        let mut submission = submission(folder.path());
        for task in [0, 1] {
            fs::write(folder::answer_file(folder.path(), task), r#"{"Ok":5}"#).unwrap();
        }
        let timed_out = SlurmJobState::CutShort(JobFailure::TimedOut);
        submission.update(&[task("ours", 0, SlurmJobState::Ended), task("ours", 1, timed_out)]);

        assert_eq!(submission.answer::<u8>(0).1.unwrap(), 5);
        let (report, answer) = submission.answer::<u8>(1);
        assert_eq!(report.job_failure, Some(JobFailure::TimedOut));
        assert_eq!(answer.unwrap_err().to_string(), "Slurm job 7_1 reached its time limit");
    }

    #[test]
    fn only_an_end_outlasts_slurms_memory() {
        let folder = tempfile::tempdir().unwrap();
        let mut submission = submission(folder.path());
        submission.update(&[task("ours", 0, SlurmJobState::Ended), task("ours", 1, SlurmJobState::Running)]);
        submission.update(&[task("another", 1, SlurmJobState::Running)]);
        assert_eq!(submission.state(0), SlurmJobState::Ended);
        assert_eq!(submission.state(1), SlurmJobState::Forgotten);
    }

    #[test]
    fn each_line_is_given_once_and_only_when_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let mut submission = submission(folder.path());
        let log = folder::log_file(folder.path(), 0);
        fs::write(&log, "one\ntw").unwrap();
        assert_eq!(submission.new_lines(0), ["one"]);
        fs::write(&log, "one\ntwo\n").unwrap();
        assert_eq!(submission.new_lines(0), ["two"]);
    }

    #[test]
    fn a_folder_has_one_watcher() {
        let folder = tempfile::tempdir().unwrap();
        let _first = submission(folder.path());
        assert!(matches!(folder::lock(folder.path()).unwrap_err().fact(), Some(SlurmError::AlreadyWatched)));
    }
}
