//! Finds the files that Slurm writes for each step and node of a job: `JOB_STEP_NODE.h5`.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use super::{JobSteps, hdf5};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        notice, os,
        os::signals,
        text,
        text::{count, some_of},
    },
    formats::loaded_file::LoadedFile,
};

pub const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(200);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeFile {
    pub job: u64,
    pub step: String,
    pub node: String,
    pub place: PathBuf,
}

impl NodeFile {
    /// A node's name may have underscores of its own.
    pub fn at(place: &Path) -> Option<Self> {
        let (job, rest) = place.file_name()?.to_str()?.strip_suffix(".h5")?.split_once('_')?;
        let (step, node) = rest.split_once('_')?;
        let [step, node] = [step, node].map(|name| hdf5::plain(name.to_owned()).ok());
        Some(Self { job: job.parse().ok()?, step: step?, node: node?, place: place.to_owned() })
    }

    /// libhdf5 locks a file for as long as it writes it.
    fn is_open(&self) -> bool {
        File::open(&self.place)
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn is_readable(&self) -> bool {
        LoadedFile::at(&self.place).and_then(|file| hdf5::read_node(&file, &self.node)).is_ok()
    }
}

pub struct Search<'a> {
    /// Slurm's `ProfileHDF5Dir`, or the folder of the files themselves.
    pub folder: &'a Path,
    /// Whose folder in it has the files. With none, any may.
    pub user: Option<&'a str>,
    pub steps: &'a JobSteps,
    /// How many nodes each step must have a file of.
    pub nodes: Option<usize>,
    pub wait: Duration,
}

impl Search<'_> {
    /// The files of one job, sorted. There is at least one.
    pub fn run(&self) -> Result<Vec<NodeFile>> {
        let (began, mut has_waited) = (Instant::now(), false);
        let (files, open) = loop {
            let (open, files): (Vec<_>, Vec<_>) = self.list()?.into_iter().partition(NodeFile::is_open);
            let Some(wanted) = self.nodes else { break (files, open) };
            let is_late = began.elapsed() >= self.wait;
            let state = match self.shortage(&files, wanted) {
                // One that is still being copied may yet become whole.
                None if is_late || files.iter().all(NodeFile::is_readable) => break (files, open),
                None => "a file is not whole".to_owned(),
                Some(state) if is_late => {
                    return Err(Error::unavailable(state)
                        .old_hint("wait longer, or if the steps differ in size, name those to merge"));
                }
                Some(state) => state,
            };
            if !std::mem::replace(&mut has_waited, true) {
                notice::note(format_args!(
                    "{state}; waiting up to {}",
                    text::duration(self.wait.as_millis() as u64)
                ));
            }
            std::thread::sleep(POLL);
            signals::check()?;
        };
        for file in &open {
            notice::warn(format_args!("{} is still being written, and is left out", file.place.display()));
        }
        self.check(&files).map(|()| files)
    }

    /// Each step needs the `wanted` nodes, but for the batch script, which has one.
    fn shortage(&self, files: &[NodeFile], wanted: usize) -> Option<String> {
        let mut steps: BTreeMap<_, Vec<_>> = self.steps.steps.iter().map(|step| (step, Vec::new())).collect();
        files.iter().for_each(|file| steps.entry(&file.step).or_default().push(&file.node));
        if steps.keys().any(|step| step.parse::<u32>().is_ok()) {
            steps.retain(|step, _| step.parse::<u32>().is_ok());
        }
        let folder = self.folder.display();
        match steps.iter().find(|(_, nodes)| nodes.len() < wanted) {
            Some((step, nodes)) => Some(format!(
                "for step {step}, {folder} has the files of {} of {} ({})",
                nodes.len(),
                count(wanted, "node"),
                some_of(nodes, 8)
            )),
            None => steps.is_empty().then(|| format!("{folder} has no finished file of the job")),
        }
    }

    fn list(&self) -> Result<Vec<NodeFile>> {
        let within = |folder: &Path| -> Result<Vec<PathBuf>> {
            let entries = os::files::if_present(fs::read_dir(folder)).doing("read", folder)?;
            entries.into_iter().flatten().map(|entry| Ok(entry.doing("read", folder)?.path())).collect()
        };
        let wanted = |places: &[PathBuf]| {
            let files = places.iter().filter_map(|place| NodeFile::at(place));
            Vec::from_iter(files.filter(|file| {
                self.steps.job.is_none_or(|job| job == file.job) && self.steps.covers(&file.step)
            }))
        };
        let top = within(self.folder)?;
        let below = match self.user {
            Some(user) => within(&self.folder.join(user))?,
            // Other users' folders are closed to us.
            None => top.iter().filter_map(|folder| within(folder).ok()).flatten().collect(),
        };
        let mut files =
            Some(wanted(&below)).filter(|files| !files.is_empty()).unwrap_or_else(|| wanted(&top));
        files.sort();
        Ok(files)
    }

    fn check(&self, files: &[NodeFile]) -> Result<()> {
        let absent = self.steps.steps.iter().find(|&step| files.iter().all(|file| file.step != *step));
        if files.is_empty() || absent.is_some() {
            let job = self.steps.job.map_or("any job".to_owned(), |job| format!("job {job}"));
            let step = absent.map(|step| format!("step {step} of ")).unwrap_or_default();
            let below = self.user.map_or("a user's folder in it".to_owned(), |user| {
                self.folder.join(user).display().to_string()
            });
            return Err(Error::bad_input(format!(
                "there are no files of {step}{job} in {}, nor in {below}",
                self.folder.display()
            ))
            .old_hint(
                "check the folder and the user; a merge removes the files unless it is told to save them",
            ));
        }
        for pair in files.windows(2) {
            let [one, other] = [&pair[0], &pair[1]].map(|file| file.place.display());
            if pair[0].job != pair[1].job {
                return Err(Error::bad_input(format!("{one} and {other} are of different jobs"))
                    .old_hint("name the job"));
            }
            if (&pair[0].step, &pair[0].node) == (&pair[1].step, &pair[1].node) {
                return Err(Error::bad_input(format!("{one} and {other} are of one step and node"))
                    .old_hint("name the user, or remove one"));
            }
        }
        Ok(())
    }
}

/// The `ProfileHDF5Dir` of this host's Slurm, if it has one.
pub fn configured_folder() -> Option<PathBuf> {
    let named = os::variable("SLURM_CONF").map(PathBuf::from);
    let confs = named.into_iter().chain(
        ["/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf"]
            .map(PathBuf::from),
    );
    let text = confs
        .into_iter()
        .find_map(|conf| fs::read_to_string(conf.with_file_name("acct_gather.conf")).ok())?;
    let mut settings = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
    settings
        .find(|(key, _)| key.trim().eq_ignore_ascii_case("ProfileHDF5Dir"))
        .map(|(_, folder)| folder.trim().trim_matches('"').into())
}
