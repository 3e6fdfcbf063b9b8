//! The JSON Schema of a pipeline file, with which editors complete it.
//!
//! Each kind's keys come from its type. Those that all stages have are read by hand, for their errors' sake, and so are
//! described here.

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::{kinds, kinds::command};

/// In draft 7, which TOML editors know best.
pub fn schema() -> Value {
    let (mut generator, common) =
        (SchemaSettings::draft07().with(|own| own.inline_subschemas = true).into_generator(), common());
    let by_reference = |key: &String| (key.clone(), json!({ "$ref": format!("#/definitions/{key}") }));
    let kinds = kinds::schemas(&mut generator).map(|(kind, schema)| {
        let mut schema = schema.to_value();
        drop_nulls(&mut schema);
        let keys = schema["properties"].as_object_mut().expect("settings are a struct");
        keys.extend(common.keys().map(by_reference));
        keys.insert(
            "kind".into(),
            json!({ "description": "What the stage does; by default, it runs a command.", "const": kind }),
        );
        let mut required = schema["required"].as_array().cloned().unwrap_or_default();
        required.extend((kind != command::KIND).then(|| "kind".into()));
        (schema["title"], schema["required"]) = (kind.into(), required.into());
        schema
    });
    let stages = json!({
        "description": "The stages, by name.", "type": "object", "additionalProperties": { "oneOf": Vec::from_iter(kinds) },
    });
    let defaults = ["require", "umask", "deterministic", "slurm"].map(|key| by_reference(&key.into()));
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": super::FILE_NAME,
        "type": "object",
        "properties": Map::from_iter(defaults.into_iter().chain([("stage".into(), stages)])),
        "additionalProperties": false,
        "definitions": common,
    })
}

fn common() -> Map<String, Value> {
    let of = |types: Value| json!({ "type": types });
    let (text, truth, quantity) =
        (of("string".into()), of("boolean".into()), of(json!(["string", "number"])));
    let any = |choices: &[&Value]| json!({ "anyOf": choices });
    let list = |item: &Value| json!({ "type": "array", "items": item });
    let table = |value: &Value| json!({ "type": "object", "additionalProperties": value });
    let texts = any(&[&text, &list(&text)]);

    let limits = record([
        ("rtol", "The largest relative difference.", &quantity),
        ("atol", "The largest absolute difference.", &quantity),
        ("ulp", "The most steps between two floats.", &quantity),
    ]);
    let named = json!({ "enum": ["bytes", "content", "observed", "behaviour", "behavior"] });
    let contract = any(&[&named, &limits, &json!({ "type": "string", "pattern": "=" })]);
    let compare = (
        "compare",
        "What a replay must give: bytes, content, limits or behaviour. observed asks for nothing.",
        &contract,
    );
    let volatile = (
        "volatile",
        "JSON pointers to values that are no part of the content, such as /run/started.",
        &texts,
    );
    let mut output = record([("path", "A file or folder.", &text), compare, volatile]);
    output["required"] = json!(["path"]);

    let require = record([
        ("host", "The host's name.", &quantity),
        ("free_disk", "Room on each path's file system, as in { \".\" = \"50 GiB\" }.", &table(&quantity)),
        ("gpu_model", "Whole words of the card's name.", &quantity),
        ("gpu_idle", "The card has no compute processes.", &truth),
    ]);
    let slurm = record([
        ("cpus", "Cores for the job.", &json!({ "type": "integer", "minimum": 1 })),
        ("memory", "Memory for the job, such as \"32 GiB\".", &quantity),
        ("time", "Its time limit, such as \"2h\".", &text),
        ("partition", "Its partition.", &text),
    ]);
    described([
        ("in", "Files and folders that it reads.", &texts),
        ("out", "Files and folders that it writes.", &any(&[&text, &output, &list(&any(&[&text, &output]))])),
        ("after", "Stages that must succeed first, beyond those that write its inputs.", &texts),
        compare,
        volatile,
        ("exclude", "Patterns for what is no part of a declared folder.", &texts),
        (
            "env",
            "Variables that it depends on: names, or a table of values to set.",
            &any(&[&texts, &table(&quantity)]),
        ),
        ("secrets", "Variables to pass on, and to keep out of the ledger.", &texts),
        ("timeout", "Seconds, or a duration such as \"2h 30m\".", &quantity),
        ("store", "False hashes its inputs and outputs, and keeps no copies.", &truth),
        ("image", "The stage that gives its container's image.", &text),
        ("memory", "The container's memory, such as \"2 GiB\".", &quantity),
        ("cpus", "The container's processor time, in cores.", &quantity),
        (
            "gpus",
            "A count, a list of cards' numbers, or \"all\".",
            &any(&[&quantity, &list(&of("integer".into()))]),
        ),
        ("network", "Gives the container a network.", &truth),
        ("require", "What the host must have.", &require),
        ("umask", "The umask, such as \"022\".", &quantity),
        ("lock", "The lock stage without which it does not start.", &text),
        ("deterministic", "Pins threads, kernels, hash seed, time zone, locale and umask.", &truth),
        ("slurm", "What a job asks for, with --on slurm.", &slurm),
    ])
}

/// A key, what it means, and its type.
type Key<'a> = (&'a str, &'a str, &'a Value);

fn described<const N: usize>(keys: [Key<'_>; N]) -> Map<String, Value> {
    let describe = |(key, description, schema): Key<'_>| {
        let mut schema = schema.clone();
        schema["description"] = description.into();
        (key.to_owned(), schema)
    };
    keys.into_iter().map(describe).collect()
}

fn record<const N: usize>(keys: [Key<'_>; N]) -> Value {
    json!({ "type": "object", "properties": described(keys), "additionalProperties": false })
}

/// TOML has no null, so an editor must not offer one for an optional key.
fn drop_nulls(schema: &mut Value) {
    let is_null = |value: &Value| value.is_null() || value == "null" || *value == json!({ "type": "null" });
    match schema {
        Value::Array(items) => {
            items.retain(|item| !is_null(item));
            items.iter_mut().for_each(drop_nulls);
        }
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::pipeline::parse::COMMON_KEYS;

    #[test]
    fn every_key_of_every_kind_is_described() {
        let schema = schema();
        let kinds = schema["properties"]["stage"]["additionalProperties"]["oneOf"].as_array().unwrap();
        assert_eq!(Vec::from_iter(kinds.iter().map(|kind| &kind["title"])), kinds::KINDS);
        for (key, described) in kinds.iter().flat_map(|kind| kind["properties"].as_object().unwrap()) {
            assert!(described["description"].is_string() || described["$ref"].is_string(), "{key}");
        }
        let common = common();
        assert_eq!(
            BTreeSet::from_iter(common.keys().map(String::as_str).chain(["kind"])),
            COMMON_KEYS.into()
        );
    }
}
