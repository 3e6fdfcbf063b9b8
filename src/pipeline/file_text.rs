//! The text of a pipeline file, and its TOML values. Every error names its line.

use std::ops::Range;

use ledger_schema::StagePath;
use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use crate::base::error::{Error, Result};

pub struct FileText<'a> {
    pub path: &'a StagePath,
    pub text: &'a str,
}

/// How serde names them, and how a user would.
const NUMBER_TYPES: [(&str, &str); 5] = [
    ("a nonzero u32", "a whole number from 1"),
    ("a nonzero u64", "a whole number from 1"),
    ("expected u32", "expected a whole number from 0"),
    ("expected usize", "expected a whole number from 0"),
    ("expected f64", "expected a number"),
];

pub type Value<'a> = Spanned<DeValue<'a>>;

impl FileText<'_> {
    pub fn line(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
    }

    /// Puts the file and line before an error.
    pub fn place(&self, span: &Range<usize>, error: Error) -> Error {
        error.at(format_args!("{}:{}", self.path, self.line(span)))
    }

    /// `shape` tells the user what to write instead.
    pub fn table<'v>(&self, value: Value<'v>, shape: &str) -> Result<DeTable<'v>> {
        let span = value.span();
        match value.into_inner() {
            DeValue::Table(table) => Ok(table),
            other => {
                let error = Error::bad_input(format!(
                    "expected a table, found a value of the type {}",
                    other.type_str()
                ));
                Err(self.place(&span, error.old_hint(shape)))
            }
        }
    }

    pub fn value<'v, T: Deserialize<'v>>(&self, value: Value<'v>) -> Result<T> {
        let span = value.span();
        T::deserialize(ValueDeserializer::from(value)).map_err(|error| self.setting_error(&error, &span, &[]))
    }

    /// A list, or one item that stands for a list of itself.
    pub fn list<'v, T: Deserialize<'v>>(&self, value: Option<Value<'v>>) -> Result<Vec<T>> {
        items(value).map(|item| self.value(item)).collect()
    }

    /// A string, or a number as it was written.
    pub fn scalar(&self, value: Value<'_>) -> Result<String> {
        if value.get_ref().is_integer() || value.get_ref().is_float() {
            Ok(self.text[value.span()].to_owned())
        } else {
            self.value(value)
        }
    }

    /// Parses a setting, if it is there.
    pub fn checked<T>(
        &self,
        value: Option<Value<'_>>,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let Some(value) = value else { return Ok(None) };
        let span = value.span();
        parse(&self.scalar(value)?).map(Some).map_err(|cause| self.place(&span, Error::bad_input(cause)))
    }

    pub fn optional<'v, T: Deserialize<'v>>(&self, value: Option<Value<'v>>) -> Result<Option<T>> {
        value.map(|value| self.value(value)).transpose()
    }

    /// Takes the values of `keys` out of a table, which must have no others.
    pub fn only<'v, const N: usize>(
        &self,
        mut table: DeTable<'v>,
        keys: [&str; N],
    ) -> Result<[Option<Value<'v>>; N]> {
        let values = keys.map(|key| table.remove(key));
        table.keys().next().map_or(Ok(values), |key| {
            Err(self.place(
                &key.span(),
                Error::bad_input(format!("unknown key `{key}`")).suggest(key.get_ref(), keys),
            ))
        })
    }

    pub fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line(&span) - 1).unwrap_or_default();
        let hint = match line {
            _ if line.contains(['“', '”', '‘', '’', '\u{a0}']) => {
                "an editor put curly quotes or a no-break space there; retype them".to_owned()
            }
            _ => format!("that line is not valid TOML: {}", line.trim()),
        };
        self.place(&span, Error::bad_input(error.message()).old_hint(hint))
    }

    /// Rewords what serde says: "unknown field `a`, expected one of `b`, `c`".
    pub fn setting_error(&self, error: &toml::de::Error, whole: &Range<usize>, other_keys: &[&str]) -> Error {
        let message = error.message();
        let mut quoted = message.split('`').skip(1).step_by(2);
        let reworded = match quoted.next() {
            Some(key) if message.starts_with("unknown field") => {
                Error::bad_input(format!("unknown key `{key}`"))
                    .suggest(key, quoted.chain(other_keys.iter().copied()))
            }
            Some("run") if message.starts_with("missing field") => {
                Error::bad_input("the stage needs a `run` or a `kind`")
            }
            Some(key) if message.starts_with("missing field") => {
                Error::bad_input(format!("the key `{key}` is missing"))
            }
            _ => Error::bad_input(
                NUMBER_TYPES.iter().fold(message.to_owned(), |text, (rust, plain)| text.replace(rust, plain)),
            ),
        };
        self.place(&error.span().unwrap_or(whole.clone()), reworded)
    }
}

pub fn items(value: Option<Value<'_>>) -> impl Iterator<Item = Value<'_>> {
    value.into_iter().flat_map(|value| match value.get_ref() {
        DeValue::Array(items) => items.iter().cloned().collect(),
        _ => vec![value],
    })
}
