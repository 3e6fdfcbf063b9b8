//! The project that the sequences work on, and what the model knows of it.

use std::{collections::BTreeSet, fs, process::Command};

use ledger_schema::{Body, Digest, Entry, RunId};
use serde_json::Value;

use super::tree::Tree;
use crate::sandbox::{JOURNAL, Sandbox};

/// Each stage has one output, which is named here with it.
pub const STAGES: [(&str, &str); 4] =
    [("prepare", "prepared"), ("train", "out"), ("sweep", "runs"), ("publish", "latest")];

/// The files that git would track.
pub const SOURCES: [&str; 3] = ["raw", "src", "stagelog.toml"];

/// The stages write a file through a pipe, a folder from which they resume, a folder of which no copy is kept, and a
/// link. Each meets its fate half-way. Only built-in commands of the shell are used where that can be, for speed.
const PIPELINE: &str = r#"
strict = true

[stage.prepare]
run = '{ read x < raw; echo "prepared $x"; eval "$FATE_prepare"; echo whole; } | cat > prepared'
in = "raw"
out = "prepared"

[stage.train]
run = """
rate=1
[ -d out ] || mkdir out
if [ ! -s out/checkpoint ]; then
    read seen < prepared
    for file in src/*; do read x < $file; seen="$seen $x"; done
    echo "$seen at $rate" > out/checkpoint
fi
eval "$FATE_train"
read state < out/checkpoint
{ eval "$DELAY"; echo "model of $state" > out/model; } &
[ -n "$DELAY" ] || wait
"""
in = ["prepared", "src"]
out = "out"

[stage.sweep]
run = '[ -d runs ] || mkdir runs; read x < raw; echo half > "runs/$x"; eval "$FATE_sweep"; echo "result $x" > "runs/$x"'
in = "raw"
out = "runs"
store = false

[stage.publish]
run = 'ln -s out/model latest; eval "$FATE_publish"'
in = "out/model"
out = "latest"
"#;

/// A success, as the journal has it.
#[derive(Clone)]
pub struct SignedRun {
    pub run: RunId,
    pub stage: String,
    pub output: Digest,
    /// The sources as they were when it ran.
    pub sources: Vec<Tree>,
}

/// What the model remembers.
#[derive(Clone, Default)]
pub struct Memory {
    /// The texts that stagelog must not lose: what the user wrote, and the results that have no copy.
    pub precious: BTreeSet<String>,
    /// The texts that files had after the last step.
    pub last_at_hand: BTreeSet<String>,
    /// The objects that `gc` has signed away in this step.
    pub collected: BTreeSet<Digest>,
    pub successes: Vec<SignedRun>,
    pub pinned: BTreeSet<RunId>,
    /// The runs that were not pinned when a `gc` or an export left old files out.
    pub maybe_dropped: BTreeSet<RunId>,
    /// How many events have been read from the journal, and how many had been when it was last exported.
    pub events: usize,
    pub exported_events: usize,
    /// The sources of the branch that is not checked out.
    pub other_branch: Vec<Tree>,
    pub founder: String,
    serial: u32,
}

pub struct World {
    pub sandbox: Sandbox,
    pub memory: Memory,
}

impl World {
    pub fn new() -> Self {
        let mut world = Self { sandbox: Sandbox::with_pipeline(PIPELINE), memory: Memory::default() };
        world.sandbox.ok("mkdir src ../disk ../kept; ln -s a src/link; stagelog init");
        world.memory.founder = world.sandbox.ok("stagelog key show").trim().to_owned();
        for _branch in 0..2 {
            world.memory.other_branch = world.sources();
            for file in ["raw", "src/a"] {
                let text = world.new_text();
                world.sandbox.write(file, &text);
            }
        }
        world.note_users_changes();
        world
    }

    pub fn after_one_run() -> Self {
        let mut world = Self::new();
        world.sandbox.ok("stagelog run");
        world.read_journal();
        world
    }

    pub fn copy(&self) -> Self {
        let mut sandbox = self.sandbox.copy();
        // Only a build with `faults.patch` reads this variable.
        sandbox.variables.extend(std::env::var("STAGELOG_FAULT").map(|fault| ("STAGELOG_FAULT", fault)));
        sandbox.variables.push(("RAYON_NUM_THREADS", "1".to_owned()));
        Self { sandbox, memory: self.memory.clone() }
    }

    /// Runs a command of a check, which must succeed, and returns its JSON. It starts no shell, because starting
    /// processes is most of what a sequence costs.
    #[track_caller]
    pub fn ask(&self, arguments: &[&str]) -> Value {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stagelog"));
        command.arg("--json").args(arguments).current_dir(self.sandbox.path("."));
        command.env_clear().envs(self.sandbox.variables.clone());
        command.env("HOME", self.sandbox.root().join("home")).env("TMPDIR", self.sandbox.root().join("tmp"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Returns a line that no file has had yet. It is precious from when it is first seen in a file.
    pub fn new_text(&mut self) -> String {
        self.memory.serial += 1;
        format!("user{}\n", self.memory.serial)
    }

    pub fn sources(&self) -> Vec<Tree> {
        SOURCES.iter().filter_map(|source| Tree::at(&self.sandbox.path(source))).collect()
    }

    /// Works out what a stage would write if the whole pipeline ran in an empty folder, from the present sources.
    pub fn clean_output(&self, stage: &str) -> Tree {
        let line_of = |path: &str| self.sandbox.read(path).trim_end().to_owned();
        let raw = line_of("raw");
        let mut state = format!("prepared {raw}");
        let Some(Tree::Folder(sources)) = Tree::at(&self.sandbox.path("src")) else { panic!("src is gone") };
        for name in sources.keys() {
            state += &format!(" {}", line_of(&format!("src/{name}")));
        }
        state += &format!(" at {}", self.rate());
        let model = format!("model of {state}\n");
        match stage {
            "prepare" => Tree::File(format!("prepared {raw}\nwhole\n")),
            "train" => Tree::folder([("checkpoint", format!("{state}\n")), ("model", model)]),
            "sweep" => Tree::folder([(&raw, format!("result {raw}\n"))]),
            "publish" => Tree::File(model),
            _ => unreachable!("there is no stage {stage}"),
        }
    }

    pub fn rate(&self) -> u32 {
        let pipeline = self.sandbox.read("stagelog.toml");
        pipeline.lines().find_map(|line| line.strip_prefix("rate=")).unwrap().parse().unwrap()
    }

    /// Takes note of the new events. A success must be of what a clean run gives.
    pub fn read_journal(&mut self) {
        // A line counts once a checkpoint covers it. The next writer drops or adopts what a kill has left beyond.
        let signed_size = self.sandbox.read(".stagelog/checkpoint").lines().nth(1).unwrap().parse().unwrap();
        let journal = self.sandbox.read(JOURNAL);
        for line in journal.lines().take(signed_size).skip(self.memory.events) {
            let entry = Entry::parse(line.as_bytes()).unwrap();
            let event = entry.event();
            match Body::parse(&event.kind, event.body.get()).unwrap() {
                Some(Body::StageFinished(finished)) => {
                    let stage = event.stage.as_ref().unwrap().to_string();
                    self.note_success(SignedRun {
                        run: event.run,
                        stage,
                        output: finished.outputs[0].digest,
                        sources: self.sources(),
                    });
                }
                Some(Body::ObjectsCollected(collected)) => self.memory.collected.extend(collected.objects),
                _ => {}
            }
        }
        self.memory.events = signed_size;
    }

    fn note_success(&mut self, success: SignedRun) {
        let clean = self.clean_output(&success.stage);
        assert_eq!(
            success.output,
            clean.digest(),
            "{} was signed with another output than {clean:?}",
            success.stage
        );
        if success.stage == "sweep" {
            self.memory.precious.extend(clean.texts());
        }
        self.memory.successes.push(success);
    }

    /// Returns the texts of all files in the project, on its shelf, and wherever the user has moved things.
    pub fn texts_at_hand(&self) -> BTreeSet<String> {
        let places = [".", ".stagelog/aside", "../disk", "../kept"];
        places
            .iter()
            .filter_map(|place| Tree::at(&self.sandbox.path(place)))
            .flat_map(|tree| tree.texts())
            .collect()
    }

    pub fn is_stored(&self, text: &str) -> bool {
        let digest = Digest::of(text).to_string();
        let object = self.sandbox.path(format!(".stagelog/objects/{}/{}", &digest[..2], &digest[2..]));
        fs::read_to_string(object).is_ok_and(|stored| stored == text)
    }

    /// Brings the precious texts up to date after the user has changed files. What they destroy is their affair.
    pub fn note_users_changes(&mut self) {
        let at_hand = self.texts_at_hand();
        let mut precious = std::mem::take(&mut self.memory.precious);
        precious.retain(|text| at_hand.contains(text));
        precious.extend(at_hand.into_iter().filter(|text| text.starts_with("user")));
        self.memory.precious = precious;
    }
}
