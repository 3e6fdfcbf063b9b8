//! Takes absolute paths, which differ from machine to machine, out of a spec's text.

use serde_json::Value;

use crate::history::Success;

/// Rewrites every string: the project's folder becomes `.`, and any other absolute path `…/NAME`.
pub(super) fn strip_paths(value: &mut Value, run: &Success) {
    let environment = &run.started.environment;
    let inputs = run.spec().inputs.iter().map(|input| input.as_str());
    let programs = environment.executables.iter().map(|program| program.path.as_str());
    let mut outside: Vec<_> = inputs.chain(programs).filter(|path| path.starts_with('/')).collect();
    outside.sort_by_key(|path| std::cmp::Reverse(path.len()));
    rewrite(value, &|text| strip(text, &environment.project, &outside));
}

fn rewrite(value: &mut Value, with: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = with(text),
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite(item, with)),
        Value::Object(fields) => fields.values_mut().for_each(|field| rewrite(field, with)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn ends_word(c: char) -> bool {
    c.is_whitespace() || "\"'`=:,;|&<>()".contains(c)
}

/// `known` paths may hold spaces. Any other ends with its word.
fn strip(mut text: &str, project: &str, known: &[&str]) -> String {
    let mut stripped = String::new();
    while let Some(slash) = text.find('/') {
        stripped += &text[..slash];
        text = &text[slash..];
        let starts_with = |path: &str| {
            text.strip_prefix(path)
                .is_some_and(|rest| rest.chars().next().is_none_or(|c| c == '/' || ends_word(c)))
        };
        let word = text.split(ends_word).next().unwrap_or(text);
        let starts_word = stripped.chars().next_back().is_none_or(ends_word);
        // A lone slash divides, two start a URL's host, and devices are everywhere the same.
        let is_path = starts_word && word.len() > 1 && !word.starts_with("//") && !word.starts_with("/dev/");

        let path = if is_path && starts_with(project) {
            stripped.push('.');
            project
        } else if is_path {
            let path = known.iter().copied().find(|path| starts_with(path)).unwrap_or(word);
            stripped += "…/";
            stripped += path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
            path
        } else {
            stripped += word;
            word
        };
        text = &text[path.len()..];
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
