//! Reads the zip that `torch.export.save` writes. The graphs, weights, constants and sample inputs are content. The
//! archive's name, torch's version, the devices and strides of weights, and the lines of source are packaging.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::formats::{
    diff::{
        Terms,
        document::{self, ContentBody, ContentDocument, ContentFields, ContentNode},
        element::ElementType,
        packaging::Packaging,
        pointer,
        readers::{folder::MemberList, json, library::refusal, torch},
        tensor::TensorView,
    },
    fault::{Malformed, ReadResult, ensure},
};

/// These values of a graph say where it came from, or where its tensors lay.
const GRAPH_PACKAGING: [&str; 4] =
    ["/torch_version", "/**/metadata/stack_trace", "/**/metadata/from_node", "/**/tensor_values/*/device"];
const LONGEST_CONFIG_BYTES: u64 = 32 << 20;
/// The number of the dense layout in torch's schema.
const STRIDED: u32 = 7;

/// Lists the weights or the constants of one model, by their names.
#[derive(Deserialize)]
struct PayloadConfig {
    config: BTreeMap<String, PayloadEntry>,
}

#[derive(Deserialize)]
struct PayloadEntry {
    /// The name of its file, in the folder of the list.
    path_name: String,
    is_param: bool,
    use_pickle: bool,
    tensor_meta: Option<PayloadTensor>,
}

#[derive(Deserialize)]
struct PayloadTensor {
    dtype: u32,
    sizes: Vec<PayloadSize>,
    strides: Vec<PayloadSize>,
    storage_offset: PayloadSize,
    layout: u32,
}

#[derive(Deserialize)]
struct PayloadSize {
    as_int: u64,
}

/// Returns the folder, with its slash, that holds all members of a zip, if the zip is an exported program.
pub fn top_folder(members: &MemberList) -> Option<String> {
    let top = members.only_folder()?;
    let has = |name| members.nodes.contains_key(&format!("{top}{name}"));
    (has("archive_format") && has("archive_version")).then_some(top)
}

pub fn open(top: &str, members: MemberList, terms: Terms<'_>) -> ReadResult<ContentDocument> {
    let mut packaging = Packaging::default();
    let mut files = torch::files_in(top, members, &mut packaging)?;
    let graph_packaging = GRAPH_PACKAGING.map(str::to_owned);

    let mut opened = ContentFields::new();
    let mut used_files = BTreeSet::new();
    for (name, node) in &files {
        let ContentNode::File(member) = node else { continue };
        if name.starts_with("models/") && name.ends_with(".json") {
            let mut graph = json::tree(&member.source.open()?)?;
            pointer::set_aside_all(&mut graph, Terms { volatile: &graph_packaging, ..terms }, &mut packaging);
            opened.insert(name.clone(), graph);
            used_files.insert(name.clone());
        } else if name.ends_with("_weights_config.json") || name.ends_with("_constants_config.json") {
            ensure(member.source.len()? <= LONGEST_CONFIG_BYTES, Malformed::LongJson)?;
            let config = serde_json::from_slice(&member.source.open()?.head(u64::MAX)?).map_err(refusal)?;
            let folder = name.rsplit_once('/').map_or("", |(folder, _)| folder);
            let payloads = payloads(config, folder, &files, &mut used_files)?;
            opened.insert(name.trim_end_matches("_config.json").to_owned(), ContentNode::Map(payloads));
            used_files.insert(name.clone());
        }
    }
    files.retain(|name, _| !used_files.contains(name));
    for (name, node) in opened {
        document::insert(&mut files, name, node);
    }
    Ok(ContentDocument::new("PyTorch export", ContentBody::Tensors(ContentNode::Map(files)), packaging))
}

/// Describes each entry of a list in `folder`, and adds the files that hold them to `used_files`.
fn payloads(
    config: PayloadConfig,
    folder: &str,
    files: &ContentFields,
    used_files: &mut BTreeSet<String>,
) -> ReadResult<ContentFields> {
    let mut payloads = ContentFields::new();
    let mut parameters = Vec::new();
    for (name, entry) in config.config {
        let path = format!("{folder}/{}", entry.path_name);
        let Some(ContentNode::File(storage)) = files.get(&path) else {
            return Err(Malformed::MissingStorage.into());
        };
        let node = match entry.tensor_meta {
            Some(described) if !entry.use_pickle => {
                ensure(described.layout == STRIDED, Malformed::UnusableTensor)?;
                let element_type = element_type(described.dtype).ok_or(Malformed::UnusableTensor)?;
                let offset_bytes = described.storage_offset.as_int.saturating_mul(element_type.value_bytes());
                let shape = described.sizes.iter().map(|size| size.as_int).collect();
                let strides = described.strides.iter().map(|size| size.as_int).collect();
                TensorView::new(element_type, shape, Some(strides), storage.source.clone(), offset_bytes)?
                    .into()
            }
            _ => ContentNode::File(storage.clone()),
        };
        if entry.is_param {
            parameters.push(ContentNode::text(&name));
        }
        used_files.insert(path);
        payloads.insert(name, node);
    }
    document::insert(&mut payloads, "<parameters>".to_owned(), ContentNode::List(parameters));
    Ok(payloads)
}

/// Returns the type that has this number in torch's schema of exported programs.
fn element_type(number: u32) -> Option<ElementType> {
    let name = match number {
        1 => "u8",
        2 => "i8",
        3 => "i16",
        4 => "i32",
        5 => "i64",
        6 => "f16",
        7 => "f32",
        8 => "f64",
        10 => "c64",
        11 => "c128",
        12 => "bool",
        13 => "bf16",
        28 => "u16",
        29 => return Some(ElementType::opaque("float8_e4m3fn", 1)),
        30 => return Some(ElementType::opaque("float8_e5m2", 1)),
        31 => return Some(ElementType::opaque("float8_e4m3fnuz", 1)),
        32 => return Some(ElementType::opaque("float8_e5m2fnuz", 1)),
        _ => return None,
    };
    ElementType::named(name)
}
