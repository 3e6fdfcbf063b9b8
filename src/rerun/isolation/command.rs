//! Gives a rerun's command its variables, and checks that it can run apart from the live files.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::manifest::Node;
use stagelog_replay::history::Success;

use crate::{
    base::{
        error::Result,
        os,
        os::{files, files::os_path},
    },
    host::{
        environment::{pins::THREAD_COUNTS, programs, variables},
        runners::Launch,
    },
    rerun::{RerunError, mirror::Mirror},
    store::objects::Scan,
};

/// Programs need these variables to find their own files, so they keep the values of the user who replays.
const PERSONAL_VARIABLES: &[&str] = &["HOME", "USER", "LOGNAME"];
/// A larger file is data, and is not searched for paths.
const LONGEST_SCRIPT_BYTES: u64 = 1 << 20;

/// Refuses an input that spells out a live path. A rewrite reaches only the command's own text, so a script that
/// names the path would escape it.
pub fn check_no_input_names_rewritten_paths(
    mirror: &Mirror<'_>,
    launch: &Launch,
    inputs: &[Scan],
) -> Result<()> {
    if launch.rewrites.is_empty() {
        return Ok(());
    }
    for input in inputs {
        for file in files_of(input, mirror) {
            let Some(text) = read_script(&file) else { continue };
            if launch.rewritten(&text) != text {
                let rewritten_paths = launch.rewrites.iter().map(|(from, _)| from);
                let paths = rewritten_paths.filter(|path| text.contains(*path)).cloned().collect();
                return Err(
                    RerunError::InputNamesLivePaths { input: input.artifact.path.clone(), paths }.into()
                );
            }
        }
    }
    Ok(())
}

/// Returns where the regular files of an input are in the mirror.
fn files_of(input: &Scan, mirror: &Mirror<'_>) -> Vec<PathBuf> {
    let place = mirror.workspace().locate(&input.artifact.path);
    let Some(manifest) = &input.manifest else { return vec![place] };
    let mut files = Vec::new();
    for (name, node) in manifest {
        if matches!(node, Node::File { .. }) {
            files.push(place.join(os_path(name)));
        }
    }
    files
}

/// Returns the text of a file, or `None` if it is too large for a script or cannot be read as UTF-8.
fn read_script(file: &Path) -> Option<String> {
    if file.metadata().ok()?.len() > LONGEST_SCRIPT_BYTES {
        return None;
    }
    fs::read_to_string(file).ok()
}

/// Returns all variables of the command, and makes its folder for temporary files. Of two variables with one
/// name, the later counts.
pub fn variables(
    run: &Success,
    mirror: &Mirror<'_>,
    launch: &Launch,
    threads: Option<usize>,
) -> Result<Vec<(OsString, OsString)>> {
    let environment = &run.started.environment;
    let present = variables::allowed(std::env::vars_os().collect());
    let mut recorded =
        variables::for_replay(&environment.variables, &present, Path::new(&environment.project));
    // On another machine, programs may be in other places, so the present PATH follows the recorded one.
    let search_paths: Vec<_> =
        [recorded.remove("PATH"), os::variable("PATH")].into_iter().flatten().collect();
    let search_path = search_paths.join(":");
    if !search_path.is_empty() {
        recorded.insert("PATH".to_owned(), search_path);
    }
    for value in recorded.values_mut() {
        *value = launch.rewritten(value);
    }
    if let Some(threads) = threads {
        for &name in THREAD_COUNTS.iter() {
            recorded.insert(name.to_owned(), threads.to_string());
        }
    }

    let mut variables: Vec<(OsString, OsString)> =
        recorded.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let secrets = run.spec().secrets.iter().map(String::as_str);
    for name in PERSONAL_VARIABLES.iter().copied().chain(secrets) {
        if let Some(value) = std::env::var_os(name) {
            variables.push((name.into(), value));
        }
    }
    let temporary = mirror.scratch().join("tmp");
    files::create_folder(&temporary)?;
    variables.push(("TMPDIR".into(), temporary.into()));
    Ok(variables)
}

/// Refuses a stage whose programs are not on this machine. Its failure would say nothing against the stage.
pub fn check_programs_are_here(run: &Success, mirror: &Mirror<'_>, launch: &Launch) -> Result<()> {
    let environment = &run.started.environment;
    let search_path = launch.allowed_variables().remove("PATH");
    for program in &environment.executables {
        let path = Path::new(&program.path);
        let is_in_project = path.strip_prefix(&environment.project).is_ok_and(|inside| {
            mirror.live().root().join(inside).exists() || mirror.workspace().root().join(inside).exists()
        });
        if is_in_project || path.exists() {
            continue;
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if programs::resolve(&name, Path::new("/"), search_path.as_deref()).is_none() {
            return Err(RerunError::ProgramMissing { path: program.path.clone() }.into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_short_text_is_taken_for_a_script() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("input");
        assert_eq!(read_script(&file), None);
        fs::write(&file, "cat /data/a").unwrap();
        assert_eq!(read_script(&file).unwrap(), "cat /data/a");
        fs::write(&file, [0xff, 0xfe]).unwrap();
        assert_eq!(read_script(&file), None);
        fs::write(&file, vec![b'a'; LONGEST_SCRIPT_BYTES as usize + 1]).unwrap();
        assert_eq!(read_script(&file), None);
    }
}
