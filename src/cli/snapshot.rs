use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use ledger_schema::StageName;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stagelog_replay::{
    history::{self, Success},
    snapshot::{self, Difference},
};

use super::{CommonOptions, common, status, terminal};
use crate::{
    audit::audited,
    base::{
        error::{Error, Exit, Result},
        notice,
        os::{files, files::Durability},
        text,
    },
    pipeline::{Inspector, Standing},
    rerun,
    rerun::Stored,
    stage::{RunOptions, Workspace},
    views::{
        ci::{Case, Reports, Status},
        tone::Tone,
    },
};

const INDEX: &str = "projections.json";
const INPUTS: &str = "input-digests.json";
const WRITE: &str = "if the change is intended, run `stagelog snapshot write` and commit the result";

/// Write the projections to files for git, or compare them with those files
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog run && stagelog snapshot check")]
pub enum SnapshotArgs {
    /// Write the projections, which are the same on every machine
    #[command(after_help = "Example:\n  stagelog snapshot write && git add snapshots")]
    Write(Place),
    /// Fail if the projections differ from the files, or if a stage is stale
    #[command(after_help = "Example:\n  stagelog snapshot check --junit snapshot.xml")]
    Check {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        reports: Reports,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// The snapshot's folder [default: snapshots/ in the project]
    dir: Option<PathBuf>,
    /// A pipeline file, besides those that were run [default: the nearest stagelog.toml upward]
    #[arg(short, long)]
    file: Option<PathBuf>,
}

/// Says which projections a snapshot has, each with its version.
#[derive(Serialize, Deserialize)]
struct Index {
    projections: BTreeMap<String, u32>,
}

struct Present {
    runs: Vec<Success>,
    stale: Vec<(StageName, Standing)>,
}

impl SnapshotArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Write(place) => {
                place.survey(common).and_then(|(folder, present)| write(&folder, &present, common.json))
            }
            Self::Check { place, reports } => reports.around("snapshot check", |cases| {
                place
                    .survey(common)
                    .and_then(|(folder, present)| check(&folder, &present, common.json, cases))
            }),
        }
    }
}

impl Place {
    fn survey(&self, common: &CommonOptions) -> Result<(PathBuf, Present)> {
        let file = common::pipeline_file(self.file.as_deref())?;
        let ledger = common.open_at(&common.ledger_folder(file.as_deref())?)?;
        let project = common::project(file.as_deref(), ledger.folder())?;
        let (_, store) = audited::history(&ledger, None, None)?;
        let pipelines = common::pipelines(file.as_deref(), &history::pipelines(&store)?, &project)?;

        // A recorded command that never succeeded is no part of the result, and cannot be stale.
        let mut stages = history::stages(&store)?;
        stages.retain(|stage| stage.success.is_some() || stage.pipeline.is_some());
        let inspector = Inspector {
            workspace: &Workspace::live(&project, &ledger),
            ledger: &ledger,
            run_options: &RunOptions::default(),
        };
        let mut stale = inspector.survey(&pipelines, &stages)?;
        // Nor is a stage that has left its pipeline file since the last run.
        let is_current = |name: &StageName| stale.iter().any(|(current, _)| current == name);
        let runs = stages
            .into_iter()
            .filter(|stage| is_current(&stage.name))
            .filter_map(|stage| stage.success)
            .collect();
        stale.retain(|(_, standing)| !standing.is_up_to_date());

        Ok((self.dir.clone().unwrap_or_else(|| project.root().join("snapshots")), Present { runs, stale }))
    }
}

fn write(folder: &Path, present: &Present, json: bool) -> Result<Exit> {
    if present.runs.is_empty() {
        return Err(Error::bad_input("no stage has succeeded, so a snapshot would hold nothing")
            .old_hint("`stagelog run` comes first"));
    }
    let projected = snapshot::PROJECTIONS.iter().filter_map(|&(name, version)| {
        Some((format!("{name}.json"), snapshot::project(name, version, &present.runs)?))
    });
    let index = Index {
        projections: snapshot::PROJECTIONS
            .iter()
            .map(|&(name, version)| (name.to_owned(), version))
            .collect(),
    };
    let taken =
        index.projections.keys().map(|name| folder.join(format!("{name}.json"))).find(|file| file.exists());
    if let Some(file) = taken.filter(|_| !folder.join(INDEX).exists()) {
        return Err(Error::bad_input(format!(
            "{} is in the way, and is no part of a snapshot",
            file.display()
        ))
        .old_hint("give the snapshot a folder of its own"));
    }
    files::create_folder(folder)?;
    let mut written = Vec::new();
    for (name, value) in projected.chain(
        [(INPUTS, snapshot::input_digests(&present.runs)), (INDEX, json!(index))]
            .map(|(name, value)| (name.to_owned(), value)),
    ) {
        files::replace(&folder.join(&name), snapshot::render(&value).as_bytes(), Durability::Cached)?;
        written.push(name);
    }
    if json {
        terminal::json(&json!({ "folder": folder.to_string_lossy(), "files": written }));
    } else {
        terminal::line(format_args!(
            "wrote {} to {}",
            text::count(present.runs.len(), "stage"),
            folder.display()
        ));
    }
    if !present.stale.is_empty() {
        let names: Vec<_> = present.stale.iter().map(|(name, _)| name).collect();
        notice::warn(format_args!(
            "a check will fail until these are up to date: {}",
            text::some_of(&names, 10)
        ));
    }
    Ok(Exit::Success)
}

/// The runs that a snapshot does not vouch for.
pub fn changed_since(folder: &Path, runs: Vec<Success>) -> Result<Vec<Success>> {
    let (stored, file) = (read_all(folder)?, folder.join(INPUTS));
    let inputs = file.exists().then(|| read(&file)).transpose()?.unwrap_or_else(|| {
        notice::note(format_args!(
            "the snapshot has no {INPUTS}, so it vouches for no stage; write it again"
        ));
        Value::Null
    });
    rerun::changed(runs, &stored, &inputs)
}

/// The projections that a snapshot lists.
fn read_all(folder: &Path) -> Result<Vec<Stored>> {
    let Index { projections } = read(&folder.join(INDEX))?;
    if projections.is_empty() {
        return Err(Error::bad_input(format!("{} lists no projections", folder.join(INDEX).display()))
            .old_hint(WRITE));
    }
    let stored = |(name, version): (String, u32)| {
        // One from a later release is refused by its name, and need not be readable.
        let is_known = snapshot::project(&name, version, &[]).is_some();
        let value =
            is_known.then(|| read(&folder.join(format!("{name}.json")))).transpose()?.unwrap_or_default();
        Ok(Stored { name, version, value })
    };
    projections.into_iter().map(stored).collect()
}

fn check(folder: &Path, present: &Present, json: bool, cases: &mut Vec<Case>) -> Result<Exit> {
    let mut differences: Vec<(String, Difference)> = Vec::new();
    for stored in read_all(folder)? {
        let (file, found) = (format!("{}.json", stored.name), stored.differences(&present.runs)?);
        let (status, outcome) =
            if found.is_empty() { (Status::Passed, "equal") } else { (Status::Failed, "differs") };
        let shown = |value: &Option<Value>| value.as_ref().map_or("nothing".to_owned(), Value::to_string);
        let details = found
            .iter()
            .map(|at| format!("{}: {} → {}", at.path.join(" > "), shown(&at.snapshot), shown(&at.ledger)));
        cases.push(Case::new(&file, status, outcome).with(details));
        differences.extend(found.into_iter().map(|difference| (file.clone(), difference)));
    }
    cases.extend(
        present.stale.iter().map(|(name, standing)| {
            Case::new(name, Status::Failed, standing.word()).with(standing.reasons())
        }),
    );
    let ok = differences.is_empty() && present.stale.is_empty();
    if json {
        let stale = present
            .stale
            .iter()
            .map(|(name, standing)| json!({ "name": name, "reasons": standing.reasons() }));
        let differences = differences.iter().map(|(file, at)| json!({ "file": file, "path": at.path, "snapshot": at.snapshot, "ledger": at.ledger }));
        terminal::json(
            &json!({ "ok": ok, "stale": stale.collect::<Vec<_>>(), "differences": differences.collect::<Vec<_>>() }),
        );
    } else {
        present
            .stale
            .iter()
            .for_each(|(name, standing)| status::print(name, standing.word(), &standing.reasons()));
        differences.iter().for_each(|(file, difference)| print(file, difference));
    }
    if !present.stale.is_empty() {
        notice::error(&Error::failed("not every stage is up to date").old_hint("`stagelog run` comes first"));
    } else if !ok {
        let message = format!(
            "the ledger (+) differs from the snapshot (-) in {}",
            text::count(differences.len(), "place")
        );
        notice::error(&Error::failed(message).old_hint(WRITE));
    } else if !json {
        terminal::verdict(
            Tone::Good,
            "ok",
            0,
            format_args!("{} as in {}", text::count(present.runs.len(), "stage"), folder.display()),
        );
    }
    Ok(if ok { Exit::Success } else { Exit::Failed })
}

fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let text = files::read_long_text(path)
        .map_err(|error| error.old_hint("`stagelog snapshot write` makes a snapshot"))?;
    serde_json::from_str(&text).map_err(|error| {
        Error::bad_input(error)
            .at(path.display())
            .old_hint("restore the file from git, or write the snapshot again")
    })
}

fn print(file: &str, difference: &Difference) {
    terminal::line(format_args!("{file}: {}", difference.path.join(" > ")));
    let side = |tone, sign, value: &Option<Value>| {
        value.iter().for_each(|value| {
            snapshot::render(value).lines().for_each(|line| terminal::verdict(tone, sign, 0, line))
        });
    };
    side(Tone::Bad, "  -", &difference.snapshot);
    side(Tone::Good, "  +", &difference.ledger);
}
