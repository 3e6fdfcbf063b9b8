//! Files of nested values in YAML, TOML or JSON, as parameters and metrics are kept. A value is known by its dotted
//! key.
//!
//! Invariant: a file that is read once is read alike for ever, because an audit holds signed values against it.

mod editing;
mod reading;
mod spelling;

use ledger_schema::canonical;
use serde_json::Value;

pub use self::{
    editing::{EditedFile, with_value},
    reading::json_lines,
    reading::of_toml,
};
use crate::base::error::{ErrorKind, Fact};

/// JSON numbers are doubles, which hold no larger integer exactly.
const LARGEST_EXACT_INTEGER: u128 = 1 << 53;

#[derive(Debug, thiserror::Error)]
pub enum ValueFileError {
    #[error("it is not valid {format}: {cause}")]
    Syntax { format: &'static str, cause: String },
    #[error("it has the key {key:?} twice")]
    RepeatedKey { key: String },
    #[error("it has several YAML documents")]
    SeveralDocuments,
    #[error("it is nested too deep, or has too many values")]
    TooLarge,
    #[error("it holds no keys with values")]
    NoTable,
    #[error("it has no key {key}")]
    NoSuchKey { key: String, known: Vec<String> },
    #[error("that value cannot be written in place of its {key}")]
    Unwritable { key: String },
}

impl Fact for ValueFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum ValueFormat {
    Yaml,
    Toml,
    Json,
}

impl ValueFormat {
    /// Goes by a file's extension. Any other file is taken for YAML.
    pub fn of(path: &str) -> Self {
        match extension(path).as_str() {
            "toml" => Self::Toml,
            "json" => Self::Json,
            _ => Self::Yaml,
        }
    }
}

/// Returns the extension of a path in lower case, or nothing.
pub fn extension(path: &str) -> String {
    std::path::Path::new(path).extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

#[derive(Clone, Debug)]
pub enum NestedValue {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    /// A scalar with no quotes that readers disagree on, such as `no`, `010` or a date. Only its spelling is certain.
    Bare(String),
    /// A YAML value with a tag.
    Tagged(String, Box<Self>),
    List(Vec<Self>),
    Table(Vec<(String, Self)>),
}

impl NestedValue {
    /// Returns the value at a dotted key, with the names that lead to it. A number leads into a list.
    pub fn locate(&self, key: &str) -> Option<(Vec<String>, &Self)> {
        if let Some(child) = self.child(key) {
            return Some((vec![key.to_owned()], child));
        }
        // A name may have dots of its own, so each dot is tried.
        for (at, _) in key.match_indices('.') {
            let name = &key[..at];
            if let Some(child) = self.child(name)
                && let Some((mut names, found)) = child.locate(&key[at + 1..])
            {
                names.insert(0, name.to_owned());
                return Some((names, found));
            }
        }
        None
    }

    /// Returns the value at a dotted key.
    pub fn require(&self, key: &str) -> Result<&Self, ValueFileError> {
        match self.locate(key) {
            Some((_, value)) => Ok(value),
            None => {
                let known = self.leaves("").into_iter().map(|(key, _)| key).collect();
                Err(ValueFileError::NoSuchKey { key: key.to_owned(), known })
            }
        }
    }

    fn child(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Table(entries) => entries.iter().find(|(own, _)| own == name).map(|(_, value)| value),
            Self::List(items) => items.get(name.parse::<usize>().ok()?),
            _ => None,
        }
    }

    /// Returns all that lies in this value and is no table with entries, by dotted keys that start with `key`.
    pub fn leaves(&self, key: &str) -> Vec<(String, &Self)> {
        match self {
            Self::Table(entries) if !entries.is_empty() || key.is_empty() => {
                entries.iter().flat_map(|(name, value)| value.leaves(&dotted(key, name))).collect()
            }
            _ => vec![(key.to_owned(), self)],
        }
    }

    pub fn as_number(&self) -> Option<f64> {
        match self {
            Self::Integer(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    pub fn is_scalar(&self) -> bool {
        match self {
            Self::List(_) | Self::Table(_) => false,
            Self::Tagged(_, inner) => inner.is_scalar(),
            _ => true,
        }
    }

    /// Returns the value as it reads back from canonical JSON. What no JSON number can hold becomes a string.
    pub fn to_json(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(truth) => (*truth).into(),
            Self::Integer(number) if number.unsigned_abs() <= LARGEST_EXACT_INTEGER => {
                (*number as i64).into()
            }
            Self::Float(number) if number.is_finite() => {
                serde_json::from_str(&canonical::to_string(number)).expect("canonical text is JSON")
            }
            Self::Integer(_) | Self::Float(_) => self.spelled(ValueFormat::Json).into(),
            Self::Text(text) | Self::Bare(text) => text.as_str().into(),
            Self::Tagged(_, inner) => inner.to_json(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Table(entries) => {
                Value::Object(entries.iter().map(|(name, value)| (name.clone(), value.to_json())).collect())
            }
        }
    }

    /// Whether [`Self::to_json`] gives the same for another value too.
    pub fn is_blurred_by_json(&self) -> bool {
        match self {
            Self::Null | Self::Bool(_) | Self::Text(_) => false,
            Self::Integer(number) => number.unsigned_abs() > LARGEST_EXACT_INTEGER,
            Self::Float(number) => !number.is_finite() || number.fract() == 0.0,
            Self::Bare(_) | Self::Tagged(..) => true,
            Self::List(items) => items.iter().any(Self::is_blurred_by_json),
            Self::Table(entries) => entries.iter().any(|(_, value)| value.is_blurred_by_json()),
        }
    }
}

pub fn dotted(outer: &str, name: &str) -> String {
    if outer.is_empty() { name.to_owned() } else { format!("{outer}.{name}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn yaml(text: &str) -> NestedValue {
        NestedValue::parse_table(text, ValueFormat::Yaml).unwrap()
    }

    #[test]
    fn the_three_formats_give_the_same_values() {
        let expected = r#"{"a": {"b": 1.0, "c": [1, "x"]}, "d.e": true}"#;
        for (text, format) in [
            ("a:\r\n  b: 1.\r\n  c: [0x1, x] # so\r\nd.e: True\r\n", ValueFormat::Yaml),
            ("a = { b = 1e0, c = [0b1, 'x'] }\n'd.e' = true", ValueFormat::Toml),
            (expected, ValueFormat::Json),
        ] {
            let values = NestedValue::parse_table(text, format).unwrap();
            assert_eq!(values.spelled(ValueFormat::Json), expected);
            assert_eq!(values.locate("a.c.1").unwrap().0, ["a", "c", "1"]);
            assert_eq!(values.require("d.e").unwrap().to_json(), true);
        }
    }

    #[test]
    fn values_that_a_program_can_tell_apart_are_signed_differently() {
        let signed = |text: &str| {
            let value = yaml(&format!("a: {text}")).require("a").unwrap().clone();
            (value.to_json(), value.is_blurred_by_json().then(|| value.spelled(ValueFormat::Yaml)))
        };
        for (one, other) in [
            ("1", "1.0"),
            ("1", "'1'"),
            ("no", "'no'"),
            ("010", "10"),
            ("0.0", "-0.0"),
            (".inf", "Infinity"),
            ("9007199254740993", "9007199254740992"),
            ("[1, 2]", "[1, 2.0]"),
            ("!a x", "!b x"),
        ] {
            assert_ne!(signed(one), signed(other), "{one} and {other}");
        }
        assert_eq!(signed("1e-3"), signed("0.0010"));
        assert_eq!(signed("adam"), signed("\"adam\""));
    }

    #[test]
    fn a_merge_key_gives_way_to_the_keys_beside_it() {
        let values = yaml("base: &b {x: 1, y: 2}\nown: {y: 3, <<: *b}");
        assert_eq!(values.require("own").unwrap().to_json(), serde_json::json!({"x": 1, "y": 3}));
    }

    #[test]
    fn a_file_that_could_mean_two_things_is_refused() {
        for (text, format, message) in [
            ("a: 1\na: 2", ValueFormat::Yaml, "it has the key \"a\" twice"),
            (r#"{"a": 1, "a": 2}"#, ValueFormat::Json, "it has the key \"a\" twice"),
            ("a: 1\n---\na: 2", ValueFormat::Yaml, "it has several YAML documents"),
            ("a = 1", ValueFormat::Yaml, "it holds no keys with values"),
        ] {
            assert_eq!(NestedValue::parse_table(text, format).unwrap_err().to_string(), message);
        }
    }

    #[test]
    fn a_float_is_spelled_as_python_does() {
        for (number, word) in [(1e-5, "1e-05"), (0.0001, "0.0001"), (2.0, "2.0"), (1.5e16, "1.5e+16")] {
            assert_eq!(NestedValue::Float(number).word().unwrap(), word);
        }
        // YAML 1.1 takes a number with no point for a string.
        assert_eq!(NestedValue::Float(1e-5).spelled(ValueFormat::Yaml), "1.0e-05");
    }
}
