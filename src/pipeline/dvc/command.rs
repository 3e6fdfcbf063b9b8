//! Makes one script of the commands of a stage. DVC gives each a shell of its own, and judges it by its last exit code.

/// These first words change the shell that runs them, or end it.
const SHELL_CHANGERS: [&str; 18] = [
    "pushd", "popd", "eval", "alias", "trap", "shopt", "declare", "cd", "export", "source", ".", "set",
    "unset", "exit", "exec", "umask", "ulimit", "!",
];
/// DVC runs the user's own shell, which is mostly bash. These signs show that a command relies on that.
const SIGNS_OF_BASH: [&str; 11] =
    ["[[", "source ", "<(", ">(", "&>", "|&", "$'", "<<<", "pushd ", "echo -e", "pipefail"];

pub fn script(commands: &[String]) -> String {
    let mut lines = Vec::new();
    for command in commands {
        // Our shell stops at the first failure, where DVC's goes on to what follows a semicolon.
        let line = if command.contains([';', '\n']) { format!("set +e; {command}") } else { command.clone() };
        if commands.len() == 1 || is_simple(&line) {
            lines.push(line);
        } else if line.contains(['#', '\n']) {
            lines.push(format!("(\n{line}\n)"));
        } else {
            lines.push(format!("( {line} )"));
        }
    }
    lines.join("\n")
}

/// Says whether a command leaves its shell as it is, and stops a script if it fails.
fn is_simple(command: &str) -> bool {
    let first_word = command.split_whitespace().next().unwrap_or_default();
    !command.contains([';', '&', '\n'])
        && !command.contains("||")
        && !first_word.contains('=')
        && !SHELL_CHANGERS.contains(&first_word)
}

pub fn needs_bash(script: &str) -> bool {
    let expands_braces = script.split_whitespace().any(|word| {
        let mut insides = word.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
        !word.contains(['"', '\'']) && insides.any(|inside| inside.contains(',') || inside.contains(".."))
    });
    expands_braces || SIGNS_OF_BASH.iter().any(|sign| script.contains(sign))
}
