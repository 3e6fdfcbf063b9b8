//! Has Slurm run this very command line again on its nodes, once for each piece of the work.
//!
//! A **batch** is one job or one array, and a folder that the nodes share with us. The folder holds the order, and
//! gets a log and an answer from each task.
//!
//! Invariant: an answer does not count if Slurm says that its job was cut short. A job that is being killed may
//! see its command die first, and take that for a result. Once Slurm has forgotten a job, its own word is all there is.
//!
//! Invariant: a batch is taken up again only if Slurm knows its random name as one of this user's. Nothing that
//! merely lies in a project can pose as an answer.

mod batch;
mod client;
mod request;
mod state;

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use ledger_schema::Digest;
use serde::Serialize;

pub use self::{
    batch::{Submission, Ticket},
    client::version,
    request::Request,
    state::{JobFailure, Report, State},
};
use crate::base::{
    error::{Doing as _, Error, Result},
    notice, os,
    os::{files, signals},
};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The controller serves a whole cluster, so a long job is asked about rarely.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Cluster {
    folder: PathBuf,
    /// The user's own options for sbatch, which override ours.
    options: Vec<String>,
    /// Where it gathers profiles, if it does.
    pub profiles: Option<PathBuf>,
}

impl Cluster {
    /// `project` must be on a file system that the nodes share.
    pub fn connect(project: &Path, options: &[String]) -> Result<Self> {
        let config = client::config()?;
        let gathers =
            os::field(&config, "AcctGatherProfileType").is_some_and(|plugin| plugin.ends_with("hdf5"));
        let profiles = os::field(&config, "ProfileHDF5Dir").filter(|_| gathers).map(PathBuf::from);
        let folder = project.join(format!("{}-jobs", files::OWN_PREFIX));
        files::create_folder(&folder)?;
        fs::write(folder.join(".gitignore"), "*\n").doing("write in", &folder)?;
        Ok(Self { folder, options: options.to_vec(), profiles })
    }

    /// The batch that an earlier command left for `subject`, if Slurm still knows it.
    pub fn resume(&self, subject: &str) -> Result<Option<Submission>> {
        let folder = self.folder_of(subject);
        let Some(name) =
            files::if_present(fs::read_to_string(folder.join(batch::NAME))).doing("read", &folder)?
        else {
            return Ok(None);
        };
        let lock = lock(&folder)?;
        let known = client::tasks(&[&name])?;
        Ok(known.first().map(|task| task.batch_id).map(|id| {
            let mut batch = Submission::new(folder, name, id, lock);
            batch.update(&known);
            batch
        }))
    }

    /// `subject` says what it is for, to a later command, and `label` to people.
    pub fn submit(
        &self,
        subject: &str,
        label: &str,
        order: &impl Serialize,
        request: &Request,
    ) -> Result<Submission> {
        signals::check()?;
        let folder = self.folder_of(subject);
        let _earlier = folder.is_dir().then(|| lock(&folder)).transpose()?;
        files::remove(&folder);
        files::create_folder(&folder)?;
        let lock = lock(&folder)?;
        let label: String =
            label.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c)).take(40).collect();
        let name = format!("{label}.{:.12}", Digest::of(os::random::<16>()));
        // Were we killed during sbatch, the name would still find the job.
        batch::prepare(&folder, &name, order)?;
        let options = [request.options(), self.options.clone(), vec![format!("--job-name={name}")]].concat();
        let id = client::submit(&options, &folder).inspect_err(|_| files::remove(&folder))?;
        Ok(Submission::new(folder, name, id, lock))
    }

    fn folder_of(&self, subject: &str) -> PathBuf {
        self.folder.join(format!("{:.16}", Digest::of(subject)))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if fs::read_dir(&self.folder).is_ok_and(|entries| entries.count() == 1) {
            files::remove(&self.folder);
        }
    }
}

/// Paces the questions to Slurm, and turns a signal into what it means for the jobs.
#[derive(Default)]
pub struct Watch {
    rounds: u32,
    has_cancelled: bool,
    is_cut_off: bool,
}

impl Watch {
    /// Waits a while, and brings the batches' states up to date. Ctrl-C cancels them. Any other signal, as from a
    /// lost terminal, leaves them running and is an error.
    pub fn next<'a>(&mut self, batches: impl Iterator<Item = &'a mut Submission>) -> Result<()> {
        let mut batches: Vec<_> = batches.collect();
        let (since, pause) =
            (Instant::now(), (FIRST_PAUSE + FIRST_PAUSE * self.rounds / 8).min(LONGEST_PAUSE));
        while since.elapsed() < pause && (self.has_cancelled || signals::stopped_by().is_none()) {
            std::thread::sleep(Duration::from_millis(25));
        }
        self.rounds += 1;
        match signals::stopped_by() {
            Some(libc::SIGINT) if !self.has_cancelled => {
                client::cancel(batches.iter().map(|batch| batch.id))?;
                notice::note("cancelled the jobs; waiting for them to end");
                (self.has_cancelled, self.rounds) = (true, 0);
            }
            Some(libc::SIGINT) | None => {}
            Some(_) => {
                return signals::check()
                    .map_err(|stop| stop.old_hint("the jobs go on; the same command picks them up"));
            }
        }
        match client::tasks(&Vec::from_iter(batches.iter().map(|batch| batch.name.as_str()))) {
            Ok(tasks) => {
                batches.iter_mut().for_each(|batch| batch.update(&tasks));
                self.is_cut_off = false;
            }
            Err(error) if self.has_cancelled => return Err(error),
            Err(error) if !std::mem::replace(&mut self.is_cut_off, true) => {
                notice::note(format_args!("waiting for Slurm: {error}"));
            }
            Err(_) => {}
        }
        Ok(())
    }
}

/// Two commands must not collect one batch. A file system with no locks cannot tell.
fn lock(folder: &Path) -> Result<File> {
    let file =
        File::options().append(true).create(true).open(folder.join("lock")).doing("write in", folder)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::unavailable("another stagelog is watching these jobs")
            .old_hint("wait for it, or end it first")),
        _ => Ok(file),
    }
}
