//! Opens YAML and TOML as values, like JSON. Comments, spacing, quoting, aliases and the order of keys are packaging.

use std::io::Read as _;

use toml::de::{DeTable, DeValue};

use crate::{
    base::os::files,
    formats::{
        blob::Blob,
        diff::{
            digest,
            document::{self, ContentDocument, ContentFields, ContentNode, DEEPEST_VALUE},
            numbers::ParsedNumber,
            packaging::Packaging,
            readers::{SniffedFile, library::refusal},
        },
        fault::{Malformed, ReadResult, ensure},
        yaml::{self, YamlNode, YamlValue},
    },
};

const LONGEST_YAML_BYTES: u64 = 32 << 20;
/// The parser of TOML takes up to a hundred times the text's size in memory.
const LONGEST_TOML_BYTES: u64 = 4 << 20;

/// Returns the text of a file. Bytes that are no text in its encoding are a fault, so that no two files give one text.
fn text_of(blob: &Blob) -> ReadResult<String> {
    let mut text = String::new();
    files::decoded(blob.reader()).read_to_string(&mut text)?;
    Ok(text)
}

pub fn open_toml(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    ensure(file.blob.len() <= LONGEST_TOML_BYTES, Malformed::Unsupported("more than 4 MiB of text"))?;
    // The parser would keep the carriage returns in a string of several lines.
    let text = text_of(file.blob)?.replace("\r\n", "\n");
    let with_line = |error: toml::de::Error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
        refusal(format_args!("{} at line {line}", error.message().trim_end()))
    };
    // Dotted keys can nest tables so deep that making values of them would overflow the stack.
    check_toml_depth(&DeValue::Table(DeTable::parse(&text).map_err(with_line)?.into_inner()), 0)?;
    let table: toml::Table = text.parse().map_err(with_line)?;
    Ok(ContentDocument::of_values(
        "TOML",
        toml_node(toml::Value::Table(table)),
        file.terms,
        Packaging::default(),
    ))
}

fn check_toml_depth(value: &DeValue<'_>, depth: usize) -> ReadResult<()> {
    ensure(depth <= DEEPEST_VALUE, Malformed::TooDeep)?;
    match value {
        DeValue::Array(items) => {
            items.iter().try_for_each(|item| check_toml_depth(item.get_ref(), depth + 1))
        }
        DeValue::Table(fields) => {
            fields.values().try_for_each(|field| check_toml_depth(field.get_ref(), depth + 1))
        }
        _ => Ok(()),
    }
}

fn toml_node(value: toml::Value) -> ContentNode {
    match value {
        toml::Value::String(text) => ContentNode::text(&text),
        toml::Value::Integer(number) => ContentNode::Number(ParsedNumber::Integer(number.into())),
        toml::Value::Float(number) => ContentNode::Number(ParsedNumber::Float(number)),
        toml::Value::Boolean(truth) => ContentNode::Atom(truth.to_string()),
        toml::Value::Datetime(time) => ContentNode::Atom(time.to_string()),
        toml::Value::Array(items) => ContentNode::List(items.into_iter().map(toml_node).collect()),
        toml::Value::Table(fields) => {
            ContentNode::Map(fields.into_iter().map(|(key, value)| (key, toml_node(value))).collect())
        }
    }
}

pub fn open_yaml(file: SniffedFile<'_>) -> ReadResult<ContentDocument> {
    ensure(file.blob.len() <= LONGEST_YAML_BYTES, Malformed::LongJson)?;
    let text = text_of(file.blob)?;
    // The parser takes a NUL for the end of the text.
    ensure(!text.contains('\0'), Malformed::TrailingBytes)?;
    let mut documents = Vec::new();
    for root in yaml::parse(&text)? {
        documents.push(yaml_node(root)?);
    }
    let root = match documents.len() {
        1 => documents.remove(0),
        _ => {
            ContentNode::Map(ContentFields::from([("<documents>".to_owned(), ContentNode::List(documents))]))
        }
    };
    Ok(ContentDocument::of_values("YAML", root, file.terms, Packaging::default()))
}

fn yaml_node(node: YamlNode) -> ReadResult<ContentNode> {
    let value = match node.value {
        // A tag decides what its scalar means, so the spelling is kept.
        YamlValue::Plain(text) if node.tag.is_none() => plain_scalar(&text),
        YamlValue::Plain(text) | YamlValue::Quoted(text) => ContentNode::text(&text),
        YamlValue::Sequence(items) => {
            ContentNode::List(items.into_iter().map(yaml_node).collect::<ReadResult<_>>()?)
        }
        YamlValue::Mapping(entries) => {
            let mut fields = ContentFields::new();
            for (key, value) in entries {
                document::insert(&mut fields, key_name(yaml_node(key)?)?, yaml_node(value)?);
            }
            ContentNode::Map(fields)
        }
    };
    let Some(tag) = node.tag else { return Ok(value) };
    let fields = [("<tag>".to_owned(), ContentNode::text(&tag)), ("<value>".to_owned(), value)];
    Ok(ContentNode::Map(fields.into()))
}

/// Names a field. A string stands for itself, unless it could be taken for another key or for one of our own names.
fn key_name(key: ContentNode) -> ReadResult<String> {
    match (key.as_text(), &key) {
        (Some(text), _) if !text.starts_with(['[', '<']) => Ok(text),
        (_, ContentNode::Atom(_) | ContentNode::Number(_)) => Ok(format!("[{}]", key.brief())),
        _ => Ok(format!("[{}]", digest::of_value(&key)?)),
    }
}

/// Gives a scalar with no quotes its type, as YAML 1.2 does. One that YAML 1.1 takes for a truth value, a date or
/// another number, as it does `yes`, `010` and `12:30`, equals only the same spelling with no quotes.
fn plain_scalar(text: &str) -> ContentNode {
    let unquoted = || ContentNode::Atom(format!("{text} (unquoted)"));
    let float = |value| ContentNode::Number(ParsedNumber::Float(value));
    match text {
        "" | "~" | "null" | "Null" | "NULL" => return ContentNode::Atom("null".to_owned()),
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => {
            return ContentNode::Atom(text.to_lowercase());
        }
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => return float(f64::INFINITY),
        "-.inf" | "-.Inf" | "-.INF" => return float(f64::NEG_INFINITY),
        ".nan" | ".NaN" | ".NAN" => return float(f64::NAN),
        "yes" | "Yes" | "YES" | "no" | "No" | "NO" | "on" | "On" | "ON" | "off" | "Off" | "OFF" | "<<"
        | "=" => {
            return unquoted();
        }
        _ => {}
    }
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let may_be_number_or_date = matches!(unsigned.as_bytes(), [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..])
        && unsigned.chars().all(|c| c.is_ascii_hexdigit() || "xo_.:+- TtZ".contains(c));
    if !may_be_number_or_date {
        return ContentNode::text(text);
    }
    let may_be_octal = matches!(unsigned.as_bytes(), [b'0', b'0'..=b'9', ..]);
    match ParsedNumber::parse(text.as_bytes()) {
        Some(number) if !may_be_octal => ContentNode::Number(number),
        _ => unquoted(),
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::Verdict;

    use crate::formats::diff::compare_bytes;

    #[test]
    fn spelling_is_packaging_unless_some_parser_would_read_another_value() {
        let verdict = |a: &str, b: &str| compare_bytes("a.yaml", a, b).verdict;
        assert_eq!(
            verdict("a: &x [1.0, b] # note\nc: *x", "{c: [1, 'b'], \"a\": [1, b]}"),
            Verdict::SameContent
        );
        assert_eq!(verdict("a: ~\nb: True\n", "\u{feff}b: true\r\na:\r\n"), Verdict::SameContent);
        for (a, b) in [
            ("a: 1", "a: '1'"),
            ("a: no", "a: 'no'"),
            ("a: 010", "a: 10"),
            ("a: 12:30", "a: '12:30'"),
            ("a: nan", "a: .nan"),
            ("1: a", "'1': a"),
            ("a: !x b", "a: !y b"),
            ("a: 1\na: 2", "a: 2"),
            ("a: 1\n---\na: 2", "- a: 1\n- a: 2"),
            ("a: 1\n\0b: 2", "a: 1\n\0b: 3"),
            ("<<: {a: 1}", "'<<': {a: 1}"),
        ] {
            assert_eq!(verdict(a, b), Verdict::Diverged, "{a} and {b}");
        }
    }

    #[test]
    fn dotted_keys_cannot_overflow_the_stack() {
        let key = vec!["k"; 70].join(".");
        let text = format!("{}x = 1{}", format!("{key} = {{").repeat(70), "}".repeat(70));
        assert!(compare_bytes("a.toml", text, "").doubts[0].ends_with("nested too deep"));
    }

    #[test]
    fn a_file_with_an_error_is_compared_as_text_and_the_line_is_named() {
        let found = compare_bytes("a.toml", "a = 1\nb = \n", "a = 1\nb = 2\n");
        assert!(found.doubts[0].contains("not read as TOML") && found.doubts[0].ends_with("at line 2"));
    }
}
