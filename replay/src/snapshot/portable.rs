//! Takes absolute paths, which differ from machine to machine, out of a spec's text.

use serde_json::Value;

use crate::history::Success;

/// Rewrites every string: the project's folder becomes `.`, and any other absolute path `…/NAME`.
pub(super) fn strip_paths(value: &mut Value, run: &Success) {
    let environment = &run.started.environment;
    let inputs = run.spec().inputs.iter().map(|input| input.as_str());
    let programs = environment.executables.iter().map(|program| program.path.as_str());
    let mut outside: Vec<_> = inputs.chain(programs).filter(|path| path.starts_with('/')).collect();
    // One path may be the start of another, so the longest is tried first.
    outside.sort_by_key(|path| std::cmp::Reverse(path.len()));
    rewrite(value, &|text| strip(text, &environment.project, &outside));
}

fn rewrite(value: &mut Value, with: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = with(text),
        Value::Array(items) => {
            for item in items {
                rewrite(item, with);
            }
        }
        Value::Object(fields) => {
            for field in fields.values_mut() {
                rewrite(field, with);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn ends_word(c: char) -> bool {
    c.is_whitespace() || "\"'`=:,;|&<>()".contains(c)
}

/// Whether `text` starts with the whole of `path`, and not with a longer name that merely begins like it.
fn starts_with_path(text: &str, path: &str) -> bool {
    let Some(rest) = text.strip_prefix(path) else { return false };
    rest.chars().next().is_none_or(|next| next == '/' || ends_word(next))
}

/// Whether a word that starts with a slash is a path which may differ between machines.
fn is_machine_path(word: &str) -> bool {
    // A lone slash divides, two slashes start the host of a URL, and devices have the same names everywhere.
    word.len() > 1 && !word.starts_with("//") && !word.starts_with("/dev/")
}

/// Rewrites the absolute paths in one text. A path in `known` may hold spaces. Any other ends where its word does.
fn strip(mut text: &str, project: &str, known: &[&str]) -> String {
    let mut stripped = String::new();
    while let Some(slash) = text.find('/') {
        stripped += &text[..slash];
        text = &text[slash..];
        let word = text.split(ends_word).next().unwrap_or(text);
        let slash_starts_word = stripped.chars().next_back().is_none_or(ends_word);

        if !slash_starts_word || !is_machine_path(word) {
            stripped += word;
            text = &text[word.len()..];
        } else if starts_with_path(text, project) {
            stripped.push('.');
            text = &text[project.len()..];
        } else {
            let path = known.iter().copied().find(|path| starts_with_path(text, path)).unwrap_or(word);
            let last_part = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
            stripped += "…/";
            stripped += last_part;
            text = &text[path.len()..];
        }
    }
    stripped + text
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_absolute_paths_are_touched() {
        let strip = |text| super::strip(text, "/p", &[]);
        for text in ["a/b/c", "6 / 2", "https://example.org/a", "s/a/b/", "10.24432/C5CW21"] {
            assert_eq!(strip(text), text);
        }
        assert_eq!(strip("cp /p/a /pa/b/c; cd /p"), "cp ./a …/c; cd .");
    }
}
