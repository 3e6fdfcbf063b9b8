//! Writes the shell code with which a script reports. All of it stays on the lines where it is put, so that the
//! shell's messages have the right line numbers.

use std::cmp::Reverse;

use ledger_schema::body::Background;

use super::watched::WatchedCommand;
use crate::host::runners::local::{IDLE_SECONDS, WATCHED_SCRIPT_START};

/// The word in the report which says that processes were left in a container.
pub const OUTLIVED: &str = "outlived";

/// Sets the exit trap for a command, and leaves `$?` as that command would have found it.
const WATCH_FUNCTION: &str = r#"stagelog_watch() { trap "stagelog_report $1 \$?" EXIT; return $2; }; "#;

/// Is called after a loop. Under `set -e`, a failure inside it would have ended the subshell before. So the code 1
/// comes from a last test that was false.
const LOOP_FUNCTION: &str = "stagelog_looped() { case $1,$- in 1,*e*) trap - EXIT;; esac; return $1; }; ";

/// Returns the functions with which a rewritten script starts.
pub fn functions(report_path: &str) -> String {
    let report_path = report_path.replace('\'', r"'\''");
    let report = format!("{{ [ $2 = 0 ] || echo $1 $2 >>'{report_path}' || :; }}");
    format!("{WATCHED_SCRIPT_START} {report}; {WATCH_FUNCTION}{LOOP_FUNCTION}")
}

/// Puts each of the `watched` commands into a subshell that reports how it ended.
pub fn with_traps(script: &str, watched: &[WatchedCommand]) -> String {
    let mut insertions = Vec::new();
    for (number, command) in watched.iter().enumerate() {
        // Before `&&`, a status other than 0 does not end a shell that has `set -e`.
        let mut before = format!(" ( stagelog_watch {number} $? && :; ");
        let mut after = " ) ";
        if command.text.contains("exec") || command.text.contains("trap") {
            // Either would do away with our trap, unless it has a subshell of its own.
            before += "( ";
            after = " ) ) ";
        } else if command.is_loop_with_test() {
            after = "; stagelog_looped $? ) ";
        }
        // Of two commands that start together, the longer holds the other. No two end together.
        insertions.push((command.range.start, Reverse(command.range.len()), before));
        insertions.push((command.range.end, Reverse(usize::MAX), after.to_owned()));
    }
    insertions.sort();

    let mut rewritten = String::new();
    let mut copied = 0;
    for (at, _, insertion) in insertions {
        rewritten += &script[copied..at];
        rewritten += &insertion;
        copied = at;
    }
    rewritten + &script[copied..]
}

/// Returns the command that makes a script in a container wait for its background work when it succeeds.
pub fn container_exit_trap(background: Option<Background>) -> String {
    // `kill -0 -1` sends no signal. It succeeds while the container has a process besides this shell and its init.
    let others_live = "kill -0 -1 2>/dev/null";
    let wait = match background {
        Some(Background::Stop) => return String::new(),
        Some(Background::Wait) => format!("wait; while {others_live} && sleep 1; do :; done"),
        _ => format!(
            "n=0; while {others_live} && [ $n -lt {IDLE_SECONDS} ]; do sleep 1 || :; n=$((n+1)); done; \
             if {others_live}; then stagelog_report {OUTLIVED} 1; fi"
        ),
    };
    format!("trap 'if [ $? = 0 ]; then {wait}; fi' EXIT; ")
}
