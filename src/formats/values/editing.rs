//! Gives one key of a file another value, and keeps the rest of the text if it can.
//!
//! Invariant: an edit counts only after its result has been read back, and has the new value at that key.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

use super::{NestedValue, ValueFileError, ValueFormat, reading};
use crate::formats::yaml::YamlValue;

/// What an edit may cost if the value has no text of its own, as behind an alias.
#[derive(Clone, Copy, PartialEq)]
pub enum EditedFile {
    /// The result is a copy for one run, and may lose its comments and anchors.
    Copy,
    /// The result takes the place of the user's file, so such an edit is refused.
    Original,
}

/// Returns `text` with `value` at `key`, which must be there.
pub fn with_value(
    text: &str,
    format: ValueFormat,
    key: &str,
    value: &NestedValue,
    edited_file: EditedFile,
) -> Result<String, ValueFileError> {
    let mut whole = NestedValue::parse_table(text, format)?;
    whole.require(key)?;
    let (names, _) = whole.locate(key).expect("it was just found");
    let spelled = value.spelled(format);
    let has_new_value = |edited: &str| {
        let reread = NestedValue::parse_table(edited, format);
        reread.is_ok_and(|reread| reread.require(key).is_ok_and(|found| found.spelled(format) == spelled))
    };

    let span =
        if format == ValueFormat::Toml { span_in_toml(text, &names) } else { span_in_yaml(text, &names) };
    if let Some(span) = span {
        // A key with no value has nothing after its colon.
        let space = if span.is_empty() { " " } else { "" };
        let edited = format!("{}{space}{spelled}{}", &text[..span.start], &text[span.end..]);
        if has_new_value(&edited) {
            return Ok(edited);
        }
    }

    if edited_file == EditedFile::Original {
        return Err(ValueFileError::Unwritable { key: key.to_owned() });
    }
    // The value has no text of its own, as behind an alias. So the whole file is written anew, without its comments.
    replace(&mut whole, &names, value);
    let rewritten = spelled_as_file(&whole, format);
    let is_faithful = NestedValue::parse_table(&rewritten, format)
        .is_ok_and(|reread| reread.spelled(format) == whole.spelled(format));
    if is_faithful { Ok(rewritten) } else { Err(ValueFileError::Unwritable { key: key.to_owned() }) }
}

fn replace(tree: &mut NestedValue, names: &[String], value: &NestedValue) {
    let Some((name, later_names)) = names.split_first() else {
        *tree = value.clone();
        return;
    };
    let child = match tree {
        NestedValue::Table(entries) => {
            entries.iter_mut().find(|(own, _)| own == name).map(|(_, child)| child)
        }
        NestedValue::List(items) => name.parse().ok().and_then(|position: usize| items.get_mut(position)),
        _ => None,
    };
    replace(child.expect("the names were found in this tree"), later_names, value);
}

/// Writes each key of the top table on a line of its own, where the format allows that.
fn spelled_as_file(whole: &NestedValue, format: ValueFormat) -> String {
    let (NestedValue::Table(entries), ValueFormat::Yaml | ValueFormat::Toml) = (whole, format) else {
        return whole.spelled(format) + "\n";
    };
    let mut text = String::new();
    for entry in entries {
        let in_braces = NestedValue::Table(vec![entry.clone()]).spelled(format);
        text += &in_braces[1..in_braces.len() - 1];
        text.push('\n');
    }
    text
}

fn span_in_toml(text: &str, names: &[String]) -> Option<Range<usize>> {
    let top = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let mut value = &top;
    let mut span = None;
    for name in names {
        let child = match value {
            DeValue::Array(items) => items.get(name.parse::<usize>().ok()?)?,
            table => table.get(name.as_str())?,
        };
        span = Some(child.span());
        value = child.get_ref();
    }
    span
}

/// Finds the bytes of a value in YAML, or in JSON, which is nearly always YAML too.
fn span_in_yaml(text: &str, names: &[String]) -> Option<Range<usize>> {
    let root = reading::yaml_root(text).ok()??;
    let mut node = &root;
    for name in names {
        let child = match &node.value {
            YamlValue::Sequence(items) => items.get(name.parse::<usize>().ok()?)?,
            YamlValue::Mapping(entries) => {
                let is_named = |key: &YamlValue| matches!(key, YamlValue::Plain(own) | YamlValue::Quoted(own) if own == name);
                &entries.iter().find(|(key, _)| is_named(&key.value))?.1
            }
            YamlValue::Plain(_) | YamlValue::Quoted(_) => return None,
        };
        // What lies behind an alias has the place of its anchor, which other keys share.
        if child.characters.start < node.characters.start {
            return None;
        }
        node = child;
    }
    let byte_at = |character: usize| text.char_indices().nth(character).map_or(text.len(), |(at, _)| at);
    let end = byte_at(node.characters.end);
    let mut own_text = text.get(byte_at(node.characters.start)..end)?;
    // An anchor stays, so that its aliases get the new value too.
    if let Some((_, value)) = own_text.strip_prefix('&').and_then(|anchored| anchored.split_once(' ')) {
        own_text = value.trim_start_matches(' ');
    }
    if matches!(&node.value, YamlValue::Plain(own) if own.is_empty()) {
        let after_colon = end + usize::from(text[end..].starts_with(':'));
        return Some(after_colon..after_colon);
    }
    let start = end - own_text.len();
    // A block ends only where the next key starts.
    Some(start..start + without_comment(own_text).trim_end().len())
}

/// The parser counts a comment after a closing quote or bracket as part of the value. It starts at the first `#` before
/// which the value is whole.
fn without_comment(text: &str) -> &str {
    const MOST_TRIES: usize = 20;
    if !text.starts_with(['"', '\'', '[', '{']) {
        return text;
    }
    let mut starts = text.match_indices('#').map(|(at, _)| &text[..at]).take(MOST_TRIES);
    starts.find(|start| NestedValue::parse(start, ValueFormat::Yaml).is_ok()).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, format: ValueFormat, key: &str, typed: &str) -> String {
        match with_value(text, format, key, &NestedValue::typed(typed).unwrap(), EditedFile::Copy) {
            Ok(text) => text,
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn only_the_value_changes() {
        use ValueFormat::{Json, Toml, Yaml};
        assert_eq!(
            edited("# é\r\na:\r\n  b: 1 # so\r\n", Yaml, "a.b", "1e-5"),
            "# é\r\na:\r\n  b: 1.0e-05 # so\r\n"
        );
        assert_eq!(edited("a: 'x' # so\nb: 1\n", Yaml, "a", "c: d # e"), "a: \"c: d # e\" # so\nb: 1\n");
        assert_eq!(edited("a: &x 1 # so\nb: *x\n", Yaml, "a", "2"), "a: &x 2 # so\nb: *x\n");
        assert_eq!(edited("a:\nb: 1 # so\n", Yaml, "a", "2"), "a: 2\nb: 1 # so\n");
        assert_eq!(edited("a: 'it''s' # so", Yaml, "a", "1"), "a: 1 # so");
        assert_eq!(edited(r#"a: "\"\\" # "so""#, Yaml, "a", "1"), r#"a: 1 # "so""#);
        assert_eq!(edited("a: [1, 2] # so\n", Yaml, "a", "[3]"), "a: [3] # so\n");
        assert_eq!(edited("[a] # so\nb = [1, 2]\n", Toml, "a.b.1", "x"), "[a] # so\nb = [1, \"x\"]\n");
        assert_eq!(edited("{\n \"a\": 1\n}", Json, "a", "no"), "{\n \"a\": \"no\"\n}");
        assert_eq!(edited("a = 1", Toml, "a", "null"), "that value cannot be written in place of its a");
        assert_eq!(edited("a: 1", Yaml, "b", "1"), "it has no key b");
    }

    #[test]
    fn a_value_behind_an_alias_changes_alone() {
        let text = "a: &a {x: 1}\nb: *a\nc: {<<: *a}\nd:\n";
        let values = |key| {
            let edited = edited(text, ValueFormat::Yaml, key, "2");
            NestedValue::parse_table(&edited, ValueFormat::Yaml).unwrap().spelled(ValueFormat::Yaml)
        };
        assert_eq!(values("b.x"), "{a: {x: 1}, b: {x: 2}, c: {x: 1}, d: null}");
        assert_eq!(values("c.x"), "{a: {x: 1}, b: {x: 1}, c: {x: 2}, d: null}");
        assert_eq!(values("a.x"), "{a: {x: 2}, b: {x: 2}, c: {x: 2}, d: null}");
        assert!(
            with_value(
                text,
                ValueFormat::Yaml,
                "b.x",
                &NestedValue::typed("2").unwrap(),
                EditedFile::Original
            )
            .is_err()
        );
        assert_eq!(values("d"), "{a: {x: 1}, b: {x: 1}, c: {x: 1}, d: 2}");
    }
}
