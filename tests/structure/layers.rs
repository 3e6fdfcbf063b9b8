//! Keeps the layers of `src` apart. `docs/architecture.md` says what each is for.

use regex::Regex;

use crate::source::{SourceFile, rust_files_in};

/// Every module at the top of `src`, from the highest to the lowest. Each may import only those after it. That also
/// rules out any cycle among them.
const LAYERS: &[&str] = &[
    "fuzz", "auditor", "cli", "serve", "views", "rerun", "pipeline", "kinds", "stage", "audit", "store",
    "host", "formats", "base",
];

/// Returns the files of the library's modules. `lib.rs` only lists those, and the programs are crates of their own.
fn module_files() -> Vec<SourceFile> {
    let mut files = rust_files_in("src");
    files.retain(|file| !["src/lib.rs", "src/main.rs"].contains(&file.path.as_str()));
    files.retain(|file| !file.path.starts_with("src/bin/"));
    files
}

/// Returns the names of the modules that lead from the crate's root to a file.
fn module_path(file: &SourceFile) -> Vec<&str> {
    let path = file.path.strip_prefix("src/").unwrap().strip_suffix(".rs").unwrap();
    path.split('/').filter(|&name| name != "mod").collect()
}

fn position(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|&known| known == layer)
}

/// Returns the first name of each path in `text`, which is either one path or a list of paths in braces.
fn first_names(text: &str) -> Vec<&str> {
    let Some(list) = text.strip_prefix('{') else { return vec![first_word(text)] };
    let mut names = vec![first_word(list)];
    let mut depth = 0;
    for (at, character) in list.char_indices() {
        match character {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 => names.push(first_word(&list[at + 1..])),
            _ => {}
        }
    }
    // A comma may follow the last path.
    names.retain(|name| !name.is_empty());
    names
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// Returns the modules at the top of `src` that a file names, by `crate::` or by enough of `super::`.
fn imported_layers(file: &SourceFile) -> Vec<&str> {
    let mut layers = Vec::new();
    let tests_start = file.code.find("mod tests {").unwrap_or(file.code.len());
    for prefix in Regex::new(r"\bcrate::|\b(super::)+").unwrap().find_iter(&file.code) {
        let depth = module_path(file).len() + usize::from(prefix.start() > tests_start);
        let reaches_root = prefix.as_str() == "crate::" || prefix.as_str().matches("super").count() >= depth;
        if reaches_root {
            layers.extend(first_names(&file.code[prefix.end()..]));
        }
    }
    layers
}

/// Describes each import of a file that does not lead down, or stay in its layer.
fn upward_imports(file: &SourceFile) -> Vec<String> {
    let layer = module_path(file)[0];
    let Some(own_position) = position(layer) else { return vec![format!("{} is in no layer", file.path)] };
    let mut problems = Vec::new();
    for imported in imported_layers(file) {
        // A name that is no layer is something that `lib.rs` exports, and so lies above all layers.
        if position(imported).is_none_or(|other| other < own_position) {
            problems.push(format!("{} imports {imported}", file.path));
        }
    }
    problems
}

/// Returns each place below `cli` at which `pattern` matches, outside the unit tests.
fn uses_below_the_command_line(pattern: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).unwrap();
    let mut uses = Vec::new();
    for file in module_files() {
        if position(module_path(&file)[0]) > position("cli") {
            for found in pattern.find_iter(file.without_tests()) {
                uses.push(format!("{}: {}", file.path, found.as_str()));
            }
        }
    }
    uses
}

#[test]
fn every_import_leads_down() {
    let problems: Vec<String> = module_files().iter().flat_map(upward_imports).collect();
    assert!(problems.is_empty(), "move the item to a lower layer, or pass it in: {problems:#?}");
}

#[test]
fn an_upward_import_is_noticed_however_it_is_written() {
    let problems = |path, code| upward_imports(&SourceFile::new(path, code)).join("; ");
    for code in [
        "use crate::stage::Job;",
        "use crate::{base::{a, b}, stage::Job};",
        "use crate::{\n    stage,\n};",
        "fn f() { crate::stage::run() }",
        "use super::super::stage::Job;",
        "mod tests { use super::super::super::stage::Job; }",
    ] {
        assert_eq!(problems("src/store/keys.rs", code), "src/store/keys.rs imports stage", "{code}");
    }
    assert_eq!(problems("src/store/mod.rs", "use super::cli;"), "src/store/mod.rs imports cli");
    assert_eq!(problems("src/store/mod.rs", "use crate::Auditor;"), "src/store/mod.rs imports Auditor");
    assert_eq!(problems("src/misc.rs", ""), "src/misc.rs is in no layer");
    assert_eq!(problems("src/store/keys.rs", "use crate::{base::{stage}, store::x}; use super::stage;"), "");
}

#[test]
fn only_the_command_line_prints() {
    let uses =
        uses_below_the_command_line(r"\b(e?print(ln)?!|dbg!|io::std(out|err)\(|process::exit\(|ExitCode\b)");
    assert!(uses.is_empty(), "return a result, or call `base::notice`: {uses:#?}");
}

#[test]
fn only_the_command_line_gives_hints() {
    // `base::error` declares the trait, and passes a hint on without looking at it.
    let mut uses = uses_below_the_command_line(r"\bHint\b");
    uses.retain(|place| !place.starts_with("src/base/error.rs"));
    assert!(uses.is_empty(), "hints belong in src/cli/hints: {uses:#?}");
}
