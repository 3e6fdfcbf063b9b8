//! The folder through which a command's processes talk to stagelog. `python/stagelog/_channel.py` is the other end.
//!
//! | File | Who writes it | What it has |
//! |---|---|---|
//! | `order.json`, `python/` | stagelog | The [`HookOrder`], and the hook itself. |
//! | `rank-R.start/` | stagelog | The state to start from. |
//! | `stop` | stagelog | Nothing. Each process exits at its next step. |
//! | `rank-R.jsonl` | the hook | The rank's reports, one to a line. |
//! | `rank-R.state-N/`, `rank-R.operators` | the hook | What a report has announced. |
//! | `rank-R.count` | the hook | How many steps the rank had taken when its latest process ended. |
//! | `unordered` | the hook | Nothing. Two processes of one rank have taken steps at once. |
//! | `exact.jsonl` | the hook | Where exact arithmetic has computed, and what it has refused. |
//! | `notes.jsonl` | the program | Its notes and metrics. |
//!
//! Invariant: no link in a channel is followed. The command may be a stranger's, in a container.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufRead as _, BufReader, Read as _, Seek as _, SeekFrom},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use ledger_schema::body::{KeptState, Output, Spec, StatePlace};
use serde::{Deserialize, Serialize};

use super::{SeenStep, StepError, StepNames, chunk::StepDigests, package, unhooked};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files,
    },
    host::{environment::gpu::Device, runners::ChannelPlace},
    stage::{ExactPlacement, Workspace},
    store::objects::Objects,
};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// To import torch takes longer than this, so no process that has it is missed.
const SEARCH_PROCESSES_EVERY: Duration = Duration::from_millis(300);
/// The names of a very large model's tensors fill a line of a megabyte.
const LONGEST_LINE_BYTES: u64 = 64 << 20;

/// What the hook is to do.
#[derive(Serialize)]
pub struct HookOrder {
    pub every: u64,
    deterministic: bool,
    /// Without this, the hook only seeds, and `stagelog.steps` is a plain range.
    pub takes_digests: bool,
    pub keeps_states: bool,
    /// The loop also keeps the state in which it begins, before it loads any other.
    pub keeps_first_state: bool,
    /// The step whose operators are listed.
    pub operators_of: Option<u64>,
    /// The loop goes on from the state before this step, which [`Channel::supply_start`] has put in place.
    pub start_at: Option<u64>,
    /// The process exits once it has kept the state before this step.
    pub stop_at_state: Option<u64>,
    /// The process exits after this step.
    pub stop_after: Option<u64>,
    /// Where the command finds each of the stage's outputs.
    outputs: Vec<PathBuf>,
    exact: Option<ExactOrder>,
}

/// The arithmetic under which the hook is to run torch.
#[derive(Serialize)]
struct ExactOrder {
    version: u32,
    /// Without this, the program's own devices are used.
    placement: Option<PlacementOrder>,
}

#[derive(Serialize)]
struct PlacementOrder {
    sees_gpu: bool,
    /// The name that the command has for the device.
    computes_on: &'static str,
    stands_in: bool,
}

impl From<ExactPlacement> for PlacementOrder {
    fn from(placement: ExactPlacement) -> Self {
        let computes_on = match placement.device {
            Device::Cpu => "cpu",
            // A command that is placed on a card sees only that one.
            Device::Cuda(_) => "cuda:0",
        };
        Self { sees_gpu: placement.sees_gpu, computes_on, stands_in: placement.stands_in }
    }
}

impl HookOrder {
    /// Returns the order that a spec calls for, or `None` if it needs no hook. If its steps are watched, the order is
    /// to take the digests of all of them, and to list the operators of the first.
    pub fn of(
        spec: &Spec,
        placement: Option<ExactPlacement>,
        workspace: &Workspace,
        is_in_container: bool,
    ) -> Option<Self> {
        let deterministic = match (&spec.steps, &spec.exact) {
            (Some(watch), _) => watch.deterministic,
            (None, Some(exact)) => exact.deterministic,
            (None, None) => return None,
        };
        let placement = placement.map(PlacementOrder::from);
        let place_of = |output: &Output| {
            if is_in_container {
                workspace.absolute(&output.path).as_str().into()
            } else {
                workspace.locate(&output.path)
            }
        };
        Some(Self {
            every: spec.steps.as_ref().map_or(1, |watch| watch.every.max(1)),
            deterministic,
            takes_digests: spec.steps.is_some(),
            keeps_states: false,
            keeps_first_state: false,
            operators_of: if spec.steps.is_some() { Some(0) } else { None },
            start_at: None,
            stop_at_state: None,
            stop_after: None,
            outputs: spec.outputs.iter().map(place_of).collect(),
            exact: spec.exact.as_ref().map(|exact| ExactOrder { version: exact.version, placement }),
        })
    }
}

/// One line of a rank's reports.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ReportLine {
    Facts(BTreeMap<String, String>),
    Names(StepNames),
    Step(StepDigests),
    Operators {},
    Kept { step: u64, place: StatePlace },
}

pub enum HookReport {
    Facts(BTreeMap<String, String>),
    Step(SeenStep),
    /// The JSON list of the operators of the step that was ordered.
    Operators(Vec<u8>),
    Kept {
        step: u64,
        place: StatePlace,
        files: StateFiles,
    },
}

/// The folder of a state that the hook has kept. It is removed when this is dropped.
pub struct StateFiles(PathBuf);

impl StateFiles {
    const VALUES: &str = "state.safetensors";
    const OUTPUTS: &str = "outputs";

    pub fn values(&self) -> Result<PathBuf> {
        self.without_link(self.0.join(Self::VALUES))
    }

    /// Returns where the copy of the stage's output at `position` is, or would be.
    pub fn output(&self, position: usize) -> Result<PathBuf> {
        self.without_link(self.0.join(Self::OUTPUTS).join(position.to_string()))
    }

    fn without_link(&self, place: PathBuf) -> Result<PathBuf> {
        match files::link_at_or_above(files::parent(&self.0), &place) {
            Some(link) => Err(bad_report(&link, "it is a link")),
            None => Ok(place),
        }
    }
}

impl Drop for StateFiles {
    fn drop(&mut self) {
        files::remove(&self.0);
    }
}

pub struct Channel {
    place: ChannelPlace,
    /// How much of each file of lines has been read, by its name.
    read_bytes: BTreeMap<String, u64>,
    /// The names that each rank has reported last.
    names: BTreeMap<u32, Arc<StepNames>>,
    is_exact: bool,
    /// The command line of a process that has got round exact arithmetic.
    pub(super) unhooked: Option<String>,
}

impl Channel {
    /// Opens a channel in an empty folder. With no order, it takes only notes.
    pub fn open(folder: &Path, order: Option<&HookOrder>) -> Result<Self> {
        let folder = std::path::absolute(folder).doing("find", folder)?;
        let place = ChannelPlace { folder, has_hook: order.is_some() };
        if let Some(order) = order {
            package::unpack(&place.folder.join(ChannelPlace::HOOK_FOLDER))?;
            let file = place.folder.join("order.json");
            fs::write(&file, serde_json::to_vec(order).doing("write", &file)?).doing("write", &file)?;
        }
        let is_exact = order.is_some_and(|order| order.exact.is_some());
        Ok(Self { place, read_bytes: BTreeMap::new(), names: BTreeMap::new(), is_exact, unhooked: None })
    }

    pub fn place(&self) -> ChannelPlace {
        self.place.clone()
    }

    fn file_of(&self, rank: u32, ending: &str) -> PathBuf {
        self.place.folder.join(format!("rank-{rank}.{ending}"))
    }

    /// Puts a state where a rank will load it, with what it has of those `outputs` that `is_wanted` accepts.
    pub fn supply_start(
        &self,
        rank: u32,
        state: &KeptState,
        outputs: &[Output],
        is_wanted: impl Fn(&Output) -> bool,
        objects: &Objects,
    ) -> Result<()> {
        let about_state = |error: Error| error.at(format_args!("the state before step {}", state.step));
        let folder = self.file_of(rank, "start");
        files::create_folder(&folder.join(StateFiles::OUTPUTS))?;
        objects.copy_out(&state.values, &folder.join(StateFiles::VALUES)).map_err(about_state)?;
        for (position, output) in outputs.iter().enumerate() {
            if is_wanted(output)
                && let Some(kept) = state.outputs.iter().find(|kept| kept.path == output.path)
            {
                let place = folder.join(StateFiles::OUTPUTS).join(position.to_string());
                objects.check_out(kept, &place).map_err(about_state)?;
            }
        }
        Ok(())
    }

    /// Does `work`, and meanwhile gives this channel to `look` ten times a second, on another thread.
    pub fn while_looking<T>(
        &mut self,
        work: impl FnOnce() -> T,
        mut look: impl FnMut(&mut Self) + Send,
    ) -> T {
        let (working, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut latest_search = Instant::now();
                while ended.recv_timeout(LOOK_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if self.is_exact
                        && self.unhooked.is_none()
                        && latest_search.elapsed() >= SEARCH_PROCESSES_EVERY
                    {
                        self.unhooked = unhooked::torch_without_hook(&self.place.folder);
                        latest_search = Instant::now();
                    }
                    look(self);
                }
            });
            let result = work();
            drop(working);
            result
        })
    }

    pub fn tell_to_stop(&self) {
        // If this fails, the command only runs to its end. `create_new` follows no link.
        let _ = File::create_new(self.place.folder.join("stop"));
    }

    pub fn is_unordered(&self) -> bool {
        files::occupied(&self.place.folder.join("unordered"))
    }

    /// Returns the ranks that have begun to report.
    pub fn ranks(&self) -> Vec<u32> {
        let mut ranks = Vec::new();
        for file in files::entries_of(&self.place.folder) {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            if let Some(number) = name.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".jsonl")) {
                ranks.extend(number.parse::<u32>());
            }
        }
        ranks.sort_unstable();
        ranks
    }

    /// Returns how many steps a rank had taken when its latest process ended. A process that was killed does not say.
    pub fn count(&self, rank: u32) -> Option<u64> {
        let digits = read_whole(&self.file_of(rank, "count")).ok()?;
        str::from_utf8(&digits).ok()?.parse().ok()
    }

    /// Returns what a rank has reported since the last call.
    pub fn new_reports(&mut self, rank: u32) -> Result<Vec<HookReport>> {
        let name = format!("rank-{rank}.jsonl");
        let mut reports = Vec::new();
        for line in self.new_lines(&name)? {
            match serde_json::from_slice(&line).map_err(|error| bad_report(name.as_ref(), error))? {
                ReportLine::Names(names) => {
                    self.names.insert(rank, Arc::new(names));
                }
                ReportLine::Step(digests) => {
                    let names = self.names.get(&rank).cloned().unwrap_or_default();
                    reports.push(HookReport::Step(SeenStep { digests, names }));
                }
                ReportLine::Facts(facts) => reports.push(HookReport::Facts(facts)),
                ReportLine::Operators {} => {
                    reports.push(HookReport::Operators(read_whole(&self.file_of(rank, "operators"))?));
                }
                ReportLine::Kept { step, place } => {
                    let files = StateFiles(self.file_of(rank, &format!("state-{step}")));
                    reports.push(HookReport::Kept { step, place, files });
                }
            }
        }
        Ok(reports)
    }

    /// Returns the whole lines that a file has gained since the last call. An absent file has none.
    pub(super) fn new_lines(&mut self, name: &str) -> Result<Vec<Vec<u8>>> {
        let path = self.place.folder.join(name);
        let mut lines = Vec::new();
        if !files::occupied(&path) {
            return Ok(lines);
        }
        let read_bytes = self.read_bytes.entry(name.to_owned()).or_default();
        let mut reader = BufReader::new(open(&path)?);
        reader.seek(SeekFrom::Start(*read_bytes)).doing("read", &path)?;
        loop {
            let mut line = Vec::new();
            (&mut reader).take(LONGEST_LINE_BYTES).read_until(b'\n', &mut line).doing("read", &path)?;
            if line.len() as u64 == LONGEST_LINE_BYTES {
                return Err(bad_report(name.as_ref(), "a line is longer than 64 MiB"));
            }
            // The rest of this line is still being written.
            if !line.ends_with(b"\n") {
                return Ok(lines);
            }
            *read_bytes += line.len() as u64;
            lines.push(line);
        }
    }
}

fn open(path: &Path) -> Result<File> {
    if path.is_symlink() {
        return Err(bad_report(path, "it is a link"));
    }
    files::open_regular(path).doing("read", path)
}

fn read_whole(path: &Path) -> Result<Vec<u8>> {
    files::read_up_to(open(path)?, files::LONGEST_DATA_BYTES).doing("read", path)
}

fn bad_report(file: &Path, why: impl ToString) -> Error {
    StepError::BadReport { file: file.to_owned(), why: why.to_string() }.into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_line_is_read_once_and_only_when_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let mut channel = Channel::open(folder.path(), None).unwrap();
        assert!(channel.new_lines("lines").unwrap().is_empty());
        fs::write(folder.path().join("lines"), "one\ntw").unwrap();
        assert_eq!(channel.new_lines("lines").unwrap(), [b"one\n"]);
        fs::write(folder.path().join("lines"), "one\ntwo\n").unwrap();
        assert_eq!(channel.new_lines("lines").unwrap(), [b"two\n"]);
    }

    #[test]
    fn no_link_leads_a_report_to_the_hosts_files() {
        let folder = tempfile::tempdir().unwrap();
        let host = tempfile::tempdir().unwrap();
        fs::write(host.path().join(StateFiles::VALUES), "private").unwrap();
        symlink(host.path(), folder.path().join("rank-0.state-1")).unwrap();
        symlink(host.path().join(StateFiles::VALUES), folder.path().join("rank-1.jsonl")).unwrap();
        fs::write(folder.path().join("rank-0.jsonl"), "{\"kept\": {\"step\": 1, \"place\": \"boundary\"}}\n")
            .unwrap();

        let mut channel = Channel::open(folder.path(), None).unwrap();
        assert!(channel.new_reports(1).is_err());
        let Some(HookReport::Kept { files, .. }) = channel.new_reports(0).unwrap().pop() else {
            panic!("no state")
        };
        assert!(files.values().is_err() && files.output(0).is_err());
        drop(files);
        assert!(host.path().join(StateFiles::VALUES).exists());
    }
}
