//! The text of a pipeline file, and the reading of its TOML values. Every error names its line.

use std::ops::Range;

use ledger_schema::StagePath;
use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use super::{PipelineFileError, TableShape};
use crate::base::{
    error::{Error, Fact, Result},
    settings, text,
};

/// An error shows this much of its line on each side of the mistake.
const EXCERPT_REACH_BYTES: usize = 100;

pub struct FileText<'a> {
    pub path: &'a StagePath,
    pub text: &'a str,
}

/// A value that knows where in the file it stands.
pub type TomlValue<'a> = Spanned<DeValue<'a>>;

impl<'a> FileText<'a> {
    /// Returns the number, from 1, of the line on which `span` starts.
    pub fn line(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
    }

    /// Puts the file and the line of `span` before an error.
    pub fn error_at(&self, span: &Range<usize>, error: impl Into<Error>) -> Error {
        error.into().at(format_args!("{}:{}", self.path, self.line(span)))
    }

    /// Parses the whole text as TOML.
    pub fn top_table(&self) -> Result<DeTable<'a>> {
        if settings::has_too_many_toml_marks(self.text) {
            return Err(Error::from(PipelineFileError::TooManyValues).at(self.path));
        }
        let source = match DeTable::parse(self.text) {
            Ok(table) => return Ok(table.into_inner()),
            Err(source) => Box::new(source),
        };
        let span = source.span().unwrap_or_default();
        let before = &self.text[..self.text.floor_char_boundary(span.start)];
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let whole_line = self.text[line_start..].lines().next().unwrap_or_default();
        let line = text::excerpt(whole_line, before.len() - line_start, EXCERPT_REACH_BYTES);
        Err(self.error_at(&span, PipelineFileError::Syntax { source, line }))
    }

    /// Reads a value that must be a table.
    pub fn table<'v>(&self, value: TomlValue<'v>, expected: TableShape) -> Result<DeTable<'v>> {
        let span = value.span();
        match value.into_inner() {
            DeValue::Table(table) => Ok(table),
            other => {
                Err(self.error_at(&span, PipelineFileError::NotATable { found: other.type_str(), expected }))
            }
        }
    }

    /// Takes the values of `keys` out of a table, which must have no others.
    pub fn only_keys<'v, const N: usize>(
        &self,
        mut table: DeTable<'v>,
        keys: [&str; N],
    ) -> Result<[Option<TomlValue<'v>>; N]> {
        let values = keys.map(|key| table.remove(key));
        if let Some(key) = table.keys().next() {
            let known = keys.map(str::to_owned).to_vec();
            return Err(
                self.error_at(&key.span(), PipelineFileError::UnknownKey { key: key.to_string(), known })
            );
        }
        Ok(values)
    }

    /// Reads a value as the type `T`.
    pub fn value<'v, T: Deserialize<'v>>(&self, value: TomlValue<'v>) -> Result<T> {
        let span = value.span();
        T::deserialize(ValueDeserializer::from(value)).map_err(|error| self.serde_error(error, &span, &[]))
    }

    /// Reads a value as the type `T`, if it is there.
    pub fn optional<'v, T: Deserialize<'v>>(&self, value: Option<TomlValue<'v>>) -> Result<Option<T>> {
        value.map(|value| self.value(value)).transpose()
    }

    /// Reads a list, or one item that stands for a list of itself.
    pub fn list<'v, T: Deserialize<'v>>(&self, value: Option<TomlValue<'v>>) -> Result<Vec<T>> {
        items(value).into_iter().map(|item| self.value(item)).collect()
    }

    /// Reads a string, or a number as it was written.
    pub fn scalar(&self, value: TomlValue<'_>) -> Result<String> {
        if value.get_ref().is_integer() || value.get_ref().is_float() {
            Ok(self.text[value.span()].to_owned())
        } else {
            self.value(value)
        }
    }

    /// Reads a string or a number with the parser of a flag, so that the file and the flag take the same texts.
    pub fn parsed<T, E: Fact>(
        &self,
        value: TomlValue<'_>,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T> {
        let span = value.span();
        let text = self.scalar(value)?;
        parse(&text).map_err(|error| self.error_at(&span, error))
    }

    /// Reads a value as [`Self::parsed`] does, if it is there.
    pub fn optional_parsed<T, E: Fact>(
        &self,
        value: Option<TomlValue<'_>>,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        value.map(|value| self.parsed(value, parse)).transpose()
    }

    /// Turns serde's refusal of the value at `whole` into a fact. `other_keys` were taken out of the value before
    /// serde saw it, and are known keys too.
    pub fn serde_error(&self, error: toml::de::Error, whole: &Range<usize>, other_keys: &[&str]) -> Error {
        let span = error.span().unwrap_or(whole.clone());
        // serde tells of keys only in words, as in "unknown field `a`, expected one of `b`, `c`".
        let message = error.message();
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        let fact = match quoted.as_slice() {
            [key, expected @ ..] if message.starts_with("unknown field") => {
                let known = expected.iter().chain(other_keys).map(|&key| key.to_owned()).collect();
                PipelineFileError::UnknownKey { key: (*key).to_owned(), known }
            }
            ["run", ..] if message.starts_with("missing field") => PipelineFileError::NoRunOrKind,
            [key, ..] if message.starts_with("missing field") => {
                PipelineFileError::MissingKey { key: (*key).to_owned() }
            }
            _ => PipelineFileError::WrongType { source: Box::new(error) },
        };
        self.error_at(&span, fact)
    }
}

/// Returns the items of a list. Any other value stands for a list of itself, and no value for an empty list.
pub fn items(value: Option<TomlValue<'_>>) -> Vec<TomlValue<'_>> {
    let Some(value) = value else { return Vec::new() };
    match value.get_ref() {
        DeValue::Array(items) => items.iter().cloned().collect(),
        _ => vec![value],
    }
}

/// Returns the table that a value is, for a key that takes a table or something else.
pub fn as_table<'v>(value: &TomlValue<'v>) -> Option<DeTable<'v>> {
    match value.get_ref() {
        DeValue::Table(table) => Some(table.clone()),
        _ => None,
    }
}
