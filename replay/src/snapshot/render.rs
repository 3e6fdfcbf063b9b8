//! Lays JSON out for people and for `git diff`.

use serde_json::Value;

/// What fits in this many characters stays on one line.
const WIDTH: usize = 100;

/// The text of a snapshot file: sorted keys, two spaces a level, and a final newline.
pub fn render(value: &Value) -> String {
    block(value, 0) + "\n"
}

fn block(value: &Value, depth: usize) -> String {
    let line = one_line(value);
    let Some((open, items, close)) = parts(value, |item| block(item, depth + 1))
        .filter(|_| line.chars().count() + 2 * depth > WIDTH || depth == 0)
    else {
        return line;
    };
    if items.is_empty() {
        return line;
    }
    let (outer, inner) = ("  ".repeat(depth), "  ".repeat(depth + 1));
    format!("{open}\n{inner}{}\n{outer}{close}", items.join(&format!(",\n{inner}")))
}

fn one_line(value: &Value) -> String {
    parts(value, one_line).map_or_else(
        || value.to_string(),
        |(open, items, close)| format!("{open}{}{close}", items.join(", ")),
    )
}

fn parts(value: &Value, spell: impl Fn(&Value) -> String) -> Option<(char, Vec<String>, char)> {
    match value {
        Value::Array(items) => Some(('[', items.iter().map(spell).collect(), ']')),
        Value::Object(fields) => {
            let sorted: std::collections::BTreeMap<_, _> = fields.iter().collect();
            Some((
                '{',
                sorted
                    .into_iter()
                    .map(|(key, field)| format!("{}: {}", Value::from(key.as_str()), spell(field)))
                    .collect(),
                '}',
            ))
        }
        _ => None,
    }
}
