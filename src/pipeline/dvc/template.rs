//! Turns a text with DVC's `${…}` into one with our `{{…}}`.
//!
//! DVC pastes a value into a command, where the shell reads it as syntax. Ours stay text. So a value that would mean
//! something else as text gets a form of its own.

use std::collections::BTreeMap;

use ledger_schema::StagePath;

use super::{
    DvcImportError,
    scope::{DvcPoint, DvcScope},
};
use crate::{
    base::error::Result,
    formats::{
        shell_quoting::{ShellQuoting, quoting_after},
        values::{NestedValue, dotted},
    },
    pipeline::placeholders::{ESCAPED_BRACES, is_inert, is_name},
};

/// Which values become placeholders. The others are written out.
#[derive(Clone, Copy, PartialEq)]
pub enum DvcBinding {
    AxesAndFiles,
    Files,
    Axes,
    Nothing,
}

enum DvcPiece {
    Text(String),
    /// A dotted key.
    Reference(String),
}

fn pieces(mut text: &str) -> Vec<DvcPiece> {
    let mut pieces = Vec::new();
    let mut own = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        match (before.strip_suffix('\\'), rest.split_once('}')) {
            (None, Some((inside, after))) => {
                pieces.push(DvcPiece::Text(std::mem::take(&mut own) + before));
                pieces.push(DvcPiece::Reference(inside.trim().replace('[', ".").replace(']', "")));
                text = after;
            }
            (unescaped, _) => {
                own = own + unescaped.unwrap_or(before) + "${";
                text = rest;
            }
        }
    }
    pieces.push(DvcPiece::Text(own + text));
    pieces
}

/// Returns the key of a text that is one `${…}` and no more.
pub fn only_reference(text: &str) -> Option<String> {
    match pieces(text).as_slice() {
        [DvcPiece::Text(before), DvcPiece::Reference(key), DvcPiece::Text(after)]
            if before.is_empty() && after.is_empty() =>
        {
            Some(key.clone())
        }
        _ => None,
    }
}

/// Returns a text as DVC would fill it in.
pub fn written_out(text: &str, scope: &DvcScope<'_>, point: &DvcPoint) -> Result<String> {
    Ok(unescaped(&DvcTranslator::new(scope, point, DvcBinding::Nothing).text(text)?))
}

fn escaped(text: &str) -> String {
    text.replace("{{", ESCAPED_BRACES)
}

/// Takes the escapes out of a text that has no placeholders.
pub fn unescaped(template: &str) -> String {
    template.replace(ESCAPED_BRACES, "{{")
}

/// A value that a `${…}` names.
#[derive(Clone)]
struct ReferredValue {
    /// Its key here.
    name: String,
    value: NestedValue,
    file: Option<StagePath>,
    can_be_placeholder: bool,
}

/// Translates the texts of one stage, and notes what they need.
pub struct DvcTranslator<'a> {
    scope: &'a DvcScope<'a>,
    point: &'a DvcPoint,
    pub binding: DvcBinding,
    /// The keys that the placeholders take from each file.
    pub keys: BTreeMap<StagePath, Vec<String>>,
    pub notes: Vec<String>,
}

impl<'a> DvcTranslator<'a> {
    pub fn new(scope: &'a DvcScope<'a>, point: &'a DvcPoint, binding: DvcBinding) -> Self {
        Self { scope, point, binding, keys: BTreeMap::new(), notes: Vec::new() }
    }

    /// Translates a text that no shell reads.
    pub fn text(&mut self, text: &str) -> Result<String> {
        let mut template = String::new();
        for piece in pieces(text) {
            match piece {
                DvcPiece::Text(own) => template += &escaped(&own),
                DvcPiece::Reference(key) => {
                    let referred = self.find(&key)?;
                    let word = referred.value.word().ok_or(DvcImportError::NoWord { name: key })?;
                    template += &self.placeholder_or(&referred, &word);
                }
            }
        }
        Ok(template)
    }

    pub fn command(&mut self, command: &str) -> Result<String> {
        let mut template = String::new();
        for piece in pieces(command) {
            template += &match piece {
                DvcPiece::Text(own) => escaped(&own),
                DvcPiece::Reference(key) => {
                    let referred = self.find(&key)?;
                    match referred.value.word() {
                        Some(word) => self.shell_word(referred, &word, quoting_after(&template)),
                        None => self.flags(&referred, key)?,
                    }
                }
            };
        }
        Ok(template)
    }

    fn find(&self, key: &str) -> Result<ReferredValue> {
        let binds_axes = matches!(self.binding, DvcBinding::AxesAndFiles | DvcBinding::Axes);
        if let Some((name, value)) = self.point.find(key) {
            return Ok(ReferredValue { name, value, file: None, can_be_placeholder: binds_axes });
        }
        let (file, value) = self.scope.find(key)?;
        let is_hidden_by_axis =
            binds_axes && NestedValue::Table(self.point.values.clone()).locate(key).is_some();
        let binds_files = matches!(self.binding, DvcBinding::AxesAndFiles | DvcBinding::Files);
        let can_be_placeholder = binds_files && file.is_some() && !is_hidden_by_axis;
        Ok(ReferredValue {
            name: key.to_owned(),
            value: value.clone(),
            file: file.cloned(),
            can_be_placeholder,
        })
    }

    /// Returns the placeholder of a value if it can have one, or else `written`.
    fn placeholder_or(&mut self, referred: &ReferredValue, written: &str) -> String {
        let ReferredValue { name, file, .. } = referred;
        if referred.can_be_placeholder && is_name(name) {
            if let Some(file) = file {
                self.keys.entry(file.clone()).or_default().push(name.clone());
            }
            return format!("{{{{{name}}}}}");
        }
        if let Some(file) = file {
            self.notes.push(format!("the value of {name} is written out, and does not follow {file}"));
        }
        escaped(written)
    }

    fn shell_word(&mut self, mut referred: ReferredValue, word: &str, quoting: ShellQuoting) -> String {
        let syntax = match quoting {
            ShellQuoting::Unquoted => "'\"`$\\;&|<>(){}~#\n",
            ShellQuoting::Single => "'",
            _ => "\"`$\\",
        };
        let needs_plain_word = matches!(quoting, ShellQuoting::LiteralDocument | ShellQuoting::Evaluated);
        if word.contains(|c| syntax.contains(c)) || (needs_plain_word && !is_inert(word)) {
            referred.can_be_placeholder = false;
        }
        let is_split =
            quoting == ShellQuoting::Unquoted && (word.is_empty() || word.contains([' ', '\t', '*', '?']));
        let filled = self.placeholder_or(&referred, word);
        if is_split && filled != escaped(word) {
            // The shell splits what a command prints into words, but runs nothing in it.
            return format!("$(printf %s {filled})");
        }
        filled
    }

    /// Spells a table as DVC does in a command: each key as a flag, with its value.
    fn flags(&mut self, table: &ReferredValue, key: String) -> Result<String> {
        if !matches!(table.value, NestedValue::Table(_)) {
            return Err(DvcImportError::NoWord { name: key }.into());
        }
        let mut flags = Vec::new();
        for (name, value) in table.value.leaves("") {
            let leaf =
                ReferredValue { name: dotted(&table.name, &name), value: value.clone(), ..table.clone() };
            if let NestedValue::Bool(is_on) = value {
                let written = if *is_on { format!("--{name}") } else { String::new() };
                let filled = self.placeholder_or(&leaf, &written);
                flags.push(if filled == written {
                    written
                } else {
                    format!("$(test {filled} = false || echo --{name})")
                });
                continue;
            }
            let mut words = Vec::new();
            for item in super::items(Some(value)) {
                let word = item.word().ok_or_else(|| DvcImportError::NoWord { name: leaf.name.clone() })?;
                words.push(if is_inert(&word) { word } else { format!("'{}'", word.replace('\'', r"'\''")) });
            }
            if !words.is_empty() {
                flags.push(format!("--{name} {}", self.placeholder_or(&leaf, &words.join(" "))));
            }
        }
        if table.file.is_some() {
            self.notes.push(format!(
                "${{{key}}} became a flag for each key that it has now; add later keys yourself"
            ));
        }
        flags.retain(|flag| !flag.is_empty());
        Ok(flags.join(" "))
    }
}
