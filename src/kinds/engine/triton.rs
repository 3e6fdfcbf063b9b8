//! Triton's `config.pbtxt`.

use std::fmt::Write as _;

use safetensors::Dtype;

use super::{candidate::Profile, settings::Backend};
use crate::{base::settings::Invalid, formats::signature::Port, host::onnx::Provider};

/// A model's name is also its folder's.
pub fn check_name(name: &str) -> Result<(), Invalid> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    let sound = is_plain && !name.is_empty() && !name.starts_with('.');
    Invalid::unless(sound, "name", "`name` may have only letters, digits, `_`, `-` and, after its start, `.`")
}

/// Lines that a user adds. Triton's schema is not at hand, so this catches only what is sure to fail.
pub fn check_addition(text: &str) -> Result<(), Invalid> {
    let (mut depth, mut top) = (0_i32, String::new());
    for c in without_strings_and_comments(text) {
        depth += i32::from("{[".contains(c)) - i32::from("}]".contains(c));
        Invalid::unless(depth >= 0, "config", "`config` closes a bracket that it did not open")?;
        top.push(if depth == 0 && (c.is_alphanumeric() || c == '_') { c } else { ' ' });
    }
    Invalid::unless(depth == 0, "config", "`config` leaves a bracket open")?;
    let ours = top
        .split(' ')
        .find(|field| ["name", "platform", "max_batch_size", "input", "output"].contains(field));
    Invalid::unless(
        ours.is_none(),
        "config",
        format_args!("`config` cannot set `{}`, which comes from the candidate", ours.unwrap_or_default()),
    )
}

fn without_strings_and_comments(text: &str) -> impl Iterator<Item = char> {
    let (mut closer, mut is_escaped) = (None, false);
    text.chars().map(move |c| {
        match (closer, c) {
            (None, '#') => closer = Some('\n'),
            (None, '"' | '\'') => closer = Some(c),
            (None, _) => return c,
            (Some(end), _) if c == end && !is_escaped => closer = None,
            _ => {}
        }
        is_escaped = c == '\\' && !is_escaped && closer != Some('\n');
        ' '
    })
}

pub fn config(profile: &Profile) -> String {
    let Profile { name, batch, batched, instances, signature, .. } = profile;
    let platform = if profile.backend == Backend::Trtexec { "tensorrt_plan" } else { "onnxruntime_onnx" };
    let largest = if *batched { batch.get() } else { 0 };
    let mut text = format!("name: {}\nplatform: \"{platform}\"\nmax_batch_size: {largest}\n", quoted(name));
    for (side, ports) in [("input", &signature.inputs), ("output", &signature.outputs)] {
        let ports: Vec<_> = ports.iter().map(|port| tensor(port, *batched)).collect();
        let _ = writeln!(text, "{side} [\n{}\n]", ports.join(",\n"));
    }
    let kind = if profile.provider == Provider::Cpu { "KIND_CPU" } else { "KIND_GPU" };
    let _ = writeln!(text, "instance_group [\n  {{\n    count: {instances}\n    kind: {kind}\n  }}\n]");
    if (profile.backend, profile.provider) == (Backend::OnnxRuntime, Provider::TensorRt) {
        text += "optimization { execution_accelerators { gpu_execution_accelerator [ { name: \"tensorrt\" } ] } }\n";
    }
    text
}

fn tensor(port: &Port, batched: bool) -> String {
    let dtype = match port.dtype {
        Dtype::BF16 | Dtype::BOOL => port.dtype.to_string(),
        other => other.to_string().replace('I', "INT").replace('U', "UINT").replace('F', "FP"),
    };
    // Triton leaves the batch axis out, and wants at least one other.
    let dims = match port.dims.get(batched.into()..).unwrap_or_default() {
        [] if batched => "[ 1 ]\n    reshape { shape: [ ] }".to_owned(),
        [] => "[ 1 ]".to_owned(),
        dims => format!("[ {} ]", dims.iter().map(i64::to_string).collect::<Vec<_>>().join(", ")),
    };
    format!("  {{\n    name: {}\n    data_type: TYPE_{dtype}\n    dims: {dims}\n  }}", quoted(&port.name))
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.as_bytes().escape_ascii())
}
