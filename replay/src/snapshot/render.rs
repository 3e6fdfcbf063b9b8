//! Lays JSON out for people and for `git diff`.

use std::collections::BTreeMap;

use serde_json::Value;

/// What fits in this many characters stays on one line.
const WIDTH: usize = 100;

/// The text of a snapshot file: sorted keys, two spaces a level, and a final newline.
pub fn render(value: &Value) -> String {
    block(value, 0) + "\n"
}

/// Writes a value on one line if it fits, and otherwise with a line for each item.
fn block(value: &Value, depth: usize) -> String {
    let line = one_line(value);
    // The outermost value always gets a line for each stage, so that a diff names the stage that changed.
    if depth > 0 && line.chars().count() + 2 * depth <= WIDTH {
        return line;
    }
    match Bracketed::of(value, |item| block(item, depth + 1)) {
        Some(Bracketed { open, items, close }) if !items.is_empty() => {
            let outer = "  ".repeat(depth);
            let inner = "  ".repeat(depth + 1);
            let items = items.join(&format!(",\n{inner}"));
            format!("{open}\n{inner}{items}\n{outer}{close}")
        }
        _ => line,
    }
}

fn one_line(value: &Value) -> String {
    match Bracketed::of(value, one_line) {
        Some(Bracketed { open, items, close }) => format!("{open}{}{close}", items.join(", ")),
        None => value.to_string(),
    }
}

/// An array or an object, with its brackets and the text of each of its items.
struct Bracketed {
    open: char,
    items: Vec<String>,
    close: char,
}

impl Bracketed {
    /// Returns `None` for a value that is neither. `write` gives the text of a value inside it.
    fn of(value: &Value, write: impl Fn(&Value) -> String) -> Option<Self> {
        match value {
            Value::Array(items) => {
                Some(Self { open: '[', items: items.iter().map(write).collect(), close: ']' })
            }
            Value::Object(fields) => {
                // A program that uses this crate may have turned on serde_json's `preserve_order`.
                let sorted: BTreeMap<&String, &Value> = fields.iter().collect();
                let mut items = Vec::new();
                for (key, field) in sorted {
                    items.push(format!("{}: {}", Value::from(key.as_str()), write(field)));
                }
                Some(Self { open: '{', items, close: '}' })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_stage_gets_a_line_and_only_long_values_are_broken_up() {
        assert_eq!(render(&json!({})), "{}\n");
        assert_eq!(
            render(&json!({"b": [1, 2], "a": {"k": "v"}})),
            "{\n  \"a\": {\"k\": \"v\"},\n  \"b\": [1, 2]\n}\n"
        );

        let long = "x".repeat(WIDTH);
        assert_eq!(
            render(&json!({"a": [long, 1]})),
            format!("{{\n  \"a\": [\n    \"{long}\",\n    1\n  ]\n}}\n")
        );
    }
}
