//! A project folder and a home folder of a test's own, and a shell to work in them.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

use regex::Regex;
use serde_json::Value;
use tempfile::TempDir;

use super::parts;

pub const JOURNAL: &str = ".stagelog/journal/0000000000000000.jsonl";
/// Matches the lines that a replay adds on some hosts, as in most containers.
pub const NOTE_OF_NO_NAMESPACE: &str =
    r"(! )?(note: this host allows no mount namespace|warning: this host cannot keep a rerun).*\n";

pub struct Sandbox {
    root: TempDir,
    /// For every command.
    pub variables: Vec<(&'static str, String)>,
    /// Every command that ran through [`Sandbox::show`], with what it printed.
    transcript: Mutex<String>,
}

/// How a script ended.
pub struct Ended {
    script: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        let root = tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
        for name in ["home", "project", "tmp"] {
            fs::create_dir(root.path().join(name)).unwrap();
        }
        Self { root, variables: Vec::new(), transcript: Mutex::default() }
    }

    /// With the files of one of the checkout's examples.
    pub fn with_example(name: &str) -> Self {
        let sandbox = Self::new();
        sandbox.ok(&format!("cp -R '{}'/. .", parts::checkout().join("examples").join(name).display()));
        sandbox
    }

    /// With just the data stages of `examples/pump`, which need no Python.
    pub fn with_pump_data() -> Self {
        let sandbox = Self::with_example("pump");
        sandbox.ok("rm -r snapshots; sed -i '/^# The model/,$d' stagelog.toml");
        sandbox
    }

    pub fn with_pipeline(toml: &str) -> Self {
        let sandbox = Self::new();
        sandbox.write("stagelog.toml", toml);
        sandbox
    }

    /// With small models in `models/`, which `tests/oracles/toy_models.py` describes.
    pub fn with_models(toml: &str) -> Option<Self> {
        if !has_python() {
            return None;
        }
        let sandbox = Self::with_pipeline(toml);
        sandbox.ok("python $ORACLES/toy_models.py models");
        Some(sandbox)
    }

    /// With a copy of all that is in this one.
    pub fn copy(&self) -> Self {
        let copy = Self::new();
        assert!(Command::new("cp").arg("-aT").args([self.root(), copy.root()]).status().unwrap().success());
        copy
    }

    /// The folder above the project.
    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn key(&self) -> ledger_schema::PrivateKey {
        ledger_schema::PrivateKey::from_pem(&self.read("../home/.config/stagelog/key.pem")).unwrap()
    }

    /// The journal's lines, with their newlines.
    pub fn lines(&self) -> Vec<String> {
        self.read(JOURNAL).split_inclusive('\n').map(str::to_owned).collect()
    }

    pub fn append(&self, path: &str, text: &str) {
        self.write(path, self.read(path) + text);
    }

    /// Runs the pipeline, which must end with `code`. Returns each stage's outcome.
    #[track_caller]
    pub fn outcomes(&self, flags: &str, code: i32) -> String {
        self.run(&format!("stagelog run --json {flags}")).exits(code).stages("outcome")
    }

    /// Replays, which must end with `code`. Returns each stage's verdict.
    #[track_caller]
    pub fn verdicts(&self, flags: &str, code: i32) -> String {
        self.run(&format!("stagelog replay --json {flags}")).exits(code).stages("verdict")
    }

    /// The kinds of the events that `stagelog log` lists with these flags.
    #[track_caller]
    pub fn kinds(&self, flags: &str) -> String {
        self.events(flags).iter().map(|event| event["kind"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    /// The text of a stored object.
    #[track_caller]
    pub fn object(&self, reference: &Value) -> String {
        let (folder, name) = reference["digest"].as_str().expect("it is a reference").split_at(2);
        self.read(&format!(".stagelog/objects/{folder}/{name}"))
    }

    pub fn inode(&self, path: &str) -> u64 {
        std::os::unix::fs::MetadataExt::ino(&self.path(path).metadata().unwrap())
    }

    /// Changes the last byte of a file in place, so for all of its names.
    pub fn damage(&self, path: &str) {
        let mut bytes = fs::read(self.path(path)).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        self.write(path, bytes);
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.path().join("project").join(path)
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn read_json(&self, path: &str) -> Value {
        serde_json::from_str(&self.read(path)).unwrap()
    }

    /// Replaces the first `old` in a file, which must have one.
    pub fn edit(&self, path: &str, old: &str, new: &str) {
        let text = self.read(path);
        assert!(text.contains(old), "{path} has no {old:?}");
        self.write(path, text.replacen(old, new, 1));
    }

    /// A shell in the project, with `stagelog`, `fails` and the checkers' Python on its PATH, `$ORACLES` for
    /// the checkers, `$STANDINS` for programs that need a GPU, `$TORCH` for the programs beside
    /// PyTorch's Python, `$TESTS` for `tests`, and `$SANDBOX` for the folder above the project.
    pub fn command(&self, script: &str) -> Command {
        assert!(
            !negates_a_command(script),
            "`sh -e` ignores the result of `! command`; write `fails CODE command`: {script}"
        );
        let programs = Path::new(env!("CARGO_BIN_EXE_stagelog")).parent().unwrap();
        let helpers = parts::checkout().join("tests/support/bin");
        let python = parts::checkout().join(".tools/venv/bin");
        let mut command = Command::new("/usr/bin/env");
        // Tests that run in the background inherit an ignored SIGINT, and stagelog would respect that.
        command
            .args(["--default-signal", "/bin/sh", "-ec", script])
            .current_dir(self.path("."))
            .env_clear()
            .envs(std::env::var_os("DOCKER_HOST").map(|host| ("DOCKER_HOST", host)))
            .env(
                "PATH",
                format!(
                    "{}:{}:{}:/usr/local/bin:/usr/bin:/bin",
                    programs.display(),
                    python.display(),
                    helpers.display()
                ),
            )
            .env("HOME", self.root.path().join("home"))
            .env("TMPDIR", self.root.path().join("tmp"))
            // All tests share this, so that the checkers' Python environment is hashed only once.
            .env("STAGELOG_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"))
            .env("SANDBOX", self.root.path())
            .env("TORCH", parts::checkout().join(".tools/torch/bin"))
            .env("TESTS", parts::checkout().join("tests"))
            .env("STANDINS", parts::checkout().join("tests/standins"))
            .env("ORACLES", parts::checkout().join("tests/oracles"))
            .envs(self.variables.clone())
            .stdin(Stdio::null());
        command
    }

    pub fn run(&self, script: &str) -> Ended {
        Running { script: script.to_owned(), child: Some(self.spawn(script)) }.wait()
    }

    /// Starts one command, whose process the shell's becomes.
    pub fn start(&self, command: &str) -> Running {
        Running { script: command.to_owned(), child: Some(self.spawn(&format!("exec {command}"))) }
    }

    fn spawn(&self, script: &str) -> Child {
        self.command(script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Whether a program is on the PATH. One that is not is said aloud.
    pub fn finds(&self, program: &str) -> bool {
        parts::require(program, self.run(&format!("command -v {program}")).code == 0)
    }

    /// Whether this host has the namespaces that a seal needs. Their absence is said aloud.
    pub fn has_namespaces(&self) -> bool {
        parts::require("user namespaces", self.run("unshare --map-root-user --mount --net true").code == 0)
    }

    /// Runs a script that must succeed, and returns its stdout.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        self.run(script).exits(0).stdout
    }

    /// Runs a script that must end with `code`, and say `text` on either stream.
    #[track_caller]
    pub fn expect(&self, script: &str, code: i32, text: &str) -> Ended {
        self.run(script).exits(code).says(text)
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        self.run(script).exits(0).json()
    }

    /// The events that `stagelog log` lists with these flags.
    #[track_caller]
    pub fn events(&self, flags: &str) -> Vec<Value> {
        let lines = self.ok(&format!("stagelog log --json {flags}"));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The body of the last event of a kind.
    #[track_caller]
    pub fn last(&self, kind: &str) -> Value {
        self.events(&format!("--kind {kind}")).pop().expect("there is such an event")["body"].take()
    }

    /// Waits for a process in the background to make a file.
    #[track_caller]
    pub fn await_file(&self, path: &str) {
        until(path, || self.has(path));
    }

    /// Kills the stagelog of the only stage that runs, and waits until its keeper has ended that stage. Until then,
    /// the stage counts as running, and any write to its outputs as its own.
    #[track_caller]
    pub fn kill(&self, running: Running) {
        running.signal(rustix::process::Signal::KILL);
        running.wait();
        self.await_no_stage();
    }

    #[track_caller]
    pub fn await_no_stage(&self) {
        until("the end of the stage", || !self.ok("stagelog status --json").contains(r#""running""#));
    }

    /// Serves a folder on loopback with Python's web server. Gives its URL.
    pub fn host(&self, folder: &str) -> (Running, String) {
        self.write("../hosted", "");
        let server = self.start(&format!(
            "python3 -u -m http.server 0 -b 127.0.0.1 -d {folder} > ../hosted 2>> ../requests"
        ));
        until("the web server", || self.read("../hosted").ends_with('\n'));
        (server, self.read("../hosted").split(['(', ')']).nth(1).unwrap().to_owned())
    }

    /// The paths that it was asked for since the last call, sorted.
    pub fn requests(&self) -> String {
        self.ok(r"sed -n 's/.*GET \([^ ]*\).*/\1/p' ../requests | sort -u; : > ../requests")
    }

    /// Runs a script for the transcript.
    pub fn show(&self, script: &str) {
        let Ended { code, stdout, stderr, .. } = self.run(script);
        let stderr: String = stderr.lines().map(|line| format!("! {line}\n")).collect();
        let exit = if code == 0 { String::new() } else { format!("[exit {code}]\n") };
        *self.transcript.lock().unwrap() += &format!("$ {script}\n{stdout}{stderr}{exit}\n");
    }

    /// Holds the transcript against `snapshots/NAME.snap`. Only what is random, timed or of the host
    /// is filtered: never a digest.
    #[track_caller]
    pub fn assert_transcript(&self, name: &str) {
        let text = self.transcript.lock().unwrap().replace(self.root.path().to_str().unwrap(), "$SANDBOX");
        let mut settings = insta::Settings::new();
        settings.set_snapshot_path(parts::checkout().join("snapshots"));
        settings.set_prepend_module_to_snapshot(false);
        settings.set_omit_expression(true);
        settings.add_filter(r"\d{4}-\d\d-\d\dT[\d:]+Z  [0-9a-f]{8}", "[time]  [run]");
        settings.add_filter(r"\d{4}-\d\d-\d\dT[\d:.]+Z", "[time]");
        settings.add_filter(r"stagelog/[0-9a-f]{32}", "stagelog/[id]");
        settings.add_filter(r"\([\d.]+ m?s\)", "([duration])");
        settings.add_filter(r"[\d.]+ KiB in the log", "[size] in the log");
        settings.add_filter(NOTE_OF_NO_NAMESPACE, "");
        settings.bind(|| insta::assert_snapshot!(name, text));
    }
}

/// Whether a script has a command that starts with `!`. As the condition of an `if` or a loop, that does no harm.
pub fn negates_a_command(script: &str) -> bool {
    static NEGATION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(^|[\n;&|({]|\b(do|then|else))\s*!\s").unwrap());
    NEGATION.is_match(script)
}

/// A process in the background. It does not outlive a test that fails.
pub struct Running {
    script: String,
    child: Option<Child>,
}

impl Running {
    pub fn signal(&self, signal: rustix::process::Signal) -> &Self {
        let pid = rustix::process::Pid::from_child(self.child.as_ref().unwrap());
        rustix::process::kill_process(pid, signal).unwrap();
        self
    }

    /// For a process that leads a group of its own.
    pub fn kill_group(self) {
        let pid = rustix::process::Pid::from_child(self.child.as_ref().unwrap());
        rustix::process::kill_process_group(pid, rustix::process::Signal::KILL).unwrap();
        self.wait();
    }

    /// A process that a signal ended has the code -1.
    pub fn wait(mut self) -> Ended {
        let output = self.child.take().unwrap().wait_with_output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into());
        Ended { script: self.script.clone(), code: output.status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self}");
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "no {text:?} from {self}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self}"))
    }

    /// `name:word` for each stage of a JSON report, where `field` has the word.
    #[track_caller]
    pub fn stages(&self, field: &str) -> String {
        let word = |stage: &Value| format!("{}:{}", stage["name"], stage[field]).replace('"', "");
        self.json()["stages"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
    }
}

impl std::fmt::Display for Ended {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { script, code, stdout, stderr } = self;
        write!(f, "\n$ {script}\n--- stdout\n{stdout}--- stderr\n{stderr}--- exit {code}")
    }
}

/// Whether the Python that `scripts/test` sets up for the checkers is there.
pub fn has_python() -> bool {
    parts::require("the checkers that scripts/test installs", parts::checkout().join(".tools/venv").exists())
}

/// Whether the torch worker was built, and the PyTorch that `scripts/test` sets up is there.
pub fn has_torch() -> bool {
    let present = cfg!(feature = "torch") && parts::checkout().join(".tools/torch").exists();
    parts::require("the feature torch, and the PyTorch that scripts/test installs", present) && has_python()
}

/// Waits for what a process in the background will bring about.
#[track_caller]
pub fn until(what: &str, mut has_come: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_come() {
        assert!(start.elapsed() < Duration::from_secs(120), "{what} never came");
        std::thread::sleep(Duration::from_millis(5));
    }
}
