//! Runs Slurm's own commands, and reads what they print.

use std::{
    io,
    os::unix::process::CommandExt as _,
    path::Path,
    process::{Command, Stdio},
};

use super::{SlurmError, SlurmJobState, folder};
use crate::base::{
    error::{Doing as _, Result},
    os,
};

/// Slurm's commands do not get the variables whose names start with these. A user's filters would hide jobs, and
/// what a job around us was given is not meant for the new ones.
const WITHHELD_VARIABLES: [&str; 5] = ["SQUEUE_", "SCANCEL_", "SLURM_ARRAY_", "SLURM_STEP", "SLURM_MEM_"];

/// The state of a cluster's own copy of a job that another cluster of its federation has taken.
const REVOKED: &str = "REVOKED";

/// Where a job has gone.
#[derive(Debug, PartialEq)]
pub struct SlurmReceipt {
    pub job_id: u64,
    /// The cluster that `sbatch` named. Only that one knows the job, and on ours its id may be another job's.
    pub cluster: Option<String>,
}

/// One task of a submission, as Slurm has it.
#[derive(Debug, PartialEq)]
pub struct SlurmTask {
    pub name: String,
    /// The id of the job, or of the whole array.
    pub job_id: u64,
    /// The index in the array. A lone job has none, nor does a range of tasks that have not begun.
    pub index: Option<usize>,
    pub state: SlurmJobState,
    /// The task's nodes, or why it waits.
    pub detail: String,
}

/// Returns Slurm's version and the cluster's name, for people.
pub fn version() -> Result<String> {
    let config = config()?;
    let field = |name| os::field(&config, name).unwrap_or("unknown");
    Ok(format!("{}, cluster {}", field("SLURM_VERSION"), field("ClusterName")))
}

/// Asks the controller for the cluster's configuration.
pub fn config() -> Result<String> {
    output(command("scontrol").args(["show", "config"])).map_err(|source| {
        let is_configured =
            os::variable("SLURM_CONF").is_some() || os::variable("SLURM_CONF_SERVER").is_some();
        SlurmError::NoController { source, is_configured }.into()
    })
}

/// Submits a job that runs this process's command line with a ticket for `folder`.
pub fn submit(options: &[String], folder: &Path) -> Result<SlurmReceipt> {
    let program = std::env::current_exe().doing("find", "stagelog")?;
    let mut sbatch = command("sbatch");
    sbatch.args(["--parsable", "--no-requeue", "--export=ALL", "--output=/dev/null"]).args(options);
    sbatch.arg(folder.join(folder::SCRIPT)).arg(folder).arg(program).args(std::env::args_os().skip(1));
    let printed = output(&mut sbatch).map_err(|source| SlurmError::NotSubmitted { source })?;
    match parse_receipt(&printed) {
        Some(receipt) => Ok(receipt),
        None => Err(SlurmError::NoJobId { printed }.into()),
    }
}

/// Reads `ID` or `ID;CLUSTER`. A site's own wrapper around sbatch may print other lines first.
fn parse_receipt(printed: &str) -> Option<SlurmReceipt> {
    let last_line = printed.lines().last()?.trim();
    let (id, cluster) = last_line.split_once(';').unwrap_or((last_line, ""));
    let cluster = if cluster.is_empty() { None } else { Some(cluster.to_owned()) };
    Some(SlurmReceipt { job_id: id.parse().ok()?, cluster })
}

pub fn cancel(job_ids: &[u64], cluster: Option<&str>) -> Result<()> {
    let mut scancel = command("scancel");
    scancel.arg("--quiet").args(cluster.map(|name| format!("--clusters={name}")));
    output(scancel.args(job_ids.iter().map(u64::to_string)))?;
    Ok(())
}

/// Returns this user's tasks that have these names, on the named cluster or else on ours and in its federation.
pub fn tasks(names: &[&str], cluster: Option<&str>) -> Result<Vec<SlurmTask>> {
    // Outside a federation, `--federation` changes nothing.
    let scope = cluster.map_or("--federation".to_owned(), |name| format!("--clusters={name}"));
    let mut tasks = queued_tasks(&scope)?;
    tasks.retain(|task| names.contains(&task.name.as_str()));

    // The controller forgets a job soon after its end. The accounting database, if there is one, does not.
    let mut forgotten = names.to_vec();
    forgotten.retain(|name| !tasks.iter().any(|task| task.name == *name));
    if !forgotten.is_empty() {
        tasks.extend(accounted_tasks(&forgotten, &scope).unwrap_or_default());
    }
    Ok(tasks)
}

fn queued_tasks(scope: &str) -> Result<Vec<SlurmTask>> {
    let mut squeue = command("squeue");
    squeue.args(["--me", "--all", "--array", "--states=all", "--noheader", "--format=%j|%i|%T|%R", scope]);
    let table = output(&mut squeue)?;
    let mut tasks: Vec<SlurmTask> =
        table.lines().filter(|line| !is_revoked(line)).filter_map(parse).collect();
    // A revoked copy says only that the job is somewhere else. It counts as running, unless that place has answered.
    for copy in table.lines().filter(|line| is_revoked(line)).filter_map(parse) {
        if !tasks.iter().any(|task| task.name == copy.name && task.index == copy.index) {
            tasks.push(copy);
        }
    }
    Ok(tasks)
}

fn accounted_tasks(names: &[&str], scope: &str) -> Result<Vec<SlurmTask>> {
    let mut sacct = command("sacct");
    sacct
        .args(["--allocations", "--noheader", "--parsable2", "--format=JobName,JobID,State,NodeList", scope])
        .arg(format!("--uid={}", rustix::process::getuid().as_raw()))
        .arg(format!("--name={}", names.join(",")))
        .arg("--starttime=now-90days");
    // Here a revoked copy stays for ever, so it must not be waited for.
    Ok(output(&mut sacct)?.lines().filter(|line| !is_revoked(line)).filter_map(parse).collect())
}

fn is_revoked(line: &str) -> bool {
    line.split('|').nth(2) == Some(REVOKED)
}

/// Reads `NAME|ID|STATE|DETAIL`, in which the id of a task of an array is `JOB_INDEX`.
fn parse(line: &str) -> Option<SlurmTask> {
    let columns: Vec<_> = line.split('|').collect();
    let [name, id, state, detail] = columns[..] else { return None };
    let (job_id, index) = id.split_once('_').unwrap_or((id, ""));
    // More words may follow the state, as in `CANCELLED by 0`.
    let state = state.split(' ').next()?;
    Some(SlurmTask {
        name: name.to_owned(),
        job_id: job_id.parse().ok()?,
        index: index.parse().ok(),
        state: SlurmJobState::named(state),
        detail: detail.trim_matches(['(', ')']).to_owned(),
    })
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if WITHHELD_VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    // In a group of its own, the program does not get Ctrl-C, which could come between a submission and its id.
    command.process_group(0).stdin(Stdio::null());
    command
}

/// Runs a command, and returns its stdout.
fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let ended = match command.output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(SlurmError::NotInstalled { program }.into());
        }
        ended => ended.doing("start", &program)?,
    };
    if !ended.status.success() {
        let complaint = last_complaint(&String::from_utf8_lossy(&ended.stderr)).to_owned();
        return Err(SlurmError::CommandFailed { program, complaint }.into());
    }
    Ok(String::from_utf8_lossy(&ended.stdout).into_owned())
}

/// Picks the reason out of a command's stderr, without the `sbatch: error: ` before it or the advice after it.
fn last_complaint(stderr: &str) -> &str {
    let line = stderr.lines().rfind(|line| !line.starts_with("Try ")).unwrap_or_default();
    match line.rsplit_once("error: ") {
        Some((_, reason)) => reason,
        None => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::slurm::JobFailure;

    #[test]
    fn the_lines_of_squeue_and_sacct_are_read() {
        let read = |line| parse(line).map(|task| (task.job_id, task.index, task.state));
        assert_eq!(read("a.1|7_3|RUNNING|n1"), Some((7, Some(3), SlurmJobState::Running)));
        assert_eq!(read("a.1|7|PENDING|(Dependency)"), Some((7, None, SlurmJobState::Pending)));
        assert_eq!(
            read("a.1|7_[4-9%2]|CANCELLED by 0|None assigned"),
            Some((7, None, SlurmJobState::CutShort(JobFailure::Cancelled)))
        );
        assert_eq!(read("a.1|7|TIMEOUT|n1"), Some((7, None, SlurmJobState::CutShort(JobFailure::TimedOut))));
        assert_eq!(read("someone's|name|7|RUNNING|n1"), None);
    }

    #[test]
    fn a_jobs_id_is_on_the_last_line() {
        let far = SlurmReceipt { job_id: 42, cluster: Some("far".to_owned()) };
        assert_eq!(parse_receipt("welcome\n42;far\n"), Some(far));
        assert_eq!(parse_receipt("42\n"), Some(SlurmReceipt { job_id: 42, cluster: None }));
        assert_eq!(parse_receipt("42\nqueued\n"), None);
    }

    #[test]
    fn a_complaint_is_the_last_reason_given() {
        let stderr = "sbatch: error: first\nsbatch: error: no such partition\nTry sbatch --help\n";
        assert_eq!(last_complaint(stderr), "no such partition");
    }
}
