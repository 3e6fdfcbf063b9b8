//! Lays JSON out for files whose bytes are promised, and so must not depend on a library's version.

use std::collections::BTreeMap;

use serde_json::Value;

/// Sorted keys, two spaces a level, and a final newline. `spell` gives the text of keys, and of all that holds no
/// other value.
pub fn indented(value: &Value, spell: &dyn Fn(&Value) -> String) -> String {
    block(value, "\n", spell) + "\n"
}

fn block(value: &Value, newline: &str, spell: &dyn Fn(&Value) -> String) -> String {
    let inner = format!("{newline}  ");
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::Array(items) if !items.is_empty() => {
            ('[', items.iter().map(|item| block(item, &inner, spell)).collect(), ']')
        }
        Value::Object(fields) if !fields.is_empty() => {
            let field = |(key, value): (&String, _)| {
                format!("{}: {}", spell(&key.as_str().into()), block(value, &inner, spell))
            };
            ('{', BTreeMap::from_iter(fields).into_iter().map(field).collect(), '}')
        }
        _ => return spell(value),
    };
    format!("{open}{inner}{}{newline}{close}", items.join(&format!(",{inner}")))
}
