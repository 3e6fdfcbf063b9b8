//! The folder of a batch: as its submitter sees it, and as one of its tasks does.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{BufRead as _, BufReader, Seek as _, SeekFrom},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{JobFailure, Report, State, client::Task};
use crate::base::{
    error::{Doing as _, Error, Result},
    os,
    os::{files, files::Durability, signals},
};

pub(super) const NAME: &str = "name";
pub(super) const SCRIPT: &str = "job.sh";
const ORDER: &str = "order.json";
/// A network file system may take this long to show what a node wrote.
const LAG: Duration = Duration::from_secs(5);

const USUAL_WAITS: [&str; 5] = ["None", "Dependency", "Priority", "Resources", "JobArrayTaskLimit"];

/// All that varies comes as arguments, so nothing needs quoting.
const SCRIPT_TEXT: &str = r#"#!/bin/sh
folder=$1 program=$2
shift 2
exec >>"$folder/${SLURM_ARRAY_TASK_ID:-0}.log" 2>&1
exec "$program" --ticket "$folder" "$@"
"#;

pub(super) fn prepare(folder: &Path, name: &str, order: &impl Serialize) -> Result<()> {
    let order = serde_json::to_string(order).expect("an order is plain JSON");
    [(SCRIPT, SCRIPT_TEXT), (ORDER, &order), (NAME, name)]
        .into_iter()
        .try_for_each(|(file, text)| files::replace(&folder.join(file), text.as_bytes(), Durability::Synced))
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs::read(path).doing("read", path)?).doing("read", path)
}

pub struct Submission {
    folder: PathBuf,
    pub(super) name: String,
    pub id: u64,
    /// With each task's nodes, or why it waits. `None` stands for all tasks that are not listed.
    states: HashMap<Option<usize>, (State, String)>,
    /// How much of each task's log was given out.
    heard: HashMap<usize, u64>,
    /// The reasons to wait that the user was told.
    noted: HashSet<String>,
    _lock: File,
}

impl Submission {
    pub(super) fn new(folder: PathBuf, name: String, id: u64, lock: File) -> Self {
        let states = [(None, (State::Pending, String::new()))].into();
        Self { folder, name, id, states, heard: HashMap::new(), noted: HashSet::new(), _lock: lock }
    }

    /// An end that was seen once stays, when Slurm has forgotten it.
    pub(super) fn update(&mut self, tasks: &[Task]) {
        self.states.retain(|_, (state, _)| state.is_over());
        for task in tasks.iter().filter(|task| task.name == self.name) {
            if task.state == State::Pending
                && !USUAL_WAITS.contains(&&*task.detail)
                && self.noted.insert(task.detail.clone())
            {
                crate::base::notice::note(format_args!("job {} waits: {}", self.id, task.detail));
            }
            self.states.insert(task.index, (task.state, task.detail.clone()));
        }
    }

    fn find(&self, task: usize) -> Option<&(State, String)> {
        self.states.get(&Some(task)).or_else(|| self.states.get(&None))
    }

    pub fn state(&self, task: usize) -> State {
        self.find(task).map_or(State::Forgotten, |(state, _)| *state)
    }

    /// Such as `waits: Priority`.
    pub fn progress(&self, task: usize) -> String {
        match self.find(task) {
            Some((State::Pending, why)) => format!("job {} waits: {why}", self.id),
            found => format!("job {} on {}", self.id, found.map_or("", |(_, nodes)| nodes)),
        }
    }

    /// Where its tasks may leave files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn order<T: DeserializeOwned>(&self) -> Result<T> {
        read(&self.folder.join(ORDER))
    }

    /// The whole lines that a task has printed since the last call.
    pub fn new_lines(&mut self, task: usize) -> Vec<String> {
        let (heard, mut lines) = (self.heard.entry(task).or_default(), Vec::new());
        let Ok(mut log) = File::open(self.folder.join(format!("{task}.log"))).map(BufReader::new) else {
            return lines;
        };
        let (mut line, _) = (Vec::new(), log.seek(SeekFrom::Start(*heard)));
        while log.read_until(b'\n', &mut line).is_ok() && line.pop() == Some(b'\n') {
            *heard += line.len() as u64 + 1;
            lines.push(String::from_utf8_lossy(&std::mem::take(&mut line)).into_owned());
        }
        lines
    }

    /// What a task that is over has answered.
    pub fn answer<T: DeserializeOwned>(&self, task: usize) -> (Report, Result<T>) {
        let id = if self.states.contains_key(&Some(task)) {
            format!("{}_{task}", self.id)
        } else {
            self.id.to_string()
        };
        let (path, since) = (self.folder.join(format!("{task}.answer")), Instant::now());
        let answer = match self.state(task) {
            State::Cut(job_failure) => Err(job_failure),
            _ => loop {
                // Listing a folder makes NFS look again.
                files::has_entries(&self.folder);
                match read::<Result<T>>(&path) {
                    Err(_) if since.elapsed() < LAG => std::thread::sleep(LAG / 20),
                    answer => break answer.map_err(|_| JobFailure::NoAnswer),
                }
            },
        };
        let job_failure = answer.as_ref().err().copied();
        let answer = answer.unwrap_or_else(|job_failure| Err(job_failure.error(&id)));
        (Report { id, job_failure }, answer)
    }

    /// Once all that it has answered is in the ledger, or reported.
    pub fn discard(self) {
        let Self { folder, _lock, .. } = self;
        // NFS cannot remove a folder while a file in it is open.
        drop(_lock);
        files::remove(&folder);
    }
}

/// Tells a process that it is a task of a batch.
pub struct Ticket<'a> {
    pub folder: &'a Path,
    pub task: usize,
}

impl<'a> Ticket<'a> {
    pub fn of(folder: &'a Path) -> Self {
        Self {
            folder,
            task: os::variable("SLURM_ARRAY_TASK_ID").and_then(|task| task.parse().ok()).unwrap_or(0),
        }
    }

    /// Carries out the order, and leaves the answer, unless the job is being killed.
    pub fn serve<O: DeserializeOwned, T: Serialize>(&self, work: impl FnOnce(O) -> Result<T>) -> Result<T> {
        signals::watch()?;
        let answer = read(&self.folder.join(ORDER)).and_then(work);
        signals::check()?;
        let text = serde_json::to_vec(&answer).map_err(Error::failed)?;
        files::replace(&self.folder.join(format!("{}.answer", self.task)), &text, Durability::Synced)?;
        answer
    }
}
