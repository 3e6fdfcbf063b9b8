//! Makes a shell script report the failures that its exit code would hide.
//!
//! A shell gives a pipe the exit code of its last command, and `/bin/sh` often has no `pipefail` to change that. It
//! also forgets how a command in the background has ended. So each such command is put into a subshell, whose exit
//! trap adds a failure to a report file. A shell runs it in a subshell anyway, so the script does what it did before.

mod rewrite;
mod watched;

use std::{collections::BTreeSet, fs, path::PathBuf};

use ledger_schema::body::Background;
use tempfile::TempDir;

use self::watched::WatchedCommand;
use super::{HiddenFailure, command_line};
use crate::{
    base::{
        error::{Doing as _, Result},
        os::files,
    },
    formats::shell,
    host::runners::namespace::Mount,
};

/// Where a container finds the report file.
const REPORT_IN_CONTAINER: &str = "/.stagelog-report";

/// Where a script runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScriptPlace {
    Host,
    /// A container ends with its command, and takes all other processes with it. So the script must wait for those.
    Container,
}

/// A command, rewritten so that it reports its hidden failures.
pub(super) struct ShellWatch {
    pub argv: Vec<String>,
    /// The commands that report, by their numbers in the report.
    watched: Vec<WatchedCommand>,
    /// The folder of the report file. A command with nothing to report has none.
    folder: Option<TempDir>,
    /// The command may have a pipe that could not be rewritten.
    pub is_blind: bool,
}

impl ShellWatch {
    /// Rewrites `argv` if it gives a script to a shell. `scratch` is called if that needs a folder.
    pub fn of(
        argv: &[String],
        place: ScriptPlace,
        background: Option<Background>,
        scratch: impl FnOnce() -> Result<TempDir>,
    ) -> Result<Self> {
        let mut watch = Self { argv: argv.to_vec(), watched: Vec::new(), folder: None, is_blind: false };
        let minds_pipes = watched::minds_pipes(argv);
        let Some(position) = command_line::posix_script_position(argv) else {
            // Another program may start the shell, perhaps on a host that could not reach the report.
            let mut scripts = (1..argv.len()).filter_map(|start| command_line::shell_script(&argv[start..]));
            watch.is_blind = !minds_pipes && scripts.any(watched::may_have_pipe);
            return Ok(watch);
        };
        let script = &argv[position];
        let Some(outline) = shell::outline(script) else {
            watch.is_blind = !minds_pipes && watched::may_have_pipe(script);
            return Ok(watch);
        };
        if !minds_pipes {
            watch.is_blind = watched::has_pipe_in_inner_shell(script);
            watch.watched.extend(watched::in_pipes(script, &outline));
        }
        if background != Some(Background::Stop) {
            watch.watched.extend(watched::in_background(script, &outline));
        }
        let mut exit_trap = String::new();
        if place == ScriptPlace::Container && !outline.background.is_empty() {
            exit_trap = rewrite::container_exit_trap(background);
        }
        if watch.watched.is_empty() && exit_trap.is_empty() {
            return Ok(watch);
        }

        let folder = scratch()?;
        let report = report_in(&folder);
        fs::write(&report, "").doing("write", &report)?;
        let report_path = match place {
            ScriptPlace::Host => report.to_string_lossy().into_owned(),
            ScriptPlace::Container => REPORT_IN_CONTAINER.to_owned(),
        };
        watch.argv[position] =
            rewrite::functions(&report_path) + &exit_trap + &rewrite::with_traps(script, &watch.watched);
        watch.folder = Some(folder);
        Ok(watch)
    }

    /// Returns the mount through which a container reaches the report.
    pub fn mount(&self) -> Option<Mount> {
        let source = report_in(self.folder.as_ref()?);
        Some(Mount { source, target: REPORT_IN_CONTAINER.into(), read_only: false })
    }

    /// Returns what the script has reported. Call this once it has ended, and say whether its stderr speaks of a
    /// broken pipe.
    pub fn failures(&self, saw_broken_pipe: bool) -> Result<Vec<HiddenFailure>> {
        let Some(folder) = &self.folder else { return Ok(Vec::new()) };
        let report = files::read_long_text(&report_in(folder))?;
        // A command in a loop may fail many times in the same way.
        let lines: BTreeSet<&str> = report.lines().collect();
        Ok(lines.into_iter().filter_map(|line| self.failure_in(line, saw_broken_pipe)).collect())
    }

    fn failure_in(&self, line: &str, saw_broken_pipe: bool) -> Option<HiddenFailure> {
        let (subject, code) = line.split_once(' ')?;
        if subject == rewrite::OUTLIVED {
            return Some(HiddenFailure::EndedWithContainer);
        }
        let command = self.watched.get(subject.parse::<usize>().ok()?)?;
        command.failure(code.parse().ok()?, saw_broken_pipe)
    }
}

fn report_in(folder: &TempDir) -> PathBuf {
    folder.path().join("report")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Runs a script as it is and as it is rewritten, checks that both do the same, and returns what was reported.
    fn failures_of(shell: &str, script: &str) -> Vec<String> {
        let argv = [shell, "-ec", script].map(str::to_owned);
        let scratch = || Ok(tempfile::Builder::new().prefix("it's").tempdir().unwrap());
        let watch = ShellWatch::of(&argv, ScriptPlace::Host, None, scratch).unwrap();
        let run = |argv: &[String]| Command::new(&argv[0]).args(&argv[1..]).output().unwrap();
        assert_eq!(run(&watch.argv), run(&argv), "{}", watch.argv[2]);
        watch.failures(false).unwrap().iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_rewritten_script_does_the_same_and_reports_only_real_failures() {
        for shell in ["/bin/sh", "bash"] {
            for sound in [
                "echo a | grep b | wc -l",
                "yes | head -1",
                "echo 'a\\tb' | false",
                "for n in 1 2; do echo $n | tr 12 ab; done | sort -r",
                "cat <<E | tr a b\na $(echo a)\nE\necho \"$(echo c | tr c d)\"",
                "f() { echo $1 | cat; }; f x | while read y; do echo $y $#; done; exit 4",
                "! echo a | grep -q b",
                "echo a; echo b | cat & wait; false && echo c || echo d & wait",
                "cat <<E &\nbody\nE\nwait",
                "false & wait $! || echo handled",
                "sh -c 'exit 7' || echo \"it gave $?\" | cat",
                "for x in a b; do [ $x = a ] && echo $x; done | sort",
                "sleep 0.1 & jobs -p | wc -l; wait",
                "set -o | grep -c . >/dev/null; exec echo a | cat",
            ] {
                assert_eq!(failures_of(shell, sound), [""; 0], "{sound}");
            }
            assert_eq!(
                failures_of(shell, "for n in 1 2; do sh -c 'echo half; exit 3' | cat; done"),
                ["`sh -c 'echo half; exit 3'` exited with code 3 inside a pipe"]
            );
            assert_eq!(failures_of(shell, "x=$(grep -s a /absent | wc -l); echo $x").len(), 1);
            for failing in [
                "{ false; echo unreached; } | cat",
                "exec false | cat",
                "false | tee /dev/null # no pipefail in dash",
                "for n in 1 2; do test $n = 1 & done; wait",
                "true &&\n ! true & sleep 0.1",
                "if true; then false; fi >/dev/null & wait",
                "{ trap 'echo bye' EXIT; false; } | cat",
                "# dash has no pipefail\nfalse | cat",
                "for x in a; do [ $x = a ] && false; done | cat",
            ] {
                assert_eq!(failures_of(shell, failing).len(), 1, "{failing}");
            }
        }
    }

    #[test]
    fn a_pipe_that_another_shell_reads_is_not_passed_over_in_silence() {
        let is_blind = |argv: &[&str]| {
            let argv: Vec<String> = argv.iter().map(|word| (*word).to_owned()).collect();
            ShellWatch::of(&argv, ScriptPlace::Host, None, || Ok(tempfile::tempdir().unwrap()))
                .unwrap()
                .is_blind
        };
        assert!(is_blind(&["env", "A=1", "sh", "-c", "a | b"]));
        assert!(is_blind(&["sh", "-c", "bash -c 'a | b'"]));
        assert!(!is_blind(&["sh", "-c", "bash -eo pipefail -c 'a | b'"]));
        assert!(!is_blind(&["sh", "-c", "bash -c 'a || b' | grep 'c|d'"]));
        assert!(!is_blind(&["grep", "-c", "a|b"]));
    }
}
