//! Writes Triton's `config.pbtxt`, and checks what a user adds to it.

use safetensors::Dtype;

use super::{candidate::ServingProfile, settings::EngineBackend, tf32};
use crate::{
    base::settings::Invalid,
    formats::signature::Port,
    host::onnx::{Precision, Provider},
    kinds::invalid,
};

/// The fields of a configuration that come from the candidate, and that a user cannot set again.
const OWN_FIELDS: [&str; 5] = ["name", "platform", "max_batch_size", "input", "output"];

/// Refuses a model's name that could not be its folder's name too.
pub fn check_name(name: &str) -> Result<(), Invalid> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    if !is_plain || name.is_empty() || name.starts_with('.') {
        return Err(invalid(
            "name",
            "`name` may have only letters, digits, `_`, `-` and, after its start, `.`",
        ));
    }
    Ok(())
}

/// Checks the lines that a user adds. Triton's schema is not at hand, so this catches only what is sure to fail.
pub fn check_addition(text: &str) -> Result<(), Invalid> {
    let words = top_level_words(text)?;
    if let Some(field) = words.iter().find(|word| OWN_FIELDS.contains(&word.as_str())) {
        return Err(invalid(
            "config",
            format!("`config` cannot set `{field}`, which comes from the candidate"),
        ));
    }
    Ok(())
}

pub fn sets_optimization(addition: &str) -> bool {
    top_level_words(addition).unwrap_or_default().iter().any(|word| word == "optimization")
}

/// Says whether a whole configuration has the user's `optimization` beside ours. Triton takes that field only once.
pub fn repeats_optimization(config: &str) -> bool {
    let words = top_level_words(config).unwrap_or_default();
    words.iter().filter(|word| *word == "optimization").count() > 1
}

/// Returns the words that are outside all brackets, strings and comments.
fn top_level_words(text: &str) -> Result<Vec<String>, Invalid> {
    let mut depth = 0_i32;
    // This gets the words that are outside all brackets, with spaces between them.
    let mut top_level = String::new();
    for c in without_strings_and_comments(text).chars() {
        match c {
            '{' | '[' => depth += 1,
            '}' | ']' => depth -= 1,
            _ => {}
        }
        if depth < 0 {
            return Err(invalid("config", "`config` closes a bracket that it did not open"));
        }
        let is_in_a_word = c.is_alphanumeric() || c == '_';
        top_level.push(if depth == 0 && is_in_a_word { c } else { ' ' });
    }
    if depth > 0 {
        return Err(invalid("config", "`config` leaves a bracket open"));
    }
    Ok(top_level.split_whitespace().map(str::to_owned).collect())
}

/// Puts a space in the place of each quoted string and each comment.
fn without_strings_and_comments(text: &str) -> String {
    let mut rest = text.chars();
    let mut kept = String::new();
    while let Some(c) = rest.next() {
        match c {
            '#' => {
                skip_comment(&mut rest);
                kept.push(' ');
            }
            '"' | '\'' => {
                skip_string(&mut rest, c);
                kept.push(' ');
            }
            _ => kept.push(c),
        }
    }
    kept
}

fn skip_comment(rest: &mut impl Iterator<Item = char>) {
    for c in rest {
        if c == '\n' {
            return;
        }
    }
}

fn skip_string(rest: &mut impl Iterator<Item = char>, quote: char) {
    while let Some(c) = rest.next() {
        if c == quote {
            return;
        }
        // The character after a backslash cannot end the string.
        if c == '\\' {
            rest.next();
        }
    }
}

/// Returns the text of `config.pbtxt` for a profile.
pub fn config(profile: &ServingProfile) -> String {
    let platform = match profile.backend {
        EngineBackend::OnnxRuntime => "onnxruntime_onnx",
        EngineBackend::Trtexec => "tensorrt_plan",
    };
    // Triton takes 0 to mean that it must not batch.
    let max_batch = if profile.batched { profile.batch.get() } else { 0 };
    let name = quoted(&profile.name);
    let mut text = format!("name: {name}\nplatform: \"{platform}\"\nmax_batch_size: {max_batch}\n");

    for (side, ports) in [("input", &profile.signature.inputs), ("output", &profile.signature.outputs)] {
        let blocks: Vec<String> = ports.iter().map(|port| port_block(port, profile.batched)).collect();
        text += &format!("{side} [\n{}\n]\n", blocks.join(",\n"));
    }

    let instances = profile.instances;
    let kind = if profile.provider == Provider::Cpu { "KIND_CPU" } else { "KIND_GPU" };
    text += &format!("instance_group [\n  {{\n    count: {instances}\n    kind: {kind}\n  }}\n]\n");
    if let Some(precision) = profile.precision {
        text += &runtime_settings(profile.provider, precision);
    } else if profile.backend == EngineBackend::OnnxRuntime && profile.provider == Provider::TensorRt {
        text += "optimization { execution_accelerators { gpu_execution_accelerator [ { name: \"tensorrt\" } ] } }\n";
    }
    text
}

/// Returns the lines that make Triton set up ONNX Runtime as the checks did. `src/host/onnx/session.rs` has those
/// settings, and the two must change together.
fn runtime_settings(provider: Provider, precision: Precision) -> String {
    let mut text = optimization(provider, precision);
    if provider == Provider::Cuda {
        // 1 picks convolutions by heuristics. The backend's default for this key would override the accelerator's.
        text += "parameters { key: \"cudnn_conv_algo_search\" value { string_value: \"1\" } }\n";
    }
    if provider == Provider::TensorRt && precision == Precision::Fp32 {
        text += &format!("# Start Triton with {}={}, as this engine was built.\n", tf32::VARIABLE, tf32::OFF);
    }
    text
}

/// Returns the field `optimization` of a profile's configuration, if a user may replace it. For TensorRT nobody may,
/// since that field is what chooses the provider.
pub fn replaceable_optimization(profile: &ServingProfile) -> Option<String> {
    let precision = profile.precision.filter(|_| profile.provider != Provider::TensorRt)?;
    Some(optimization(profile.provider, precision))
}

fn optimization(provider: Provider, precision: Precision) -> String {
    // To this backend, the level 2 means that the graph is left as it is. By default, it is optimised in every way.
    let mut text = "optimization {\n  graph { level: 2 }\n".to_owned();
    match provider {
        Provider::Cpu => {}
        Provider::Cuda => {
            let use_tf32 = if precision == Precision::Tf32 { "1" } else { "0" };
            text += &accelerator("cuda", "use_tf32", use_tf32);
        }
        Provider::TensorRt => {
            let mode = match precision {
                Precision::Fp16 => "FP16",
                Precision::Int8 => "INT8",
                // The backend refuses any other mode. An engine that was compiled for bf16 keeps its types.
                Precision::Fp32 | Precision::Tf32 | Precision::Bf16 => "FP32",
            };
            text += &accelerator("tensorrt", "precision_mode", mode);
        }
    }
    text + "}\n"
}

fn accelerator(name: &str, key: &str, value: &str) -> String {
    let parameters = format!("parameters {{ key: \"{key}\" value: \"{value}\" }}");
    format!(
        "  execution_accelerators {{\n    gpu_execution_accelerator {{ name: \"{name}\" {parameters} }}\n  }}\n"
    )
}

fn port_block(port: &Port, is_batched: bool) -> String {
    let dtype = match port.dtype {
        Dtype::BF16 | Dtype::BOOL => port.dtype.to_string(),
        // Triton spells I32, U8 and F16 as INT32, UINT8 and FP16.
        other => other.to_string().replace('I', "INT").replace('U', "UINT").replace('F', "FP"),
    };
    // Triton leaves the batch axis out, and wants at least one other.
    let first_axis = if is_batched { 1 } else { 0 };
    let lengths: Vec<String> = port.dims.iter().skip(first_axis).map(i64::to_string).collect();
    let dims = if !lengths.is_empty() {
        format!("[ {} ]", lengths.join(", "))
    } else if is_batched {
        "[ 1 ]\n    reshape { shape: [ ] }".to_owned()
    } else {
        "[ 1 ]".to_owned()
    };
    format!("  {{\n    name: {}\n    data_type: TYPE_{dtype}\n    dims: {dims}\n  }}", quoted(&port.name))
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.as_bytes().escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_or_hide_its_folder() {
        assert!(check_name("res-net_1.5").is_ok());
        for name in ["", "..", ".hidden", "a/b"] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn an_addition_must_balance_and_leave_our_fields_alone() {
        assert!(check_addition("model_warmup [ { name: \"w\" } ]").is_ok());
        for text in ["a {", "} {", "max_batch_size: 4", "a: 'b'name: 'c'"] {
            assert!(check_addition(text).is_err(), "{text}");
        }
    }

    #[test]
    fn strings_and_comments_do_not_count() {
        assert!(check_addition("a: \"\\\" { name\" # } input \\\nb: '['").is_ok());
        assert!(check_addition("a: \"\\\\\" {").is_err());
    }

    #[test]
    fn a_port_with_only_the_batch_axis_is_reshaped() {
        let port = Port { name: "y".to_owned(), dtype: Dtype::U8, dims: vec![-1] };
        assert_eq!(
            port_block(&port, true),
            "  {\n    name: \"y\"\n    data_type: TYPE_UINT8\n    dims: [ 1 ]\n    reshape { shape: [ ] }\n  }"
        );
    }

    #[test]
    fn a_gpu_is_served_with_the_provider_and_precision_of_its_checks() {
        let cuda = r#"optimization {
  graph { level: 2 }
  execution_accelerators {
    gpu_execution_accelerator { name: "cuda" parameters { key: "use_tf32" value: "0" } }
  }
}
parameters { key: "cudnn_conv_algo_search" value { string_value: "1" } }
"#;
        assert_eq!(runtime_settings(Provider::Cuda, Precision::Fp32), cuda);
        assert_eq!(runtime_settings(Provider::Cuda, Precision::Tf32), cuda.replace("\"0\"", "\"1\""));

        let half = runtime_settings(Provider::TensorRt, Precision::Fp16);
        assert!(half.contains(r#"name: "tensorrt" parameters { key: "precision_mode" value: "FP16" }"#));
        assert!(!half.contains("NVIDIA_TF32_OVERRIDE"));
        assert!(runtime_settings(Provider::TensorRt, Precision::Fp32).contains("NVIDIA_TF32_OVERRIDE=0"));
    }
}
