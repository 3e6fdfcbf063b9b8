//! The JSON Schema of a pipeline file, with which editors complete it.
//!
//! Each kind's keys come from its type. Those that all stages have are read by hand, for their errors' sake, and
//! so are described here.

use schemars::{Schema, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use crate::kinds::{self, command};

/// Returns the schema, in draft 7, which TOML editors know best.
pub fn schema() -> Value {
    let mut generator = SchemaSettings::draft07().with(|own| own.inline_subschemas = true).into_generator();
    let common = common_keys();
    let stages: Vec<Value> = kinds::schemas(&mut generator)
        .map(|(kind, settings)| stage_schema(kind, settings, &common))
        .collect();

    let mut top_keys = Map::new();
    for key in [
        "require",
        "umask",
        "deterministic",
        "strict",
        "slurm",
        "track_environment",
        "cache",
        "clear_folders",
    ] {
        top_keys.insert(key.into(), reference_to(key));
    }
    top_keys.insert(
        "stage".into(),
        json!({ "description": "The stages, by name.", "type": "object", "additionalProperties": { "oneOf": stages } }),
    );
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": super::FILE_NAME,
        "type": "object",
        "properties": top_keys,
        "additionalProperties": false,
        "definitions": common,
    })
}

/// Returns the schema of a stage of one kind: the kind's own settings, the common keys, and `kind` itself.
fn stage_schema(kind: &str, settings: Schema, common: &Map<String, Value>) -> Value {
    let mut schema = settings.to_value();
    drop_nulls(&mut schema);

    let keys = schema["properties"].as_object_mut().expect("settings are a struct");
    for key in common.keys() {
        // `bench-compare` has a key `metrics` of its own.
        keys.entry(key).or_insert_with(|| reference_to(key));
    }
    keys.insert(
        "kind".into(),
        json!({ "description": "What the stage does; by default, it runs a command.", "const": kind }),
    );

    let mut required = schema["required"].as_array().cloned().unwrap_or_default();
    if kind != command::KIND {
        required.push("kind".into());
    }
    schema["title"] = kind.into();
    schema["required"] = required.into();
    schema
}

fn reference_to(common_key: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{common_key}") })
}

/// Describes the keys that all stages have, except for `kind`.
fn common_keys() -> Map<String, Value> {
    let input = || any_of([string(), input_table(), gathering_table()]);
    let inputs = any_of([input(), list_of(input())]);
    let axis = any_of([string(), json!({ "type": ["array", "object"] })]);
    let outputs = any_of([string(), output_table(), list_of(any_of([string(), output_table()]))]);
    let variables = any_of([strings(), table_of(quantity())]);
    let gpus = any_of([quantity(), list_of(json!({ "type": "integer" }))]);
    Map::from_iter([
        key("in", "Files, folders and patterns that it reads.", inputs),
        key("out", "Files and folders that it writes.", outputs),
        key("after", "Stages that must succeed first, beyond those that write its inputs.", strings()),
        compare_key(),
        volatile_key(),
        key("exclude", "Patterns for what is no part of a declared folder.", strings()),
        key("env", "Variables that it depends on: names, or a table of values to set.", variables),
        key("secrets", "Variables to pass on, and to keep out of the ledger.", strings()),
        key("timeout", "Seconds, or a duration such as \"2h 30m\".", quantity()),
        key("store", "False hashes its inputs and outputs, and keeps no copies.", boolean()),
        key("image", "The stage that gives its container's image.", string()),
        key("memory", "The memory of its container or its point, such as \"2 GiB\".", quantity()),
        key("cpus", "The cores of its container or its point.", quantity()),
        key("gpus", "A count, a list of cards' numbers, or \"all\".", gpus),
        key("network", "Gives the container a network.", boolean()),
        key("require", "What the host must have.", require_table()),
        key("umask", "The umask, such as \"022\".", quantity()),
        key("lock", "The lock stage without which it does not start.", string()),
        key("deterministic", "Pins threads, kernels, hash seed, time zone, locale and umask.", boolean()),
        key("track_environment", "Other programs or Python packages make the stage stale.", boolean()),
        persist_key(),
        key("trace", "Finds what the command really reads, and counts that as input.", boolean()),
        key(
            "steps",
            "Signs a digest after each step of a training, or each Nth.",
            any_of([boolean(), json!({ "type": "integer", "minimum": 1 })]),
        ),
        key("exact", "Runs PyTorch under arithmetic that gives the same bits on any CPU or GPU.", boolean()),
        key("strict", "Fails the stage on a failure inside a pipe or in the background.", boolean()),
        key(
            "background",
            "What becomes of processes that outlive the command.",
            json!({ "enum": ["wait", "stop"] }),
        ),
        key("slurm", "What a job asks for, with --on slurm.", slurm_table()),
        key("params", "Keys that it depends on, by their files.", any_of([strings(), table_of(strings())])),
        key(
            "matrix",
            "Makes a stage for each combination, or for each point of that sweep.",
            any_of([string(), table_of(axis)]),
        ),
        key("metrics", "Outputs in JSON, YAML or CSV whose values are signed with the run.", strings()),
        key("cache", "Takes the outputs of an earlier run of the same work from the store.", boolean()),
        key(
            "rules",
            "What must hold of other stages before it starts.",
            any_of([rule_table(), list_of(rule_table())]),
        ),
        key("workdir", "The folder in which it runs, and from which its paths start.", string()),
        key("frozen", "Keeps its outputs although it is stale.", boolean()),
        key("clear_folders", "Sets an output folder aside whole, and not just its entries.", boolean()),
    ])
}

fn compare_key() -> (String, Value) {
    let named = json!({ "enum": ["bytes", "content", "observed", "behaviour", "behavior"] });
    let limits_table = table_with([
        key("rtol", "The largest relative difference.", quantity()),
        key("atol", "The largest absolute difference.", quantity()),
        key("ulp", "The most steps between two floats.", quantity()),
    ]);
    let limits_text = json!({ "type": "string", "pattern": "=" });
    key(
        "compare",
        "What a replay must give: bytes, content, limits or behaviour. observed asks for nothing.",
        any_of([named, limits_table, limits_text]),
    )
}

fn volatile_key() -> (String, Value) {
    key(
        "volatile",
        "JSON pointers to values that are no part of the content, such as /run/started.",
        strings(),
    )
}

fn persist_key() -> (String, Value) {
    key("persist", "Starts from what lies at the output, which is otherwise set aside.", boolean())
}

fn path_keys() -> [(String, Value); 2] {
    [
        key("path", "A file or folder.", string()),
        key("exclude", "Patterns for what is no part of it.", strings()),
    ]
}

fn input_table() -> Value {
    let mut input = table_with(path_keys());
    input["required"] = json!(["path"]);
    input
}

fn gathering_table() -> Value {
    let mut gathering =
        table_with([key("stage", "A stage or a sweep, all of whose outputs are read.", string())]);
    gathering["required"] = json!(["stage"]);
    gathering
}

fn rule_table() -> Value {
    let mut rule = table_with([
        key("stage", "The stage that is judged, or a sweep for all its points.", string()),
        key("metric", "A metric of that stage.", string()),
        key("min", "The least value that passes.", quantity()),
        key("max", "The greatest value that passes.", quantity()),
        key("replayed", "That stage must have passed a replay.", boolean()),
    ]);
    rule["required"] = json!(["stage"]);
    rule
}

fn output_table() -> Value {
    let [path, exclude] = path_keys();
    let unordered = || key("unordered", "The order of a table's rows is no part of the content.", boolean());
    let pattern = key("pattern", "Which members are meant, such as *.json.", string());
    let mut member = table_with([pattern, compare_key(), volatile_key(), unordered()]);
    member["required"] = json!(["pattern"]);
    let members =
        key("members", "Contracts for members of a folder. The first that matches counts.", list_of(member));
    let mut output =
        table_with([path, exclude, compare_key(), volatile_key(), unordered(), members, persist_key()]);
    output["required"] = json!(["path"]);
    output
}

fn require_table() -> Value {
    table_with([
        key("host", "The host's name.", quantity()),
        key(
            "free_disk",
            "Room on each path's file system, as in { \".\" = \"50 GiB\" }.",
            table_of(quantity()),
        ),
        key("gpu_model", "Whole words of the card's name.", quantity()),
        key("gpu_idle", "The card has no compute processes.", boolean()),
    ])
}

fn slurm_table() -> Value {
    table_with([
        key("cpus", "Cores for the job.", json!({ "type": "integer", "minimum": 1 })),
        key("memory", "Memory for the job, such as \"32 GiB\".", quantity()),
        key("time", "Its time limit, such as \"2h\".", string()),
        key("partition", "Its partition.", string()),
    ])
}

/// Returns the entry for one key in the `properties` of a schema.
fn key(name: &str, description: &str, mut schema: Value) -> (String, Value) {
    schema["description"] = description.into();
    (name.to_owned(), schema)
}

/// Describes a table that may have these keys, and no others.
fn table_with<const N: usize>(keys: [(String, Value); N]) -> Value {
    json!({ "type": "object", "properties": Map::from_iter(keys), "additionalProperties": false })
}

/// Describes a table with any keys.
fn table_of(value: Value) -> Value {
    json!({ "type": "object", "additionalProperties": value })
}

fn list_of(item: Value) -> Value {
    json!({ "type": "array", "items": item })
}

fn any_of<const N: usize>(choices: [Value; N]) -> Value {
    json!({ "anyOf": choices.as_slice() })
}

fn string() -> Value {
    json!({ "type": "string" })
}

/// Describes a list of strings, or one that stands for a list of itself.
fn strings() -> Value {
    any_of([string(), list_of(string())])
}

fn boolean() -> Value {
    json!({ "type": "boolean" })
}

/// Describes a value that is parsed from its text, and so may be written as a string or a number.
fn quantity() -> Value {
    json!({ "type": ["string", "number"] })
}

/// Removes null from the types and defaults in a schema. TOML has no null, so an editor must not offer one for an
/// optional key.
fn drop_nulls(schema: &mut Value) {
    let means_null =
        |value: &Value| value.is_null() || value == "null" || *value == json!({ "type": "null" });
    match schema {
        Value::Array(items) => {
            items.retain(|item| !means_null(item));
            for item in items {
                drop_nulls(item);
            }
        }
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            for value in fields.values_mut() {
                drop_nulls(value);
            }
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
        let common = common_keys();
        assert_eq!(
            BTreeSet::from_iter(common.keys().map(String::as_str).chain(["kind"])),
            COMMON_KEYS.into()
        );
    }
}
