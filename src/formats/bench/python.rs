//! Reads and writes JSON as Python does. Most benchmark tools are written in Python, and so are the programs
//! that read the report.

use serde::Serialize;
use serde_json::Value;

use crate::formats::layout;

/// Reads one JSON value, or one for each line. `NaN`, `Infinity` and numbers too large for a double become text,
/// so that the row which has them can be named, and so that they do no harm in a field that is not compared.
pub fn parse(text: &str) -> serde_json::Result<Vec<Value>> {
    let json = quote_non_finite(text);
    serde_json::Deserializer::from_str(&json).into_iter().collect()
}

/// Puts quotes around each bare word that stands for a number which is not finite.
///
/// A parser with Python's extensions, such as `jiter`, would not do: it knows `NaN` and `Infinity`, but refuses
/// the `nan`, `-nan` and `inf` that C's `printf` writes.
fn quote_non_finite(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_alphanumeric()) {
        json.push_str(&rest[..start]);
        rest = &rest[start..];

        // A string is passed over whole, so that no word inside it is touched.
        let length = if rest.starts_with('"') { string_length(rest) } else { word_length(rest) };
        let token = &rest[..length];
        if token.parse::<f64>().is_ok_and(|number| !number.is_finite()) {
            json.extend(["\"", token, "\""]);
        } else {
            json.push_str(token);
        }
        rest = &rest[length..];
    }
    json.push_str(rest);
    json
}

/// Returns the length of the string that `text` starts with, quotes included. One that never ends takes the rest.
fn string_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut at = 1;
    while at < bytes.len() {
        match bytes[at] {
            b'"' => return at + 1,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    text.len()
}

/// Returns the length of the number or the bare word that `text` starts with.
fn word_length(text: &str) -> usize {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '+' | '-' | '.');
    text.find(|c| !is_in_word(c)).unwrap_or(text.len())
}

/// Returns what Python's `bool()` gives for a value.
pub fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

/// Returns what Python's `repr()` gives for a number of JSON, which is an integer or a float.
pub fn number(number: &serde_json::Number) -> String {
    match number.as_f64() {
        Some(value) if number.is_f64() => float(value),
        _ => number.to_string(),
    }
}

/// Returns what Python's `repr()` gives for a finite float.
pub fn float(number: f64) -> String {
    let scientific = shortest_scientific(number);
    let (mantissa, exponent) = scientific.split_once('e').expect("it is finite");
    let exponent: i32 = exponent.parse().expect("it is an integer");
    let sign = if number.is_sign_negative() { "-" } else { "" };
    let digits = mantissa.replace(['-', '.'], "");
    // Python writes an exponent only for what is below 1e-4, or from 1e16.
    match exponent {
        -4..0 => {
            let zeros = "0".repeat((-exponent - 1) as usize);
            format!("{sign}0.{zeros}{digits}")
        }
        0..16 => {
            // Zeros fill up the whole part, and give the fraction at least one digit.
            let whole_digits = exponent as usize + 1;
            let padded = format!("{digits:0<width$}", width = whole_digits + 1);
            let (whole, fraction) = padded.split_at(whole_digits);
            format!("{sign}{whole}.{fraction}")
        }
        _ => format!("{mantissa}e{exponent:+03}"),
    }
}

/// Spells a float as in `1.25e-3`, with the fewest digits that read back as the same float.
fn shortest_scientific(number: f64) -> String {
    // Of two shortest spellings that are equally close, Rust takes the higher, and Python the even one. Rust does
    // round to even when it is told the number of decimals.
    let shortest = format!("{number:e}");
    let (mantissa, _) = shortest.split_once('e').expect("it is finite");
    let decimals = mantissa.bytes().filter(u8::is_ascii_digit).count() - 1;
    let even = format!("{number:.decimals$e}");
    if even.parse() == Ok(number) { even } else { shortest }
}

/// Returns what Python's `json.dumps(value, indent=2, sort_keys=True)` gives, and a newline.
pub fn dump(value: &impl Serialize) -> String {
    let value = serde_json::to_value(value).expect("reports are plain JSON");
    layout::indented(&value, &spell_leaf)
}

fn spell_leaf(leaf: &Value) -> String {
    match leaf {
        Value::Number(value) => number(value),
        other => escape_to_ascii(&other.to_string()),
    }
}

/// Escapes DEL and all that is not ASCII, as Python does, with one `\u` for each unit of UTF-16.
fn escape_to_ascii(json: &str) -> String {
    let mut ascii = String::new();
    for unit in json.encode_utf16() {
        if unit < 0x7f {
            ascii.push(char::from(unit as u8));
        } else {
            ascii.push_str(&format!("\\u{unit:04x}"));
        }
    }
    ascii
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_bare_words_for_what_is_not_finite_become_text() {
        let text = r#"{"a\"NaN\\": [NaN, -Infinity, 1e999, -1e-3, true, "é NaN"]} 2"#;
        assert_eq!(
            parse(text).unwrap(),
            [json!({"a\"NaN\\": ["NaN", "-Infinity", "1e999", -0.001, true, "é NaN"]}), json!(2)]
        );
    }

    #[test]
    fn the_words_that_printf_writes_are_read_too() {
        assert_eq!(parse("[nan, -nan, inf, -inf]").unwrap(), [json!(["nan", "-nan", "inf", "-inf"])]);
        assert!(parse("[fast]").is_err());
        assert!(parse(r#"["cut short\"#).is_err());
    }

    #[test]
    fn floats_are_spelled_as_python_spells_them() {
        for (value, repr) in [
            (0.0, "0.0"),
            (-120.0, "-120.0"),
            (0.0001, "0.0001"),
            (0.000015, "1.5e-05"),
            (1e15, "1000000000000000.0"),
            (1e16, "1e+16"),
        ] {
            assert_eq!(float(value), repr);
        }
    }

    #[test]
    fn a_dump_is_sorted_and_in_ascii() {
        assert_eq!(
            dump(&json!({"b": 1, "a": "é😀"})),
            "{\n  \"a\": \"\\u00e9\\ud83d\\ude00\",\n  \"b\": 1\n}\n"
        );
    }
}
