//! Finds the files that Slurm writes for each step and node of a job, which are named `JOB_STEP_NODE.h5`.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use super::{JobSteps, hdf5};
use crate::{
    base::{
        error::{Doing as _, ErrorKind, Fact, Result},
        notice,
        os::{self, files::if_present, signals},
        text::{self, count, some_of},
    },
    formats::loaded_file::LoadedFile,
};

/// A search for a number of nodes waits this long for them, unless the user says otherwise.
pub const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const USUAL_SLURM_CONFS: [&str; 3] =
    ["/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf"];

/// Why the files that a search found cannot be merged.
#[derive(Debug, thiserror::Error)]
pub enum NodeSearchError {
    #[error(
        "for step {step}, {} has the files of {} of {} ({})",
        folder.display(),
        nodes.len(),
        count(*wanted, "node"),
        some_of(nodes, 8)
    )]
    TooFewNodes { folder: PathBuf, step: String, nodes: Vec<String>, wanted: usize },
    #[error("{} has no finished file of the job", folder.display())]
    NoneFinished { folder: PathBuf },
    #[error(
        "there are no files of {} in {}, nor in {}",
        what_was_sought(*job, step.as_deref()),
        folder.display(),
        users_folder(folder, user.as_deref())
    )]
    NoFiles { folder: PathBuf, user: Option<String>, job: Option<u64>, step: Option<String> },
    #[error("{} and {} are of different jobs", one.display(), other.display())]
    SeveralJobs { one: PathBuf, other: PathBuf },
    #[error("{} and {} are of one step and node", one.display(), other.display())]
    NodeTwice { one: PathBuf, other: PathBuf },
}

impl Fact for NodeSearchError {
    fn kind(&self) -> ErrorKind {
        match self {
            // These files may yet come.
            Self::TooFewNodes { .. } | Self::NoneFinished { .. } => ErrorKind::Unavailable,
            Self::NoFiles { .. } | Self::SeveralJobs { .. } | Self::NodeTwice { .. } => ErrorKind::BadInput,
        }
    }
}

fn what_was_sought(job: Option<u64>, step: Option<&str>) -> String {
    let job = match job {
        Some(job) => format!("job {job}"),
        None => "any job".to_owned(),
    };
    match step {
        Some(step) => format!("step {step} of {job}"),
        None => job,
    }
}

fn users_folder(folder: &Path, user: Option<&str>) -> String {
    match user {
        Some(user) => folder.join(user).display().to_string(),
        None => "a user's folder in it".to_owned(),
    }
}

/// The file of one step on one node. Files are ordered by job, step and node.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeFile {
    pub job: u64,
    pub step: String,
    pub node: String,
    pub place: PathBuf,
}

impl NodeFile {
    /// Reads the name of the file at `place`. Returns `None` if it is not named as Slurm names its files.
    pub fn at(place: &Path) -> Option<Self> {
        let stem = place.file_name()?.to_str()?.strip_suffix(".h5")?;
        let (job, rest) = stem.split_once('_')?;
        // A node's name may have underscores of its own, so it gets all that is left.
        let (step, node) = rest.split_once('_')?;
        if !hdf5::is_plain_name(step) || !hdf5::is_plain_name(node) {
            return None;
        }
        Some(Self {
            job: job.parse().ok()?,
            step: step.to_owned(),
            node: node.to_owned(),
            place: place.to_owned(),
        })
    }

    /// Whether Slurm is still writing the file. libhdf5 locks a file for as long as it writes it.
    fn is_being_written(&self) -> bool {
        let Ok(file) = File::open(&self.place) else { return false };
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    fn is_readable(&self) -> bool {
        let Ok(file) = LoadedFile::at(&self.place) else { return false };
        hdf5::read_node(&file, &self.node).is_ok()
    }
}

/// Where to look for the files of a job, and how long to wait for them.
pub struct Search<'a> {
    /// Slurm's `ProfileHDF5Dir`, or the folder of the files themselves.
    pub folder: &'a Path,
    /// The user whose folder in `folder` has the files. With none, any user's may.
    pub user: Option<&'a str>,
    pub steps: &'a JobSteps,
    /// How many nodes each step must have a file of. With no number, the search does not wait.
    pub nodes: Option<usize>,
    pub wait: Duration,
}

/// The files of a job at one moment, each list in order.
struct NodeListing {
    finished: Vec<NodeFile>,
    being_written: Vec<NodeFile>,
}

impl Search<'_> {
    /// Returns the finished files of one job, sorted. There is at least one.
    pub fn run(&self) -> Result<Vec<NodeFile>> {
        let listing = match self.nodes {
            Some(wanted) => self.wait_for_nodes(wanted)?,
            None => self.list()?,
        };
        for file in &listing.being_written {
            notice::warn(format_args!("{} is still being written, and is left out", file.place.display()));
        }
        self.check_none_is_missing(&listing.finished)?;
        check_one_job_and_each_node_once(&listing.finished)?;
        Ok(listing.finished)
    }

    /// Lists the files again and again, until each step has those of `wanted` nodes or the time is up.
    fn wait_for_nodes(&self, wanted: usize) -> Result<NodeListing> {
        let began = Instant::now();
        let mut has_told_user = false;
        loop {
            let listing = self.list()?;
            let is_late = began.elapsed() >= self.wait;
            let reason_to_wait = if let Some(shortage) = self.shortage(&listing.finished, wanted) {
                if is_late {
                    return Err(shortage.into());
                }
                shortage.to_string()
            } else if is_late || listing.finished.iter().all(NodeFile::is_readable) {
                // If a file is still not whole when the time is up, the merge says what is wrong with it.
                return Ok(listing);
            } else {
                // A file that is still being copied has no lock, but may yet become whole.
                "a file is not whole".to_owned()
            };

            if !has_told_user {
                let wait = text::duration(self.wait.as_millis() as u64);
                notice::note(format_args!("{reason_to_wait}; waiting up to {wait}"));
                has_told_user = true;
            }
            std::thread::sleep(POLL_INTERVAL);
            signals::check()?;
        }
    }

    /// Says what is lacking, unless each step has the files of `wanted` nodes.
    fn shortage(&self, files: &[NodeFile], wanted: usize) -> Option<NodeSearchError> {
        let mut nodes_by_step = BTreeMap::<&str, Vec<String>>::new();
        // A step that the user named is awaited even if it has no file yet.
        for step in &self.steps.steps {
            nodes_by_step.insert(step, Vec::new());
        }
        for file in files {
            nodes_by_step.entry(&file.step).or_default().push(file.node.clone());
        }
        // The batch script runs on one node only, so beside steps that have numbers it is not counted.
        let is_numbered = |step: &str| step.parse::<u32>().is_ok();
        if nodes_by_step.keys().any(|step| is_numbered(step)) {
            nodes_by_step.retain(|step, _| is_numbered(step));
        }

        let folder = self.folder.to_owned();
        if nodes_by_step.is_empty() {
            return Some(NodeSearchError::NoneFinished { folder });
        }
        let (step, nodes) = nodes_by_step.into_iter().find(|(_, nodes)| nodes.len() < wanted)?;
        Some(NodeSearchError::TooFewNodes { folder, step: step.to_owned(), nodes, wanted })
    }

    /// Lists the wanted files in the user's folder or, if that has none, in the searched folder itself.
    fn list(&self) -> Result<NodeListing> {
        let top = paths_in(self.folder)?;
        let below = match self.user {
            Some(user) => paths_in(&self.folder.join(user))?,
            // Other users' folders are closed to us, and that is no error.
            None => top.iter().flat_map(|folder| paths_in(folder).unwrap_or_default()).collect(),
        };
        let mut files = self.wanted_among(&below);
        if files.is_empty() {
            files = self.wanted_among(&top);
        }
        files.sort();
        let (being_written, finished) = files.into_iter().partition(NodeFile::is_being_written);
        Ok(NodeListing { finished, being_written })
    }

    fn wanted_among(&self, places: &[PathBuf]) -> Vec<NodeFile> {
        let mut files = Vec::new();
        for place in places {
            let Some(file) = NodeFile::at(place) else { continue };
            let is_of_job = self.steps.job.is_none_or(|job| job == file.job);
            if is_of_job && self.steps.covers(&file.step) {
                files.push(file);
            }
        }
        files
    }

    /// Fails if there is no file at all, or none of a step that the user named.
    fn check_none_is_missing(&self, files: &[NodeFile]) -> Result<()> {
        let has_file = |step: &str| files.iter().any(|file| file.step == step);
        let missing_step = self.steps.steps.iter().find(|step| !has_file(step));
        if files.is_empty() || missing_step.is_some() {
            let no_files = NodeSearchError::NoFiles {
                folder: self.folder.to_owned(),
                user: self.user.map(str::to_owned),
                job: self.steps.job,
                step: missing_step.cloned(),
            };
            return Err(no_files.into());
        }
        Ok(())
    }
}

/// Lists what is in a folder. A folder that is not there yet counts as empty.
fn paths_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let Some(entries) = if_present(fs::read_dir(folder)).doing("read", folder)? else {
        return Ok(Vec::new());
    };
    let mut paths = Vec::new();
    for entry in entries {
        paths.push(entry.doing("read", folder)?.path());
    }
    Ok(paths)
}

fn check_one_job_and_each_node_once(sorted: &[NodeFile]) -> Result<(), NodeSearchError> {
    for (one, other) in sorted.iter().zip(sorted.iter().skip(1)) {
        if one.job != other.job {
            return Err(NodeSearchError::SeveralJobs { one: one.place.clone(), other: other.place.clone() });
        }
        if one.step == other.step && one.node == other.node {
            return Err(NodeSearchError::NodeTwice { one: one.place.clone(), other: other.place.clone() });
        }
    }
    Ok(())
}

/// Returns the `ProfileHDF5Dir` of this host's Slurm, if it has one.
pub fn configured_folder() -> Option<PathBuf> {
    let named = os::variable("SLURM_CONF");
    for slurm_conf in named.as_deref().into_iter().chain(USUAL_SLURM_CONFS) {
        // The setting is in a file beside `slurm.conf`. Only the first such file that can be read counts.
        if let Ok(text) = fs::read_to_string(Path::new(slurm_conf).with_file_name("acct_gather.conf")) {
            return profile_folder_in(&text);
        }
    }
    None
}

fn profile_folder_in(acct_gather_conf: &str) -> Option<PathBuf> {
    for line in acct_gather_conf.lines() {
        let before_comment = line.split('#').next().unwrap_or_default();
        if let Some((key, folder)) = before_comment.split_once('=')
            && key.trim().eq_ignore_ascii_case("ProfileHDF5Dir")
        {
            return Some(PathBuf::from(folder.trim().trim_matches('"')));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches a folder that holds empty files of these names, and returns the step and node of each found.
    fn found(names: &[&str], steps: &JobSteps, nodes: Option<usize>) -> Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            crate::base::os::files::save(&folder.path().join(name), b"").unwrap();
        }
        let files = Search { folder: folder.path(), user: None, steps, nodes, wait: Duration::ZERO }.run()?;
        Ok(files.iter().map(|file| format!("{} {}", file.step, file.node)).collect())
    }

    #[test]
    fn only_files_of_the_job_are_found_and_a_users_folder_comes_first() {
        let names = ["ann/42_0_gpu_1.h5", "ann/43_0_a.h5", "ann/job_42.h5", "42_1_b.h5"];
        assert_eq!(found(&names, &"42".parse().unwrap(), None).unwrap(), ["0 gpu_1"]);
        let error = found(&names, &JobSteps::default(), None).unwrap_err();
        assert!(matches!(error.fact(), Some(NodeSearchError::SeveralJobs { .. })));
    }

    #[test]
    fn each_step_but_the_batch_script_needs_all_its_nodes() {
        let names = ["42_0_a.h5", "42_0_b.h5", "42_batch_a.h5"];
        assert_eq!(found(&names, &JobSteps::default(), Some(2)).unwrap().len(), 3);
        let error = found(&names, &JobSteps::default(), Some(3)).unwrap_err();
        assert!(error.to_string().ends_with("has the files of 2 of 3 nodes (a, b)"));
    }

    #[test]
    fn a_setting_in_a_comment_does_not_count() {
        let conf = "#ProfileHDF5Dir=/old\nprofilehdf5dir = \"/new\" # moved\n";
        assert_eq!(profile_folder_in(conf).unwrap(), Path::new("/new"));
        assert_eq!(profile_folder_in("ProfileHDF5Default=Task"), None);
    }
}
