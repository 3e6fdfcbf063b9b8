//! Writes a value as text: as a word of a command, or as it would stand in a file.

use super::{NestedValue, ValueFormat};

impl NestedValue {
    /// Spells a scalar for a command or a path, as DVC does. Returns `None` for a list or a table.
    pub fn word(&self) -> Option<String> {
        match self {
            Self::Null => Some("None".to_owned()),
            Self::Bool(truth) => Some(truth.to_string()),
            Self::Integer(number) => Some(number.to_string()),
            Self::Float(number) => Some(as_python_does(*number)),
            Self::Text(text) | Self::Bare(text) => Some(text.clone()),
            Self::Tagged(_, inner) => inner.word(),
            Self::List(_) | Self::Table(_) => None,
        }
    }

    /// Spells the value on one line. TOML has no null, so a value that holds one does not read back.
    pub fn spelled(&self, format: ValueFormat) -> String {
        match self {
            Self::Null => "null".to_owned(),
            Self::Bool(truth) => truth.to_string(),
            Self::Integer(number) => number.to_string(),
            Self::Float(number) => float_in(format, *number),
            Self::Bare(text) if format == ValueFormat::Yaml => text.clone(),
            Self::Text(text) | Self::Bare(text) => quoted(text),
            Self::Tagged(tag, inner) => format!("{tag} {}", inner.spelled(format)),
            Self::List(items) => {
                let items: Vec<_> = items.iter().map(|item| item.spelled(format)).collect();
                format!("[{}]", items.join(", "))
            }
            Self::Table(entries) => {
                let sign = if format == ValueFormat::Toml { " =" } else { ":" };
                let mut parts = Vec::new();
                for (name, value) in entries {
                    parts.push(format!("{}{sign} {}", key_in(format, name), value.spelled(format)));
                }
                format!("{{{}}}", parts.join(", "))
            }
        }
    }
}

fn key_in(format: ValueFormat, name: &str) -> String {
    let is_plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    if is_plain && format != ValueFormat::Json { name.to_owned() } else { quoted(name) }
}

/// A JSON string is a string of YAML and TOML too, once the control characters that JSON allows are escaped.
fn quoted(text: &str) -> String {
    crate::base::text::json_line(&text).trim_end().to_owned()
}

fn float_in(format: ValueFormat, number: f64) -> String {
    let python = as_python_does(number);
    match format {
        ValueFormat::Toml => python,
        ValueFormat::Json => python.replace("inf", "Infinity").replace("nan", "NaN"),
        ValueFormat::Yaml if !number.is_finite() => python.replace("inf", ".inf").replace("nan", ".nan"),
        // YAML 1.1 takes a number with no point for a string.
        ValueFormat::Yaml if !python.contains('.') => python.replace('e', ".0e"),
        ValueFormat::Yaml => python,
    }
}

/// Returns Python's `repr` of a float.
fn as_python_does(number: f64) -> String {
    let scientific = format!("{number:e}");
    let Some((mantissa, exponent)) = scientific.split_once('e') else { return scientific.to_lowercase() };
    let exponent: i32 = exponent.parse().expect("Rust has written a number");
    if !(-4..16).contains(&exponent) {
        return format!("{mantissa}e{exponent:+03}");
    }
    if number.fract() == 0.0 { format!("{number:.1}") } else { number.to_string() }
}
