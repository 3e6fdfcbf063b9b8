//! JSON as Python reads and writes it. Most benchmark tools are written in it, and so were the readers of the report.

use std::fmt::Write as _;

use serde_json::Value;

/// Reads one value, or one for each line. `NaN`, `Infinity` and numbers past a double become text, so that the row
/// which has them can be named.
pub fn parse(text: &str) -> serde_json::Result<Vec<Value>> {
    let (mut quoted, mut rest) = (String::new(), text);
    while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_alphanumeric()) {
        let (before, from) = rest.split_at(start);
        let length = if from.starts_with('"') {
            let mut is_escaped = true;
            let ends = |&(_, byte): &(usize, u8)| {
                let is_plain = !is_escaped;
                is_escaped = is_plain && byte == b'\\';
                is_plain && byte == b'"'
            };
            from.bytes().enumerate().find(ends).map_or(from.len(), |(end, _)| end + 1)
        } else {
            from.find(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c)).unwrap_or(from.len())
        };
        let (token, after) = from.split_at(length);
        let quote = if token.parse().is_ok_and(|number: f64| !number.is_finite()) { "\"" } else { "" };
        quoted.extend([before, quote, token, quote]);
        rest = after;
    }
    serde_json::Deserializer::from_str(&(quoted + rest)).into_iter().collect()
}

/// What `bool()` gives.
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

/// What `repr()` gives for a finite float.
pub fn float(number: f64) -> String {
    // Of two shortest spellings that are equally close, Rust takes the higher, and Python the even one.
    let shortest = format!("{number:e}");
    let decimals = shortest.bytes().take_while(|&byte| byte != b'e').filter(u8::is_ascii_digit).count() - 1;
    let text =
        Some(format!("{number:.decimals$e}")).filter(|even| even.parse() == Ok(number)).unwrap_or(shortest);
    let (mantissa, exponent) = text.split_once('e').expect("it is finite");
    let (sign, digits) = (if number.is_sign_negative() { "-" } else { "" }, mantissa.replace(['-', '.'], ""));
    match exponent.parse::<i32>().expect("it is an integer") {
        exponent @ -4..0 => format!("{sign}0.{}{digits}", "0".repeat((-exponent - 1) as usize)),
        exponent @ 0..16 => {
            let digits = format!("{digits:0<0$}", exponent as usize + 2);
            let (whole, fraction) = digits.split_at(exponent as usize + 1);
            format!("{sign}{whole}.{fraction}")
        }
        exponent => format!("{mantissa}e{exponent:+03}"),
    }
}

/// What `json.dumps(value, indent=2, sort_keys=True)` gives, and a newline.
pub fn dump(value: &Value) -> String {
    crate::formats::layout::indented(value, &|leaf| match leaf {
        Value::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
        other => other.to_string().encode_utf16().fold(String::new(), |mut text, unit| {
            let _ = if unit < 0x7f {
                text.write_char(char::from(unit as u8))
            } else {
                write!(text, "\\u{unit:04x}")
            };
            text
        }),
    })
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
}
