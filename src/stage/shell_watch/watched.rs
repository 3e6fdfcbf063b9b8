//! Decides which commands of a script are watched, and which of their exit codes are failures.

use std::ops::Range;

use crate::{base::text, formats::shell::ScriptOutline, stage::HiddenFailure};

/// A command ends with this code if a later one, such as `head`, has read enough.
const READER_HAS_GONE: i32 = 128 + libc::SIGPIPE;

/// Python, Node and `xargs` do not die of a broken pipe. They fail with one of these codes, and say why.
const CODES_OF_BROKEN_PIPE: [i32; 3] = [1, 120, 125];

/// A command in the background has these codes if it was asked to end.
const CODES_OF_STOP: [i32; 3] = [128 + libc::SIGHUP, 128 + libc::SIGINT, 128 + libc::SIGTERM];

/// These programs answer "no match" or "different" with the exit code 1, and report an error with 2.
const ANSWER_WITH_ONE: [&str; 8] = ["grep", "egrep", "fgrep", "zgrep", "rg", "pgrep", "diff", "cmp"];

/// These programs may end before they have read all.
const EARLY_READERS: [&str; 5] = ["head", "grep", "sed", "awk", "read"];

/// In a pipe, bash lets these commands see the state of the main shell, which they would not in a further subshell.
const ASK_THE_SHELL: [&str; 4] = ["jobs", "trap", "times", "history"];

/// A script with one of these looks after its background work, and needs the ids of the commands themselves.
const MANAGE_JOBS: [&str; 5] = ["jobs", "kill", "pkill", "killall", "disown"];

const LONGEST_COMMAND_CHARS: usize = 80;

pub struct WatchedCommand {
    /// Where it stands in the script.
    pub range: Range<usize>,
    pub text: String,
    role: CommandRole,
}

enum CommandRole {
    /// It writes into a pipe. If it `has_early_reader`, a program after it may stop reading before the end.
    Piped {
        has_early_reader: bool,
    },
    Background,
}

impl WatchedCommand {
    fn new(script: &str, range: &Range<usize>, role: CommandRole) -> Self {
        Self { range: range.clone(), text: script[range.clone()].trim().to_owned(), role }
    }

    pub fn is_loop_with_test(&self) -> bool {
        ["for", "while", "until"].contains(&self.program()) && self.text.contains("] &&")
    }

    /// Returns the failure that an exit code shows, unless it is usual and no sign that work was left undone.
    pub fn failure(&self, code: i32, saw_broken_pipe: bool) -> Option<HiddenFailure> {
        if code == READER_HAS_GONE || (code == 1 && ANSWER_WITH_ONE.contains(&self.program())) {
            return None;
        }
        let command = text::abridged(&self.text, LONGEST_COMMAND_CHARS);
        match self.role {
            CommandRole::Piped { has_early_reader } => {
                let lost_its_reader =
                    has_early_reader && saw_broken_pipe && CODES_OF_BROKEN_PIPE.contains(&code);
                if lost_its_reader { None } else { Some(HiddenFailure::InPipe { command, code }) }
            }
            CommandRole::Background if CODES_OF_STOP.contains(&code) => None,
            CommandRole::Background => Some(HiddenFailure::InJob { command, code }),
        }
    }

    /// Returns the name of the program that the command starts, or of git's subcommand.
    fn program(&self) -> &str {
        // Words such as `A=1` before a program set its variables.
        let mut words = self.text.split_whitespace().skip_while(|word| word.contains('=') || *word == "git");
        words.next().unwrap_or_default().rsplit('/').next().unwrap_or_default()
    }
}

/// Returns the commands that write into a pipe.
pub fn in_pipes(script: &str, outline: &ScriptOutline) -> Vec<WatchedCommand> {
    let mut commands = Vec::new();
    for range in &outline.piped {
        let readers =
            script[range.end..].trim_start_matches(['|', ' ', '\n']).lines().next().unwrap_or_default();
        let has_early_reader = has_any_word(readers, &EARLY_READERS);
        let command = WatchedCommand::new(script, range, CommandRole::Piped { has_early_reader });
        if !ASK_THE_SHELL.contains(&command.program()) {
            commands.push(command);
        }
    }
    commands
}

/// Returns the commands that are started with `&`, unless the script looks after them itself.
pub fn in_background(script: &str, outline: &ScriptOutline) -> Vec<WatchedCommand> {
    if script.contains("$!") || script.contains("${!}") || has_any_word(script, &MANAGE_JOBS) {
        return Vec::new();
    }
    outline
        .background
        .iter()
        .map(|range| WatchedCommand::new(script, range, CommandRole::Background))
        .collect()
}

/// Says whether a command turns `pipefail` on, or reads the exit codes of a pipe.
pub fn minds_pipes(argv: &[String]) -> bool {
    let words: Vec<&str> = argv.iter().flat_map(|argument| argument.split_whitespace()).collect();
    let sets_pipefail =
        |pair: &[&str]| pair[0].starts_with('-') && pair[0].ends_with('o') && pair[1].starts_with("pipefail");
    let reads_codes = |word: &&str| word.contains("$PIPESTATUS") || word.contains("${PIPESTATUS");
    words.windows(2).any(sets_pipefail) || words.iter().any(reads_codes)
}

pub fn may_have_pipe(script: &str) -> bool {
    script.replace("||", "").contains('|')
}

/// Says whether a script hands a quoted script with a pipe to another shell.
pub fn has_pipe_in_inner_shell(script: &str) -> bool {
    for start in ["sh -c ", "sh -ec ", "sh -lc "] {
        for rest in script.split(start).skip(1) {
            for quote in ['\'', '"'] {
                if let Some(quoted) = rest.strip_prefix(quote)
                    && quoted.split(quote).next().is_some_and(may_have_pipe)
                {
                    return true;
                }
            }
        }
    }
    false
}

fn has_any_word(text: &str, wanted: &[&str]) -> bool {
    let mut words = text.split(|letter: char| !letter.is_alphanumeric() && !"_-.".contains(letter));
    words.any(|word| wanted.contains(&word))
}
