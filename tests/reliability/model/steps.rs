//! What can happen to the project. Each step checks the exit code of its own command.

use std::{fs, os::unix::fs::symlink, path::Path};

use fastrand::Rng;
use ledger_schema::RunId;

use super::{
    checks,
    project::{SOURCES, STAGES, World},
    tree::Tree,
};
use crate::{
    intercept::{self, Fate},
    sandbox::{Ended, until},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    EditSource,
    SwitchBranch,
    TouchOutput,
    LinkOutputElsewhere,
    Run,
    FailingRun,
    KilledRun,
    Restore,
    KilledAnywhere,
    Collect,
    Pin,
    MoveToImport,
}

const WEIGHTS: [(Step, usize); 12] = [
    (Step::EditSource, 8),
    (Step::SwitchBranch, 3),
    (Step::TouchOutput, 6),
    (Step::LinkOutputElsewhere, 1),
    (Step::Run, 8),
    (Step::FailingRun, 2),
    (Step::KilledRun, 2),
    (Step::Restore, 5),
    (Step::KilledAnywhere, 2),
    (Step::Collect, 2),
    (Step::Pin, 1),
    (Step::MoveToImport, 1),
];

impl Step {
    pub fn choose(random: &mut Rng) -> Self {
        let lots: Vec<Self> = WEIGHTS.iter().flat_map(|&(step, weight)| vec![step; weight]).collect();
        lots[random.usize(..lots.len())]
    }

    pub fn take(self, world: &mut World, random: &mut Rng, story: &mut Vec<String>) {
        let mut user = User { world, random, story };
        match self {
            Self::EditSource => user.edit_source(),
            Self::SwitchBranch => user.switch_branch(),
            Self::TouchOutput => user.touch_output(),
            Self::LinkOutputElsewhere => user.link_output_elsewhere(),
            Self::Run => user.run(),
            Self::FailingRun => user.run_that_fails(),
            Self::KilledRun => user.run_that_is_killed(),
            Self::Restore => user.restore(),
            Self::KilledAnywhere => user.kill_anywhere(),
            Self::Collect => user.collect(),
            Self::Pin => user.pin(),
            Self::MoveToImport => user.move_to_import(),
        }
    }
}

struct User<'a> {
    world: &'a mut World,
    random: &'a mut Rng,
    story: &'a mut Vec<String>,
}

impl User<'_> {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// Runs a script that changes files, as the user would without stagelog.
    fn change(&mut self, script: &str) {
        self.story.push(format!("$ {script}"));
        self.world.sandbox.ok(script);
        self.world.note_users_changes();
    }

    fn stagelog(&mut self, script: &str) -> Ended {
        self.story.push(format!("$ {script}"));
        let ended = self.world.sandbox.run(script);
        self.note_end(ended)
    }

    fn note_end(&mut self, ended: Ended) -> Ended {
        self.story.extend(ended.stdout.lines().chain(ended.stderr.lines()).map(|line| format!("    {line}")));
        self.world.read_journal();
        ended
    }

    fn edit_source(&mut self) {
        let text = self.world.new_text();
        let text = text.trim_end();
        let rate = self.world.rate();
        let scripts = [
            format!("echo {text} > raw"),
            format!("echo {text} > raw"),
            format!("echo {text} > src/a"),
            format!("echo {text} > src/b"),
            format!("echo {text} > src/c; ln -sfn c src/link"),
            "rm -f src/b".to_owned(),
            format!("sed -i s/^rate={rate}/rate={}/ stagelog.toml", 3 - rate),
        ];
        let script = &scripts[self.random.usize(..scripts.len())];
        self.change(script);
    }

    /// Replaces the sources by those of the other branch, and leaves all else, as git does.
    fn switch_branch(&mut self) {
        self.story.push("(the other branch is checked out)".to_owned());
        let leaving = self.world.sources();
        let coming = std::mem::replace(&mut self.world.memory.other_branch, leaving);
        fs::remove_dir_all(self.world.sandbox.path("src")).unwrap();
        for (source, tree) in SOURCES.iter().zip(&coming) {
            write_tree(tree, &self.world.sandbox.path(source));
        }
        self.world.note_users_changes();
    }

    fn touch_output(&mut self) {
        let text = self.world.new_text();
        let text = text.trim_end();
        let folder = self.one_of(&["out", "runs"]);
        let file = self.one_of(&["prepared", "out/checkpoint", "out/model", "latest"]);
        let scripts = [
            format!("mkdir -p {folder}; echo {text} > {folder}/NOTES.md"),
            format!("mkdir -p {folder}/plots; echo {text} > {folder}/plots/{text}"),
            format!("mkdir -p {folder}; ln -sfn ../raw {folder}/shortcut"),
            format!("mkdir -p out; echo {text} > {file}"),
            format!("mkdir -p out; rm -f {file}; echo {text} > {file}"),
            format!("rm -f {file}"),
            format!("rm -rf {folder}"),
        ];
        let script = &scripts[self.random.usize(..scripts.len())];
        self.change(script);
    }

    /// Links an output folder to another disk, with or without what it holds.
    fn link_output_elsewhere(&mut self) {
        let name = self.world.new_text();
        let name = name.trim_end();
        let (stage, folder) = self.one_of(&[("train", "out"), ("sweep", "runs")]);
        // Before a stage's first success, a link to older files stops it, which `tests/cli/clean_start.rs` checks.
        if !self.world.memory.successes.iter().any(|success| success.stage == stage) {
            return;
        }
        let new_place = self.one_of(&["../kept", "../disk"]);
        self.change(&format!(
            "if [ -L {folder} ]; then rm {folder}; elif [ -e {folder} ]; then mv {folder} {new_place}/{name}; fi
             mkdir -p ../disk/{name}; ln -s ../disk/{name} {folder}"
        ));
    }

    fn run(&mut self) {
        let flags = self.one_of(&["", "", "", "--force", "--jobs 2", "train"]);
        let delay = self.one_of(&["", "", "", "DELAY='sleep 0.02' "]);
        self.stagelog(&format!("{delay}stagelog run {flags}")).exits(0);
        let states = checks::states(self.world);
        let is_stale = |stage: &str| states[stage] != "up-to-date";
        let has_stale = if flags == "train" {
            is_stale("train")
        } else {
            STAGES.iter().any(|(stage, _)| is_stale(stage))
        };
        assert!(!has_stale, "a stage that has just run is not up to date: {states:?}");
    }

    /// Chooses a stage, and returns the command that runs it towards this fate.
    fn run_towards(&mut self, fate: &str) -> String {
        let (stage, _) = self.one_of(&STAGES);
        format!("export RUNNER=$$ FATE_{stage}='{fate}'; exec stagelog run {stage} --force")
    }

    fn run_that_fails(&mut self) {
        let command = self.run_towards("exit 3");
        self.stagelog(&command).exits(1);
    }

    /// A child of the stage's script kills stagelog, and would then live on.
    fn run_that_is_killed(&mut self) {
        let child = r#"sh -c "echo \$\$ > ../victim; kill -9 $RUNNER; sleep 5; touch ../survived""#;
        let command = self.run_towards(child);
        self.stagelog(&command).exits(-1);
        until("the end of the stage", || checks::states(self.world).values().all(|state| state != "running"));

        let victim = self.world.sandbox.read("../victim");
        let command_line = fs::read_to_string(format!("/proc/{}/cmdline", victim.trim())).unwrap_or_default();
        let is_alive = command_line.contains("../survived");
        assert!(!is_alive && !self.world.sandbox.has("../survived"), "the stage has survived stagelog");
    }

    fn some_run(&mut self) -> Option<RunId> {
        let successes = &self.world.memory.successes;
        if successes.is_empty() { None } else { Some(successes[self.random.usize(..successes.len())].run) }
    }

    fn restore(&mut self) {
        let run = if self.random.bool() { self.some_run() } else { None };
        let mut command = format!("stagelog restore --json {}", self.one_of(&["", "", "--inputs"]));
        if let Some(run) = run {
            command += &format!(" --run {run}");
        }
        let is_elsewhere = self.random.u8(..5) == 0;
        let folder = if is_elsewhere {
            format!("../restored-{}", self.world.new_text().trim_end())
        } else {
            ".".to_owned()
        };
        let ended = self.stagelog(&format!("{command} --into {folder}"));
        assert!([0, 3].contains(&ended.code), "{ended}");

        let place = self.world.sandbox.path(&folder);
        checks::check_restored(self.world, run, &ended.json(), &place);
    }

    /// Kills a command just before one of its calls that change a file.
    fn kill_anywhere(&mut self) {
        let restore = match self.some_run() {
            Some(run) => format!("restore --inputs --run {run}"),
            None => "restore".to_owned(),
        };
        let (command, most_calls) = match self.random.u8(..5) {
            0 | 1 => ("run --force".to_owned(), 120),
            2 | 3 => (restore, 16),
            _ => (self.collection(), 16),
        };
        let mut calls_left = self.random.u32(..most_calls);
        self.story.push(format!("$ stagelog {command}   # killed after {calls_left} calls"));
        let ended = intercept::run(&self.world.sandbox, &format!("stagelog {command}"), |call| {
            let changes_a_file = ["rename", "unlink", "mkdir", "rmdir", "fsync", "fdatasync"];
            if !changes_a_file.iter().any(|start| call.name.starts_with(start)) {
                return Fate::Proceed;
            }
            if calls_left == 0 {
                return Fate::Kill;
            }
            calls_left -= 1;
            Fate::Proceed
        });
        // Any command that writes first settles what the killed one left at the end of the journal.
        self.world.sandbox.ok(r#"echo '{"kind": "x.note", "body": 1}' | stagelog append"#);
        self.note_end(ended);
        self.put_sources_back();
    }

    /// A `restore` that was killed between two renames has left a source on the shelf only.
    fn put_sources_back(&mut self) {
        for source in ["raw", "src/a", "src/link"] {
            if !self.world.sandbox.path(source).exists() {
                let text = self.world.new_text();
                self.change(&format!("rm -f {source}; echo {} > {source}", text.trim_end()));
            }
        }
    }

    /// Notes that the store may lose the files of any run that is neither pinned nor a stage's latest.
    fn let_old_runs_go(&mut self) {
        let memory = &mut self.world.memory;
        let runs = memory.successes.iter().map(|success| success.run);
        memory.maybe_dropped.extend(runs.filter(|run| !memory.pinned.contains(run)));
    }

    /// Returns the arguments of a `gc` that keeps as little as it may.
    fn collection(&mut self) -> String {
        self.let_old_runs_go();
        "gc --keep-runs 1 --keep-within 0".to_owned()
    }

    fn collect(&mut self) {
        let command = format!("stagelog {}", self.collection());
        self.stagelog(&command).exits(0);
    }

    fn pin(&mut self) {
        let Some(run) = self.some_run() else { return };
        // Of a run in which only the sweep succeeded, the store may have nothing to keep.
        let mut of_run = self.world.memory.successes.iter().filter(|success| success.run == run);
        if of_run.all(|success| success.stage == "sweep") {
            return;
        }
        let is_pinned = self.world.memory.pinned.remove(&run);
        if !is_pinned {
            self.world.memory.pinned.insert(run);
        }
        self.stagelog(&format!("stagelog pin {run} {}", if is_pinned { "--remove" } else { "" })).exits(0);
    }

    /// Goes on with a ledger that was imported from an export, as after a move to another host.
    fn move_to_import(&mut self) {
        let name = self.world.new_text();
        let name = name.trim_end();
        let site = format!("../site-{name}{}", self.one_of(&["", ".zip"]));
        let objects = self.one_of(&["all", "replay"]);
        if objects == "replay" {
            self.let_old_runs_go();
        }
        self.stagelog(&format!("stagelog export {site} --objects {objects}")).exits(0);
        self.change(&format!(
            "if [ -e .stagelog/aside ]; then mv .stagelog/aside ../kept/{name}; fi; rm -r .stagelog"
        ));
        self.stagelog(&format!("stagelog import {site} --trust '{}'", self.world.memory.founder)).exits(0);
    }
}

fn write_tree(tree: &Tree, path: &Path) {
    match tree {
        Tree::File(text) => fs::write(path, text).unwrap(),
        Tree::Link(target) => symlink(target, path).unwrap(),
        Tree::Folder(entries) => {
            fs::create_dir(path).unwrap();
            for (name, inner) in entries {
                write_tree(inner, &path.join(name));
            }
        }
    }
}
