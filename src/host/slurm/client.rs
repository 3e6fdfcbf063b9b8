//! Slurm's own commands.

use std::{
    io::ErrorKind,
    os::unix::process::CommandExt as _,
    path::Path,
    process::{Command, Stdio},
};

use super::{State, batch};
use crate::base::error::{Doing as _, Error, Result};

/// One task of a batch, as Slurm has it.
#[derive(Debug, PartialEq)]
pub struct Task {
    pub name: String,
    pub batch_id: u64,
    /// Absent for a lone job, and for a range of tasks that have not begun.
    pub index: Option<usize>,
    pub state: State,
    /// Its nodes, or why it waits.
    pub detail: String,
}

pub fn version() -> Result<String> {
    let config = config()?;
    let field = |name| crate::base::os::field(&config, name).unwrap_or("unknown");
    Ok(format!("{}, cluster {}", field("SLURM_VERSION"), field("ClusterName")))
}

pub fn config() -> Result<String> {
    let is_set_up =
        ["SLURM_CONF", "SLURM_CONF_SERVER"].into_iter().any(|name| crate::base::os::variable(name).is_some());
    let hint = if is_set_up {
        "check that its controller is up"
    } else {
        "use a login node of the cluster, or set SLURM_CONF"
    };
    output(command("scontrol").args(["show", "config"])).map_err(|error| error.old_hint(hint))
}

/// Gives the id of the job, which runs this command line with a ticket for `folder`.
pub fn submit(options: &[String], folder: &Path) -> Result<u64> {
    let program = std::env::current_exe().doing("find", "stagelog")?;
    let mut sbatch = command("sbatch");
    sbatch.args(["--parsable", "--no-requeue", "--export=ALL", "--output=/dev/null"]).args(options);
    sbatch.args([&folder.join(batch::SCRIPT), folder, &program]).args(std::env::args_os().skip(1));
    let said = output(&mut sbatch)
        .map_err(|error| error.old_hint("change the stage's `slurm`, or override it with --sbatch"))?;
    let id = said.lines().last().and_then(|line| line.split(';').next()?.parse().ok());
    id.ok_or_else(|| Error::unavailable(format!("sbatch gave no job's id: {}", said.trim())))
}

pub fn cancel(ids: impl Iterator<Item = u64>) -> Result<()> {
    let ids: Vec<_> = ids.map(|id| id.to_string()).collect();
    (!ids.is_empty()).then(|| output(command("scancel").arg("--quiet").args(ids))).transpose().map(drop)
}

/// This user's tasks with these names. The controller forgets one soon after its end; a database may not.
pub fn tasks(names: &[&str]) -> Result<Vec<Task>> {
    let format = "--format=%j|%i|%T|%R";
    let queue =
        output(command("squeue").args(["--me", "--all", "--array", "--states=all", "--noheader", format]))?;
    let mut tasks: Vec<_> =
        queue.lines().filter_map(parse).filter(|task| names.contains(&&*task.name)).collect();
    let lacking: Vec<_> =
        names.iter().copied().filter(|name| tasks.iter().all(|task| task.name != *name)).collect();
    if !lacking.is_empty() {
        let mut sacct = command("sacct");
        sacct.args(["--allocations", "--noheader", "--parsable2", "--format=JobName,JobID,State,NodeList"]);
        sacct.args([
            format!("--uid={}", rustix::process::getuid().as_raw()),
            format!("--name={}", lacking.join(",")),
        ]);
        tasks.extend(
            output(sacct.arg("--starttime=now-90days")).unwrap_or_default().lines().filter_map(parse),
        );
    }
    Ok(tasks)
}

fn parse(line: &str) -> Option<Task> {
    let [name, id, state, detail] = line.split('|').collect::<Vec<_>>()[..] else { return None };
    let (id, index) = id.split_once('_').unwrap_or((id, ""));
    Some(Task {
        name: name.to_owned(),
        batch_id: id.parse().ok()?,
        index: index.parse().ok(),
        state: State::named(state.split(' ').next()?),
        detail: detail.trim_matches(['(', ')']).to_owned(),
    })
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    // A user's filters would hide jobs, and what a job around us was given is not for the new ones.
    let is_foreign = |name: &str| {
        ["SQUEUE_", "SCANCEL_", "SLURM_ARRAY_", "SLURM_STEP", "SLURM_MEM_"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_foreign(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    // Ctrl-C must not cut it off between a submission and its id.
    command.process_group(0).stdin(Stdio::null());
    command
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(Error::unavailable(format!("{program} is not on the PATH")))
        }
        Ok(ended) if !ended.status.success() => {
            let said = String::from_utf8_lossy(&ended.stderr);
            let last = said
                .lines()
                .rfind(|line| !line.starts_with("Try "))
                .unwrap_or_default()
                .rsplit("error: ")
                .next()
                .unwrap_or_default();
            Err(Error::unavailable(format!("{program} failed: {last}")))
        }
        ended => Ok(String::from_utf8_lossy(&ended.doing("start", program)?.stdout).into_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::slurm::JobFailure;

    #[test]
    fn the_lines_of_squeue_and_sacct_are_read() {
        let read = |line| parse(line).map(|task| (task.batch_id, task.index, task.state));
        assert_eq!(read("a.1|7_3|RUNNING|n1"), Some((7, Some(3), State::Running)));
        assert_eq!(read("a.1|7|PENDING|(Dependency)"), Some((7, None, State::Pending)));
        assert_eq!(
            read("a.1|7_[4-9%2]|CANCELLED by 0|None assigned"),
            Some((7, None, State::Cut(JobFailure::Cancelled)))
        );
        assert_eq!(read("a.1|7|TIMEOUT|n1"), Some((7, None, State::Cut(JobFailure::TimedOut))));
        assert_eq!(read("someone's|name|7|RUNNING|n1"), None);
    }
}
