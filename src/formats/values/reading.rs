//! Parses YAML, TOML and JSON into one kind of tree.

use std::collections::HashSet;

use jiter::{Jiter, JiterError, Peek};
use toml::de::{DeTable, DeValue};

use super::{NestedValue, ValueFileError, ValueFormat};
use crate::formats::{
    fault::{Malformed, ReadFault},
    yaml::{self, YamlNode, YamlValue},
};

const DEEPEST_VALUE: usize = 64;
const MOST_JSON_VALUES: usize = 2_000_000;

type Parsed = Result<NestedValue, ValueFileError>;

impl NestedValue {
    /// Parses a whole file. An empty YAML file is an empty table.
    pub fn parse(text: &str, format: ValueFormat) -> Parsed {
        match format {
            ValueFormat::Yaml => match yaml_root(text)? {
                Some(root) => of_yaml(&root, 0),
                None => Ok(Self::Table(Vec::new())),
            },
            ValueFormat::Toml if crate::base::settings::has_too_many_toml_marks(text) => {
                Err(ValueFileError::TooLarge)
            }
            ValueFormat::Toml => match DeTable::parse(text) {
                Ok(table) => of_toml(&DeValue::Table(table.into_inner())),
                Err(error) => {
                    let before = text.bytes().take(error.span().unwrap_or_default().start);
                    let line = before.filter(|&byte| byte == b'\n').count() + 1;
                    let cause = format!("{} at line {line}", error.message());
                    Err(ValueFileError::Syntax { format: "TOML", cause })
                }
            },
            ValueFormat::Json => JsonValueReader::of(text).whole(),
        }
    }

    /// Parses a file that must be a table.
    pub fn parse_table(text: &str, format: ValueFormat) -> Parsed {
        match Self::parse(text, format)? {
            table @ Self::Table(_) => Ok(table),
            _ => Err(ValueFileError::NoTable),
        }
    }

    /// Reads what a user typed as a value. Only quotes and brackets make it more than one scalar of YAML.
    pub fn typed(text: &str) -> Parsed {
        if text.starts_with(['[', '{', '"', '\'']) {
            return Self::parse(text, ValueFormat::Yaml);
        }
        if text.is_empty() {
            return Ok(Self::Text(String::new()));
        }
        match of_plain(text) {
            // Anything else might not survive being written without quotes.
            Self::Bare(word) if !word.chars().all(|c| c.is_alphanumeric() || "._-".contains(c)) => {
                Ok(Self::Text(word))
            }
            value => Ok(value),
        }
    }
}

/// Parses a file that has one JSON value on each line, as a list.
pub fn json_lines(text: &str) -> Parsed {
    let mut values = Vec::new();
    let mut room = MOST_JSON_VALUES;
    for (position, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let mut reader = JsonValueReader { room, ..JsonValueReader::of(line) };
        match reader.whole() {
            Ok(value) => values.push(value),
            Err(ValueFileError::Syntax { format, .. }) => {
                return Err(ValueFileError::Syntax { format, cause: format!("see line {}", position + 1) });
            }
            Err(other) => return Err(other),
        }
        room = reader.room;
    }
    Ok(NestedValue::List(values))
}

pub(super) fn yaml_root(text: &str) -> Result<Option<YamlNode>, ValueFileError> {
    let mut documents = match yaml::parse(text) {
        Ok(documents) => documents,
        Err(ReadFault::Malformed(Malformed::TooDeep | Malformed::TooManyValues)) => {
            return Err(ValueFileError::TooLarge);
        }
        Err(ReadFault::Malformed(Malformed::Syntax(cause))) => {
            return Err(ValueFileError::Syntax { format: "YAML", cause });
        }
        Err(other) => return Err(ValueFileError::Syntax { format: "YAML", cause: other.to_string() }),
    };
    // A last line `---` starts a document with nothing in it.
    documents.retain(|root| !matches!(&root.value, YamlValue::Plain(text) if text.is_empty() || text == "~"));
    if documents.len() > 1 {
        return Err(ValueFileError::SeveralDocuments);
    }
    Ok(documents.pop())
}

fn of_yaml(node: &YamlNode, depth: usize) -> Parsed {
    if depth > DEEPEST_VALUE {
        return Err(ValueFileError::TooLarge);
    }
    let value = match &node.value {
        YamlValue::Plain(text) => of_plain(text),
        YamlValue::Quoted(text) => NestedValue::Text(text.clone()),
        YamlValue::Sequence(items) => {
            NestedValue::List(items.iter().map(|item| of_yaml(item, depth + 1)).collect::<Result<_, _>>()?)
        }
        YamlValue::Mapping(entries) => of_mapping(entries, depth)?,
    };
    Ok(match &node.tag {
        Some(tag) => NestedValue::Tagged(tag.clone(), Box::new(value)),
        None => value,
    })
}

fn of_mapping(pairs: &[(YamlNode, YamlNode)], depth: usize) -> Parsed {
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    for (key, value) in pairs {
        let value = of_yaml(value, depth + 1)?;
        match (&key.value, value) {
            (YamlValue::Plain(name), NestedValue::List(tables)) if name == "<<" => merged.extend(tables),
            (YamlValue::Plain(name), table) if name == "<<" => merged.push(table),
            (YamlValue::Plain(name) | YamlValue::Quoted(name), value) => entries.push((name.clone(), value)),
            (_, value) => entries.push((of_yaml(key, depth + 1)?.spelled(ValueFormat::Yaml), value)),
        }
    }
    let mut names = distinct_names(&entries)?;
    // The mapping's own keys win over merged ones, and an earlier merge over a later one.
    for table in merged {
        let NestedValue::Table(more) = table else {
            let cause = "`<<` merges something that is no mapping".to_owned();
            return Err(ValueFileError::Syntax { format: "YAML", cause });
        };
        entries.extend(more.into_iter().filter(|(name, _)| names.insert(name.clone())));
    }
    Ok(NestedValue::Table(entries))
}

fn distinct_names(entries: &[(String, NestedValue)]) -> Result<HashSet<String>, ValueFileError> {
    let mut names = HashSet::new();
    for (name, _) in entries {
        if !names.insert(name.clone()) {
            return Err(ValueFileError::RepeatedKey { key: name.clone() });
        }
    }
    Ok(names)
}

/// Gives a scalar with no quotes its type, by the core schema of YAML 1.2.
fn of_plain(text: &str) -> NestedValue {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => return NestedValue::Null,
        "true" | "True" | "TRUE" => return NestedValue::Bool(true),
        "false" | "False" | "FALSE" => return NestedValue::Bool(false),
        ".nan" | ".NaN" | ".NAN" => return NestedValue::Float(f64::NAN),
        _ => {}
    }
    // PyYAML follows YAML 1.1, in which these are booleans.
    if ["yes", "no", "on", "off"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return NestedValue::Bare(text.to_owned());
    }
    let is_negative = text.starts_with('-');
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    if matches!(unsigned, ".inf" | ".Inf" | ".INF") {
        return NestedValue::Float(if is_negative { f64::NEG_INFINITY } else { f64::INFINITY });
    }
    if !unsigned.strip_prefix('.').unwrap_or(unsigned).starts_with(|c: char| c.is_ascii_digit()) {
        return NestedValue::Text(text.to_owned());
    }

    let digits = unsigned.replace('_', "");
    let integer = match digits.split_at_checked(2) {
        Some(("0x", rest)) => i128::from_str_radix(rest, 16).ok(),
        Some(("0o", rest)) => i128::from_str_radix(rest, 8).ok(),
        Some(("0b", rest)) => i128::from_str_radix(rest, 2).ok(),
        // A leading zero means octal in YAML 1.1, and nothing in 1.2.
        Some(_) if digits.starts_with('0') => None,
        _ => digits.parse().ok(),
    };
    if let Some(integer) = integer {
        return NestedValue::Integer(if is_negative { integer.saturating_neg() } else { integer });
    }
    match digits.parse::<f64>() {
        Ok(number) if digits.contains(['.', 'e', 'E']) => {
            NestedValue::Float(if is_negative { -number } else { number })
        }
        _ => NestedValue::Bare(text.to_owned()),
    }
}

/// Converts a value that the TOML parser has read.
pub fn of_toml(value: &DeValue<'_>) -> Parsed {
    let misfit =
        |text: &str| ValueFileError::Syntax { format: "TOML", cause: format!("{text} is no number") };
    Ok(match value {
        DeValue::String(text) => NestedValue::Text(text.to_string()),
        DeValue::Boolean(truth) => NestedValue::Bool(*truth),
        DeValue::Datetime(time) => NestedValue::Bare(time.to_string()),
        DeValue::Integer(number) => {
            let parsed = i128::from_str_radix(number.as_str(), number.radix());
            NestedValue::Integer(parsed.map_err(|_| misfit(number.as_str()))?)
        }
        DeValue::Float(number) => {
            NestedValue::Float(number.as_str().parse().map_err(|_| misfit(number.as_str()))?)
        }
        DeValue::Array(items) => {
            NestedValue::List(items.iter().map(|item| of_toml(item.get_ref())).collect::<Result<_, _>>()?)
        }
        DeValue::Table(table) => {
            let mut entries = Vec::new();
            for (name, value) in table {
                entries.push((name.get_ref().to_string(), of_toml(value.get_ref())?));
            }
            NestedValue::Table(entries)
        }
    })
}

/// Reads JSON as Python writes it, which may have `NaN` and `Infinity`.
struct JsonValueReader<'a> {
    parser: Jiter<'a>,
    /// How many more values may be read.
    room: usize,
}

enum JsonValueFault {
    Syntax(JiterError),
    Other(ValueFileError),
}

impl From<JiterError> for JsonValueFault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

impl<'a> JsonValueReader<'a> {
    fn of(text: &'a str) -> Self {
        Self { parser: Jiter::new(text.as_bytes()).with_allow_inf_nan(), room: MOST_JSON_VALUES }
    }

    fn whole(&mut self) -> Parsed {
        match self.only_value() {
            Ok(value) => Ok(value),
            Err(JsonValueFault::Other(error)) => Err(error),
            Err(JsonValueFault::Syntax(error)) => {
                Err(ValueFileError::Syntax { format: "JSON", cause: error.description(&self.parser) })
            }
        }
    }

    fn only_value(&mut self) -> Result<NestedValue, JsonValueFault> {
        let first = self.parser.peek()?;
        let value = self.value(first, 0)?;
        self.parser.finish()?;
        Ok(value)
    }

    fn value(&mut self, peek: Peek, depth: usize) -> Result<NestedValue, JsonValueFault> {
        if depth > DEEPEST_VALUE || self.room == 0 {
            return Err(JsonValueFault::Other(ValueFileError::TooLarge));
        }
        self.room -= 1;
        match peek {
            Peek::Null => {
                self.parser.known_null()?;
                Ok(NestedValue::Null)
            }
            Peek::True | Peek::False => Ok(NestedValue::Bool(self.parser.known_bool(peek)?)),
            Peek::String => Ok(NestedValue::Text(self.parser.known_str()?.to_owned())),
            Peek::Array => {
                let mut items = Vec::new();
                let mut next = self.parser.known_array()?;
                while let Some(peek) = next {
                    items.push(self.value(peek, depth + 1)?);
                    next = self.parser.array_step()?;
                }
                Ok(NestedValue::List(items))
            }
            Peek::Object => {
                let mut entries = Vec::new();
                let mut next = self.parser.known_object()?.map(str::to_owned);
                while let Some(name) = next {
                    let peek = self.parser.peek()?;
                    entries.push((name, self.value(peek, depth + 1)?));
                    next = self.parser.next_key()?.map(str::to_owned);
                }
                distinct_names(&entries).map_err(JsonValueFault::Other)?;
                Ok(NestedValue::Table(entries))
            }
            _ => Ok(of_json_number(&String::from_utf8_lossy(self.parser.known_number_bytes(peek)?))),
        }
    }
}

fn of_json_number(text: &str) -> NestedValue {
    if let Ok(integer) = text.parse() {
        return NestedValue::Integer(integer);
    }
    let is_long_integer = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    match text.parse() {
        Ok(number) if !is_long_integer => NestedValue::Float(number),
        _ => NestedValue::Bare(text.to_owned()),
    }
}
