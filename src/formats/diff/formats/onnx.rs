//! ONNX models. The graph, the weights and the model's metadata, which holds class labels, are content. Producers,
//! comments, inferred shapes and the names, metadata and order of nodes are packaging.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use super::protobuf::{self, Value};
use crate::formats::diff::{
    blob::{Blob, LazyBlob},
    document,
    document::{Body, DEEPEST_VALUE, Document, Node, Packaging},
    dtype::Dtype,
    fault::{Fault, OrMalformed as _, Reading, ensure},
    numbers::Number,
    tensor::Tensor,
};

const MOST_FIELDS: u32 = 4_000_000;
const LONGEST_TEXT_BYTES: u64 = 1024;

/// The messages of onnx.proto.
#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Graph,
    Function,
    Operation,
    Attribute,
    Port,
    Type,
    TensorType,
    Shape,
    Axis,
    Opset,
    Pair,
    Sparse,
    Tensor,
}

#[derive(Clone, Copy)]
enum Field {
    Text,
    Integer,
    Float,
    Inner(Message),
    /// Repeated, and known by a field of its own, whatever its position.
    Keyed(Message, u64),
    Packaging,
}

impl Message {
    /// A field that is not listed is content, by its number and its bytes.
    fn field(self, number: u64) -> Option<(&'static str, Field)> {
        use Field::{Float, Inner, Integer, Keyed, Packaging, Text};
        use Message::{
            Attribute, Axis, Function, Graph, Model, Operation, Opset, Pair, Port, Shape, Sparse, Tensor,
            TensorType, Type,
        };
        Some(match (self, number) {
            (Model, 1) => ("ir_version", Integer),
            (Model, 2) => ("producer", Packaging),
            (Model, 3) => ("producer's version", Packaging),
            (Model, 5) => ("model_version", Packaging),
            (Model | Operation, 6) | (Graph, 10) | (Function, 8) | (Attribute, 13) | (Port, 3) => {
                ("comment", Packaging)
            }
            (Model, 14) => ("metadata", Keyed(Pair, 1)),
            (Pair, 1) => ("key", Text),
            (Pair, 2) => ("value", Text),
            (Function, 14) | (Graph, 16) | (Operation, 9) | (Port, 4) => ("metadata", Packaging),
            (Model, 7) | (Attribute, 6) => ("graph", Inner(Graph)),
            (Model, 8) | (Function, 9) => ("opset", Keyed(Opset, 1)),
            (Model, 25) => ("function", Keyed(Function, 1)),
            (Graph, 1) | (Function, 7) => ("node", Keyed(Operation, 2)),
            (Graph, 2) | (Operation, 3) => ("name", Packaging),
            (Graph, 5) => ("initializer", Keyed(Tensor, 8)),
            (Graph, 11) => ("input", Inner(Port)),
            (Graph, 12) => ("output", Inner(Port)),
            (Graph, 13) | (Function, 12) => ("inferred shapes", Packaging),
            (Graph, 15) | (Attribute, 22) => ("sparse", Inner(Sparse)),
            (Operation, 1) | (Function, 4) => ("input", Text),
            (Operation, 2) | (Function, 5) => ("output", Text),
            (Operation, 4) => ("op_type", Text),
            (Operation, 5) => ("attribute", Keyed(Attribute, 1)),
            (Model, 4) | (Operation, 7) | (Function, 10) | (Opset, 1) => ("domain", Text),
            (Function | Attribute | Port, 1) => ("name", Text),
            (Attribute, 2 | 7) => ("float", Float),
            (Attribute, 3 | 8) => ("int", Integer),
            (Attribute, 4 | 9) => ("string", Text),
            (Attribute, 5 | 10) | (Sparse, 1) => ("tensor", Inner(Tensor)),
            (Attribute, 20) | (TensorType, 1) => ("type", Integer),
            (Sparse, 2) => ("indices", Inner(Tensor)),
            (Port, 2) => ("type", Inner(Type)),
            (Type, 1) => ("tensor", Inner(TensorType)),
            (TensorType, 2) => ("shape", Inner(Shape)),
            (Shape, 1) => ("axis", Inner(Axis)),
            (Axis, 1) => ("length", Integer),
            (Axis, 2) => ("name", Text),
            (Opset, 2) => ("version", Integer),
            _ => return None,
        })
    }
}

/// By their numbers in onnx.proto, from 1.
const DTYPES: [&str; 16] = [
    "f32", "u8", "i8", "u16", "i16", "i32", "i64", "", "bool", "f16", "f64", "u32", "u64", "c64", "c128",
    "bf16",
];

/// A tensor that lies in a file beside the model.
struct External {
    file: String,
    name: String,
    dtype: Dtype,
    shape: Vec<u64>,
    offset: u64,
}

#[derive(Default)]
struct Reader {
    /// Where to find external weights, if they are to stand in the graph.
    folder: Option<PathBuf>,
    packaging: Packaging,
    externals: Vec<External>,
    fields: u32,
}

pub fn open(blob: &Blob) -> Reading<Document> {
    Reader::default().model(blob)
}

/// A model with the weights that it keeps in files beside it, and those files. `None` for any other file.
pub fn with_weights(path: &Path) -> Reading<Option<(Document, Vec<PathBuf>)>> {
    let (source, folder) = (LazyBlob::Path(path.to_owned()), crate::base::os::files::parent(path));
    let mut files: Vec<_> = externals(&source)?.into_iter().map(|external| external.file).collect();
    files.sort();
    files.dedup();
    if files.is_empty() {
        return Ok(None);
    }
    let is_below = |file: &String| {
        Path::new(file).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    ensure(files.iter().all(is_below), "its weights lie outside its folder")?;
    let model = Reader { folder: Some(folder.to_owned()), ..Reader::default() }.model(&source.open()?)?;
    Ok(Some((model, files.iter().map(|file| folder.join(file)).collect())))
}

fn externals(model: &LazyBlob) -> Reading<Vec<External>> {
    let mut reader = Reader::default();
    match (model.head(1)? == [0x08]).then(|| reader.model(&model.open()?)) {
        Some(Ok(_)) => Ok(reader.externals),
        None | Some(Err(Fault::Malformed(_))) => Ok(Vec::new()),
        Some(Err(stop)) => Err(stop),
    }
}

/// Such a file has no header, so the models among `members` must say what it holds.
pub fn describe_weights(members: &mut BTreeMap<String, Node>) -> Reading<()> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (name, node) in members.iter().filter(|(name, _)| name.ends_with(".onnx")) {
        let Node::File(model) = node else { continue };
        let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
        for external in externals(&model.source)? {
            files
                .entry(format!("{folder}{}", external.file.trim_start_matches("./")))
                .or_default()
                .push(external);
        }
    }
    for (name, externals) in files {
        if let Some(Node::File(member)) = members.get_mut(&name) {
            member.tensors = weights(&member.source, externals)?;
        }
    }
    Ok(())
}

/// `None` unless the tensors, and padding between them, are all of the file.
fn weights(source: &LazyBlob, externals: Vec<External>) -> Reading<Option<BTreeMap<String, Node>>> {
    let blob = source.open()?;
    let (mut tensors, mut ranges) = (BTreeMap::new(), vec![(blob.len(), blob.len())]);
    // A model may have a file for each tensor, which are too many to keep open.
    let storage = if externals.len() == 1 { source.clone() } else { LazyBlob::Slice(blob.clone()) };
    for External { name, dtype, shape, offset, .. } in externals {
        let Ok(tensor) = Tensor::new(dtype, shape, None, storage.clone(), offset) else {
            return Ok(None);
        };
        ranges.extend(tensor.end_bytes().map(|end| (tensor.start_bytes(), end)));
        document::insert(&mut tensors, name, Node::Tensor(tensor.into()));
    }
    ranges.sort_unstable();
    let mut reached = 0;
    for (start, end) in ranges {
        let gap = blob.slice(reached, start.saturating_sub(reached))?;
        if gap.len() > 1 << 20 || gap.head(gap.len())?.iter().any(|&byte| byte != 0) {
            return Ok(None);
        }
        reached = reached.max(end);
    }
    Ok(Some(tensors))
}

impl Reader {
    fn model(&mut self, blob: &Blob) -> Reading<Document> {
        let root = self.message(Message::Model, &blob.slice(0, blob.len())?, "", 0)?;
        let is_model = matches!(&root, Node::Map(fields) if fields.contains_key("graph") && fields.contains_key("opset"));
        ensure(is_model, "it lacks its graph or its operator sets")?;
        Ok(Document::new("ONNX", Body::Graph(root), std::mem::take(&mut self.packaging)))
    }

    fn count(&mut self) -> Reading<()> {
        self.fields += 1;
        ensure(self.fields <= MOST_FIELDS, "it has more than 4 million fields")
    }

    fn message(&mut self, message: Message, blob: &Blob, place: &str, depth: usize) -> Reading<Node> {
        ensure(depth < DEEPEST_VALUE / 2, "it is nested too deep")?;
        if message == Message::Tensor {
            return self.tensor(blob);
        }
        let (mut lists, mut keyed) =
            (BTreeMap::<String, Vec<Node>>::new(), BTreeMap::<String, BTreeMap<_, _>>::new());
        let mut notes = BTreeMap::<_, String>::new();
        for field in protobuf::fields(blob) {
            let (number, value) = field?;
            self.count()?;
            let (name, field) = message.field(number).map_or_else(
                || (format!("field {number}").into(), None),
                |(name, field)| (std::borrow::Cow::from(name), Some(field)),
            );
            let nodes = match (field, value) {
                (Some(Field::Packaging), value) => {
                    let note = notes.entry(message.field(number).expect("it is listed").0).or_default();
                    *note += &match value {
                        Value::Bits(bits) => bits.to_string(),
                        Value::Bytes(bytes) => {
                            String::from_utf8_lossy(&bytes.head(LONGEST_TEXT_BYTES)?).into()
                        }
                    };
                    continue;
                }
                (Some(Field::Keyed(inner, by)), Value::Bytes(bytes)) => {
                    let key = key(&bytes, by)?;
                    let node = self.message(inner, &bytes, &key, depth + 1)?;
                    document::insert(keyed.entry(name.into()).or_default(), key, node);
                    continue;
                }
                (Some(Field::Inner(inner)), Value::Bytes(bytes)) => {
                    vec![self.message(inner, &bytes, &name, depth + 1)?]
                }
                (Some(Field::Float), Value::Bits(bits)) => {
                    vec![Node::Number(Number::Float(f32::from_bits(bits as u32).into()))]
                }
                (Some(Field::Integer), Value::Bytes(packed)) => protobuf::varints(&packed)
                    .map(|number| self.count().and(number).map(integer))
                    .collect::<Reading<_>>()?,
                (_, Value::Bits(bits)) => vec![integer(bits)],
                (_, Value::Bytes(bytes)) => vec![text(&bytes)?],
            };
            lists.entry(name.into()).or_default().extend(nodes);
        }
        notes.into_iter().for_each(|(field, value)| self.packaging.note(field, place, value));
        let single = |(name, mut nodes): (_, Vec<_>)| {
            (name, if nodes.len() == 1 { nodes.remove(0) } else { Node::List(nodes) })
        };
        let mut fields = lists.into_iter().map(single).collect();
        keyed.into_iter().for_each(|(name, nodes)| document::insert(&mut fields, name, Node::Map(nodes)));
        Ok(Node::Map(fields))
    }

    fn tensor(&mut self, blob: &Blob) -> Reading<Node> {
        let (mut shape, mut number, mut data, mut external) = (Vec::new(), 0, Vec::new(), BTreeMap::new());
        for field in protobuf::fields(blob) {
            self.count()?;
            match field? {
                (1, Value::Bits(length)) => shape.push(length),
                (1, Value::Bytes(packed)) => {
                    shape.extend(protobuf::varints(&packed).take(65).collect::<Reading<Vec<_>>>()?)
                }
                (2, Value::Bits(given)) => number = given as usize,
                (13, Value::Bytes(entry)) => drop(external.insert(key(&entry, 1)?, key(&entry, 2)?)),
                (8 | 12 | 14 | 16, _) => {}
                (field, Value::Bytes(bytes)) => data.push((field, bytes)),
                _ => return Err(Fault::malformed("a tensor's values are not packed")),
            }
        }
        let dtype = DTYPES.get(number.wrapping_sub(1)).and_then(|name| Dtype::named(name));
        let storage = match (&dtype, &data[..], external.remove("location")) {
            (Some(dtype), [], Some(file)) => {
                let offset = external.get("offset").map_or(Some(0), |offset| offset.parse().ok());
                let (name, offset) = (key(blob, 8)?, offset.or_malformed("an offset is no number")?);
                if let Some(folder) = &self.folder {
                    return Ok(Node::Tensor(
                        Tensor::new(dtype.clone(), shape, None, LazyBlob::Path(folder.join(file)), offset)?
                            .into(),
                    ));
                }
                let atom = Node::Atom(format!("{}{shape:?} at {offset} of {file}", dtype.name));
                self.externals.push(External { file, name, dtype: dtype.clone(), shape, offset });
                return Ok(atom);
            }
            (Some(_), [], None) => blob.slice(0, 0)?,
            (Some(_), [(4 | 9 | 10, bytes)], None) => bytes.clone(),
            (Some(dtype), [(5 | 7 | 11, packed)], None) => {
                blob.unpack(protobuf::unpacked(packed, dtype.size))?
            }
            // Strings, and types of less than a byte.
            _ => {
                return Ok(Node::Atom(format!("type {number}{shape:?} with the SHA-256 {}", blob.digest()?)));
            }
        };
        let tensor =
            Tensor::new(dtype.expect("it was matched"), shape, None, LazyBlob::Slice(storage.clone()), 0)?;
        ensure(tensor.end_bytes() == Some(storage.len()), "a tensor's shape does not fit its data")?;
        Ok(Node::Tensor(tensor.into()))
    }
}

/// An axis or a version is a choice, and no tolerance should cover it.
fn integer(bits: u64) -> Node {
    Node::Atom(bits.cast_signed().to_string())
}

fn text(bytes: &Blob) -> Reading<Node> {
    if bytes.len() > LONGEST_TEXT_BYTES {
        return Ok(Node::Atom(format!("{} bytes with the SHA-256 {}", bytes.len(), bytes.digest()?)));
    }
    let bytes = bytes.head(LONGEST_TEXT_BYTES)?;
    Ok(str::from_utf8(&bytes).map_or_else(|_| Node::bytes(&bytes), Node::text))
}

/// The first text in a field of a message.
fn key(message: &Blob, wanted: u64) -> Reading<String> {
    for field in protobuf::fields(message) {
        if let (number, Value::Bytes(bytes)) = field?
            && number == wanted
        {
            ensure(bytes.len() <= 4 * LONGEST_TEXT_BYTES, "a name is too long")?;
            return String::from_utf8(bytes.head(bytes.len())?)
                .map_err(|_| Fault::malformed("a name is not UTF-8"));
        }
    }
    Ok(String::new())
}
