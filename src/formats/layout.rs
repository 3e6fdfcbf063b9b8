//! Lays JSON out for files whose bytes are promised, and so must not depend on a library's version.

use std::collections::BTreeMap;

use serde_json::Value;

/// Writes `value` with sorted keys, two spaces for each level, and a final newline. `spell` gives the text of
/// each key, and of each value that holds no other value.
pub fn indented(value: &Value, spell: &dyn Fn(&Value) -> String) -> String {
    block(value, "", spell) + "\n"
}

/// Writes a value whose last line starts with `indent`.
fn block(value: &Value, indent: &str, spell: &dyn Fn(&Value) -> String) -> String {
    let deeper = format!("{indent}  ");
    let mut lines = Vec::new();
    match value {
        Value::Array(items) if !items.is_empty() => {
            for item in items {
                lines.push(format!("{deeper}{}", block(item, &deeper, spell)));
            }
            format!("[\n{}\n{indent}]", lines.join(",\n"))
        }
        Value::Object(fields) if !fields.is_empty() => {
            // The order of a `serde_json` map depends on a feature that any dependency could turn on.
            let sorted: BTreeMap<_, _> = fields.iter().collect();
            for (key, field) in sorted {
                let key = spell(&Value::from(key.as_str()));
                lines.push(format!("{deeper}{key}: {}", block(field, &deeper, spell)));
            }
            format!("{{\n{}\n{indent}}}", lines.join(",\n"))
        }
        _ => spell(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_sorted_and_empty_containers_stay_on_one_line() {
        let value: Value = serde_json::from_str(r#"{"b": [1, {"c": {}}], "a": []}"#).unwrap();
        let expected = "{\n  \"a\": [],\n  \"b\": [\n    1,\n    {\n      \"c\": {}\n    }\n  ]\n}\n";
        assert_eq!(indented(&value, &Value::to_string), expected);
    }
}
