//! Fills in the `{{…}}` of a stage that has `params` or `matrix`.
//!
//! Invariant: no value becomes shell syntax. One that has any special character reaches a script only through a
//! variable, so that even a misjudged quote cannot make a command of it.
//!
//! Checked by `a_value_stays_text_in_any_quotes`.

use std::ops::Range;

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    ExperimentError,
    file_text::{FileText, TomlValue},
};
use crate::{
    base::error::Result,
    formats::{
        shell_quoting::{ShellQuoting, quoting_after},
        values::{NestedValue, ValueFormat},
    },
    stage::command_line,
};

/// Two opening braces that are no placeholder are written so.
pub const ESCAPED_BRACES: &str = "{{{{";

type Filled<T> = Result<T, ExperimentError>;

/// The values that one stage can name.
#[derive(Default)]
pub struct PlaceholderValues {
    /// The values of its point in a sweep. They hide those of the files.
    point: Option<NestedValue>,
    /// What it declares of each parameter file.
    files: Vec<NestedValue>,
    /// Each value that is no text, by its key, as TOML spells it. The parser's values borrow from these.
    literals: Vec<(String, String)>,
    /// Some file could not be read yet, so a name that is not found is left as it stands.
    pub is_incomplete: bool,
}

enum TemplatePiece<'a> {
    Text(&'a str),
    Name(&'a str),
}

/// Splits a text at its placeholders. Braces around anything but a name, as in `{{.Id}}`, are text.
fn pieces(mut text: &str) -> Vec<TemplatePiece<'_>> {
    let mut pieces = Vec::new();
    while let Some(start) = text.find("{{") {
        pieces.push(TemplatePiece::Text(&text[..start]));
        text = &text[start..];
        let inside = &text[2..];
        let name_length = inside.find(|c| !is_part_of_name(c) && c != ' ').unwrap_or(inside.len());
        let name = inside[..name_length].trim();
        if let Some(rest) = text.strip_prefix(ESCAPED_BRACES) {
            pieces.push(TemplatePiece::Text("{{"));
            text = rest;
        } else if is_name(name) && inside[name_length..].starts_with("}}") {
            pieces.push(TemplatePiece::Name(name));
            text = &inside[name_length + 2..];
        } else {
            pieces.push(TemplatePiece::Text("{"));
            text = &text[1..];
        }
    }
    pieces.push(TemplatePiece::Text(text));
    pieces
}

fn is_part_of_name(c: char) -> bool {
    c.is_alphanumeric() || "_-./@".contains(c)
}

/// Says whether a key can stand between braces.
pub fn is_name(key: &str) -> bool {
    !key.is_empty() && !key.starts_with('.') && key.chars().all(is_part_of_name)
}

/// Says whether a shell takes a word as it is, in any quotes and in none.
pub fn is_inert(word: &str) -> bool {
    !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-./:+@%".contains(c))
}

impl PlaceholderValues {
    pub fn set_point(&mut self, point: NestedValue) {
        self.add_literals(&point);
        self.point = Some(point);
    }

    pub fn add_file(&mut self, declared: NestedValue) {
        self.add_literals(&declared);
        self.files.push(declared);
    }

    fn add_literals(&mut self, table: &NestedValue) {
        for (key, value) in table.leaves("") {
            if !matches!(value, NestedValue::Text(_)) {
                self.literals.push((key, value.spelled(ValueFormat::Toml)));
            }
        }
    }

    /// Returns `None` if the value may be in a file that cannot be read yet.
    fn value(&self, name: &str) -> Filled<Option<&NestedValue>> {
        if let Some((_, value)) = self.point.as_ref().and_then(|point| point.locate(name)) {
            return Ok(Some(value));
        }
        let found: Vec<_> = self.files.iter().filter_map(|file| file.locate(name)).collect();
        match found.as_slice() {
            [(_, value)] => Ok(Some(value)),
            [] if self.is_incomplete => Ok(None),
            [] => {
                let leaves = self.point.iter().chain(&self.files).flat_map(|table| table.leaves(""));
                let known = leaves.map(|(key, _)| key).collect();
                Err(ExperimentError::UnknownPlaceholder { name: name.to_owned(), known })
            }
            _ => Err(ExperimentError::AmbiguousPlaceholder { name: name.to_owned() }),
        }
    }

    /// Returns one word for a scalar, and one for each item of a list.
    fn words(&self, name: &str) -> Filled<Vec<String>> {
        let Some(value) = self.value(name)? else { return Ok(vec![format!("_{name}_")]) };
        let words = match value {
            NestedValue::List(items) => items.iter().map(NestedValue::word).collect(),
            scalar => scalar.word().map(|word| vec![word]),
        };
        match words {
            Some(words) if words.iter().all(|word| !word.contains('\0')) => Ok(words),
            _ => Err(ExperimentError::NoWord { name: name.to_owned() }),
        }
    }

    /// Fills in a text that no shell reads. A text that is only the name of a list becomes its items.
    fn texts(&self, template: &str) -> Filled<Vec<String>> {
        if let Some(name) = only_name(template) {
            return self.words(name);
        }
        let mut text = String::new();
        for piece in pieces(template) {
            match piece {
                TemplatePiece::Text(own) => text += own,
                TemplatePiece::Name(name) if matches!(self.value(name)?, Some(NestedValue::List(_))) => {
                    return Err(ExperimentError::NoWord { name: name.to_owned() });
                }
                TemplatePiece::Name(name) => text += &self.words(name)?.concat(),
            }
        }
        Ok(vec![text])
    }

    fn script(&self, template: &str) -> Filled<String> {
        let mut script = FilledScript::default();
        let mut pieces = pieces(template).into_iter().peekable();
        while let Some(piece) = pieces.next() {
            match piece {
                TemplatePiece::Text(own) => script.body += own,
                TemplatePiece::Name(name) => {
                    let precedes_redirection = matches!(pieces.peek(), Some(TemplatePiece::Text(next)) if next.starts_with(['<', '>']));
                    for (position, word) in self.words(name)?.iter().enumerate() {
                        if position > 0 {
                            script.body.push(' ');
                        }
                        script.add_word(name, word, precedes_redirection)?;
                    }
                }
            }
        }
        Ok(script.assignments.concat() + &script.body)
    }
}

fn only_name(template: &str) -> Option<&str> {
    match pieces(template).as_slice() {
        [TemplatePiece::Text(""), TemplatePiece::Name(name), TemplatePiece::Text("")] => Some(name),
        _ => None,
    }
}

#[derive(Default)]
struct FilledScript {
    /// The lines that come before the user's own, and set a variable each.
    assignments: Vec<String>,
    body: String,
}

impl FilledScript {
    fn add_word(&mut self, name: &str, word: &str, precedes_redirection: bool) -> Filled<()> {
        let quoting = quoting_after(&self.body);
        // In `echo 2>file`, the number would name a descriptor.
        let needs_quotes = precedes_redirection && quoting == ShellQuoting::Unquoted;
        // A backslash would escape the first character of whatever is put here.
        let backslashes = self.body.len() - self.body.trim_end_matches('\\').len();
        if backslashes % 2 == 1 && !is_inert(word) && quoting != ShellQuoting::Single {
            return Err(ExperimentError::UnsafePlace { name: name.to_owned() });
        }
        // Even a plain word could lengthen the name of a variable, or end a here-document.
        let before_name = self.body.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let follows_variable = before_name.ends_with('$') && before_name.len() < self.body.len();
        let could_be_syntax = match quoting {
            ShellQuoting::Unquoted | ShellQuoting::Double => follows_variable,
            ShellQuoting::ExpandedDocument => true,
            ShellQuoting::Single | ShellQuoting::LiteralDocument | ShellQuoting::Evaluated => false,
        };
        if is_inert(word) && !could_be_syntax {
            self.body += &if needs_quotes { format!("'{word}'") } else { word.to_owned() };
            return Ok(());
        }
        let variable = format!("${{stagelog_value_{}}}", self.assignments.len());
        self.body += &match quoting {
            ShellQuoting::Unquoted => format!("\"{variable}\""),
            ShellQuoting::Single => format!("'\"{variable}\"'"),
            ShellQuoting::Double | ShellQuoting::ExpandedDocument => variable,
            ShellQuoting::LiteralDocument | ShellQuoting::Evaluated => {
                return Err(ExperimentError::UnsafePlace { name: name.to_owned() });
            }
        };
        let quoted = word.replace('\'', r"'\''");
        self.assignments.push(format!("stagelog_value_{}='{quoted}'\n", self.assignments.len()));
        Ok(())
    }
}

/// What becomes of a placeholder.
#[derive(Clone, Copy, PartialEq)]
pub enum FillingMode {
    Text,
    /// A string that is only a placeholder takes the type of its value, as the settings of a built-in kind need.
    Typed,
}

impl FileText<'_> {
    /// Fills in all strings in a value, and the keys of its tables.
    pub(super) fn fill<'v>(
        &self,
        value: TomlValue<'v>,
        values: &'v PlaceholderValues,
        mode: FillingMode,
    ) -> Result<TomlValue<'v>> {
        let span = value.span();
        let mut filled = self.fill_as_items(value, values, mode)?;
        if filled.len() == 1 {
            return Ok(filled.remove(0));
        }
        Ok(Spanned::new(span, DeValue::Array(filled.into_iter().collect())))
    }

    fn fill_as_items<'v>(
        &self,
        value: TomlValue<'v>,
        values: &'v PlaceholderValues,
        mode: FillingMode,
    ) -> Result<Vec<TomlValue<'v>>> {
        let span = value.span();
        let filled = match value.into_inner() {
            DeValue::String(template) => {
                let literal = values.literals.iter().find(|(key, _)| only_name(&template) == Some(key));
                if mode == FillingMode::Typed
                    && let Some((_, literal)) = literal
                    && let Ok(typed) = DeValue::parse(literal)
                {
                    typed.into_inner()
                } else {
                    let texts = values.texts(&template).map_err(|error| self.error_at(&span, error))?;
                    return Ok(texts.into_iter().map(|text| string_at(&span, text)).collect());
                }
            }
            DeValue::Array(items) => {
                let mut filled = Vec::new();
                for item in items {
                    filled.extend(self.fill_as_items(item, values, mode)?);
                }
                DeValue::Array(filled.into_iter().collect())
            }
            DeValue::Table(table) => {
                let mut filled = DeTable::new();
                for (key, inner) in table {
                    let names = values.texts(key.get_ref()).map_err(|error| self.error_at(&span, error))?;
                    filled.insert(
                        Spanned::new(key.span(), names.concat().into()),
                        self.fill(inner, values, mode)?,
                    );
                }
                DeValue::Table(filled)
            }
            other => other,
        };
        Ok(vec![Spanned::new(span, filled)])
    }

    /// Fills in the key `run`: a script, or a list that may hand one to a shell.
    pub(super) fn fill_command<'v>(
        &self,
        run: TomlValue<'v>,
        values: &'v PlaceholderValues,
    ) -> Result<TomlValue<'v>> {
        let span = run.span();
        let fill_script = |template: &str| match values.script(template) {
            Ok(script) => Ok(string_at(&span, script)),
            Err(error) => Err(self.error_at(&span, error)),
        };
        let words = match run.get_ref() {
            DeValue::String(template) => return fill_script(template),
            DeValue::Array(words) => words,
            _ => return Ok(run),
        };
        let argv: Vec<_> =
            words.iter().map(|word| word.get_ref().as_str().unwrap_or_default().to_owned()).collect();
        // The shell may be started by another program, as in `srun sh -c SCRIPT`.
        let script_position = (0..argv.len())
            .find_map(|start| Some(start + command_line::posix_script_position(&argv[start..])?));
        let mut filled = Vec::new();
        for (position, word) in words.iter().enumerate() {
            if script_position == Some(position) {
                filled.push(fill_script(&argv[position])?);
            } else {
                filled.extend(self.fill_as_items(word.clone(), values, FillingMode::Text)?);
            }
        }
        Ok(Spanned::new(span, DeValue::Array(filled.into_iter().collect())))
    }
}

fn string_at<'v>(span: &Range<usize>, text: String) -> TomlValue<'v> {
    Spanned::new(span.clone(), DeValue::String(text.into()))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn with(value: NestedValue) -> PlaceholderValues {
        let mut values = PlaceholderValues::default();
        values.add_file(NestedValue::Table(vec![("v".to_owned(), value)]));
        values
    }

    fn printed(script: &str) -> String {
        String::from_utf8(Command::new("sh").args(["-ec", script]).output().unwrap().stdout).unwrap()
    }

    #[test]
    fn a_value_stays_text_in_any_quotes() {
        for word in
            ["a b", "", "$(echo x)`echo y`$HOME", "'; echo x; '", "\"; echo x; \"", "*", "a\nE\n\\", "2"]
        {
            let values = with(NestedValue::Text(word.to_owned()));
            for template in [
                "printf '<%s>' {{v}}",
                "printf %s \"<{{ v }}>\"",
                "printf %s '<{{v}}>' # it's {{v}}",
                "printf %s \"$(printf '<%s>' {{v}})\"",
                "printf '<%s>' {{v}}>/dev/stdout",
                "cat <<E\n<{{v}}>\nE",
            ] {
                let script = values.script(template).unwrap();
                assert_eq!(printed(&script).trim_end(), format!("<{word}>"), "{script}");
            }
        }
    }

    #[test]
    fn a_value_is_refused_where_it_cannot_be_kept_text() {
        let text = with(NestedValue::Text("a[$(echo x)]".to_owned()));
        let number = with(NestedValue::Integer(2));
        for template in ["echo $(({{v}}))", "cat <<'E'\n{{v}}\nE", "echo ${unset:-{{v}}}"] {
            assert!(matches!(text.script(template), Err(ExperimentError::UnsafePlace { .. })), "{template}");
            assert_eq!(printed(&number.script(template).unwrap()), "2\n");
        }
    }

    #[test]
    fn only_a_name_between_braces_is_a_placeholder() {
        let values = with(NestedValue::typed("[1, a b]").unwrap());
        assert_eq!(
            values.texts("{{.Id}} {{a b}} {{{{v}} {{{v.0}}} {{").unwrap(),
            ["{{.Id}} {{a b}} {{v}} {1} {{"]
        );
        assert_eq!(values.texts("{{v}}").unwrap(), ["1", "a b"]);
        assert_eq!(printed(&values.script("printf '<%s>' {{v}}").unwrap()), "<1><a b>");
        assert!(matches!(values.texts("x/{{v}}"), Err(ExperimentError::NoWord { .. })));
        assert!(matches!(values.texts("{{w}}"), Err(ExperimentError::UnknownPlaceholder { .. })));
    }
}
