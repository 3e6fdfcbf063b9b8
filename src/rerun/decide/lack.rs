//! Reads from a failed rerun's last words whether it was stopped for want of a package or a program.
//!
//! Invariant: only what ended the rerun counts. A failed import that the command got over excuses no later failure.

use std::fmt;

use ledger_schema::body::Environment;

const NO_MODULE: &str = "No module named ";
/// The code with which a shell exits if it cannot find a program.
const NOT_FOUND_CODE: i32 = 127;

/// A Python package that the recorded run had, and a rerun had not.
#[derive(Debug, PartialEq, Eq)]
pub struct LackingPackage {
    pub name: String,
    pub version: String,
}

impl fmt::Display for LackingPackage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}

/// Returns the line that tells why a command ended. `make` only passes on the failure of what it started.
fn final_line(lines: &[String]) -> Option<&str> {
    let is_from_make = |line: &str| line.starts_with("make") && line.contains(": *** ");
    lines.iter().map(|line| line.trim()).rfind(|line| !line.is_empty() && !is_from_make(line))
}

/// Returns the top-level module whose import ended a Python program that printed `lines` last.
pub fn unfound_module(lines: &[String]) -> Option<&str> {
    let last = final_line(lines)?;
    if let Some(module) = module_named_in(last) {
        return Some(module);
    }
    // A library may catch the error, and raise one of its own that says what to install.
    if !last.starts_with("ImportError: ") {
        return None;
    }
    let is_link =
        |line: &String| line.starts_with("During handling of") || line.starts_with("The above exception");
    let link = lines.iter().rposition(is_link)?;
    module_named_in(final_line(&lines[..link])?)
}

fn module_named_in(line: &str) -> Option<&str> {
    let (before, after) = line.split_once(NO_MODULE)?;
    // With `-m`, it is the interpreter that speaks, under its own path.
    let speaker = before.split(": ").next()?.rsplit('/').next()?;
    if speaker != "ModuleNotFoundError" && !speaker.starts_with("python") {
        return None;
    }
    after.trim_start_matches('\'').split(['\'', '.', ';']).next()
}

/// Returns the package that gave the `recorded` run its `module`, if the `present` environment lacks that package.
pub fn package_of(module: &str, recorded: &Environment, present: &Environment) -> Option<LackingPackage> {
    let same_name = module.to_lowercase().replace('_', "-");
    for (name, version) in &recorded.packages {
        let other_modules = recorded.modules.get(name).map(Vec::as_slice).unwrap_or_default();
        let has_module = *name == same_name || other_modules.iter().any(|other| other == module);
        if has_module && !present.packages.contains_key(name) {
            return Some(LackingPackage { name: name.clone(), version: version.clone() });
        }
    }
    None
}

/// Returns the program that a command sought on its PATH in vain, if that is its last word.
pub fn unfound_program(lines: &[String], exit_code: Option<i32>) -> Option<&str> {
    let last = final_line(lines)?;
    let name = match last.strip_prefix("FileNotFoundError: [Errno 2] No such file or directory: ") {
        Some(quoted) => {
            // Python says the same of a file to read, so the error must come from its code that starts programs.
            let last_frame = lines.iter().rfind(|line| line.trim_start().starts_with("File \""))?;
            if !last_frame.ends_with("in _execute_child") {
                return None;
            }
            quoted
        }
        None => program_named_in(last, exit_code)?,
    };
    let name = name.trim_matches(['\'', '‘', '’']);
    // A path names a file that the stage should have declared, and no program of the host.
    if name.is_empty() || name.contains('/') { None } else { Some(name) }
}

/// Returns the program of which a shell or `env` says in `line` that it was not found.
fn program_named_in(line: &str, exit_code: Option<i32>) -> Option<&str> {
    let (before, complaint) = line.rsplit_once(": ")?;
    let (speaker, name) = before.rsplit_once(": ")?;
    let is_about_program = match complaint {
        "command not found" => true,
        "No such file or directory" => speaker == "env" || speaker.ends_with("/env"),
        // Any program may say this of anything. dash puts the number of the script's line before it.
        "not found" => {
            let has_line_number =
                speaker.rsplit_once(": ").is_some_and(|(_, line)| line.parse::<u32>().is_ok());
            has_line_number || exit_code == Some(NOT_FOUND_CODE)
        }
        _ => false,
    };
    if is_about_program { Some(name) } else { None }
}

/// Says whether any of `lines` complains that the module or program `name` is missing.
pub fn was_missed_in(lines: &[String], name: &str) -> bool {
    let complaints = [NO_MODULE, "not found", "No such file or directory"];
    lines.iter().any(|line| line.contains(name) && complaints.iter().any(|words| line.contains(words)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stage::testing::environment;

    fn lines(text: &str) -> Vec<String> {
        text.lines().map(str::to_owned).collect()
    }

    #[test]
    fn only_an_import_that_ended_the_program_counts() {
        let unfound = "ModuleNotFoundError: No module named 'yaml.loader'";
        for text in [
            format!("Traceback (most recent call last):\n{unfound}\n"),
            format!("{unfound}\nmake: *** [Makefile:2: all] Error 1"),
            format!(
                "{unfound}\n\nDuring handling of the above exception, another\n\nImportError: install it"
            ),
            "/usr/bin/python3: No module named yaml".to_owned(),
        ] {
            assert_eq!(unfound_module(&lines(&text)), Some("yaml"), "{text}");
        }
        for text in [
            format!("{unfound}\nZeroDivisionError: division by zero"),
            format!("{unfound}\nImportError: cannot import name 'load'"),
            format!("{unfound}\n\nDuring handling of the above exception, another\n\nKeyError: 1"),
            "AssertionError: No module named 'yaml'".to_owned(),
        ] {
            assert_eq!(unfound_module(&lines(&text)), None, "{text}");
        }
    }

    #[test]
    fn a_package_is_lacking_only_if_it_was_recorded_has_the_module_and_is_gone() {
        let mut recorded = environment();
        recorded.packages =
            [("pyyaml", "6.0"), ("my-lib", "1")].map(|(name, version)| (name.into(), version.into())).into();
        recorded.modules.insert("pyyaml".into(), vec!["yaml".into()]);
        let bare = environment();
        assert_eq!(package_of("yaml", &recorded, &bare).unwrap().to_string(), "pyyaml 6.0");
        assert_eq!(package_of("My_lib", &recorded, &bare).unwrap().to_string(), "my-lib 1");
        assert_eq!(package_of("helper", &recorded, &bare), None);
        assert_eq!(package_of("yaml", &recorded, &recorded), None);
    }

    #[test]
    fn only_a_search_of_the_path_that_ended_the_command_counts() {
        let python = "FileNotFoundError: [Errno 2] No such file or directory: 'tool'";
        for (text, code) in [
            ("run.sh: 3: tool: not found".to_owned(), 127),
            ("run.sh: 3: tool: not found".to_owned(), 0),
            ("run.sh: line 3: tool: command not found".to_owned(), 127),
            ("/usr/bin/env: ‘tool’: No such file or directory".to_owned(), 127),
            (format!("  File \"subprocess.py\", line 1, in _execute_child\n{python}"), 1),
        ] {
            assert_eq!(unfound_program(&lines(&text), Some(code)), Some("tool"), "{text}");
        }
        for (text, code) in [
            ("KeyError: tool: not found".to_owned(), 1),
            ("run.sh: 3: tool: not found\nbad data".to_owned(), 1),
            ("run.sh: 3: ./tool: not found".to_owned(), 127),
            ("bash: run.sh: No such file or directory".to_owned(), 127),
            (format!("  File \"train.py\", line 1, in <module>\n{python}"), 1),
        ] {
            assert_eq!(unfound_program(&lines(&text), Some(code)), None, "{text}");
        }
    }
}
