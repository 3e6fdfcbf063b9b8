//! Reads what an ONNX file says of its inputs, outputs and external weights.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read as _},
    path::Path,
};

use super::{
    OnnxFileError,
    schema::{
        self, OnnxMessage, attribute, dimension, function, graph, model, node, shape, sparse_tensor,
        tensor_type, value_info, value_type,
    },
    tensor::{self, OnnxTensor},
    wire,
};
use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::signals,
    },
    formats::{
        blob::Blob,
        fault::{Malformed, ReadFault, ReadResult, ensure},
        signature::{ANY, Port, Signature},
    },
};

const LFS_POINTER_START: &[u8] = b"version https://git-lfs";
/// This is the limit of the common decoders of protocol buffers.
const DEEPEST_MESSAGE: usize = 100;

pub struct OnnxModel {
    pub signature: Signature,
    /// For each input, the axes that have the same name as the first axis of the first input.
    pub batch_axes: Vec<Vec<usize>>,
    /// The files beside the model that hold its weights.
    pub weights: BTreeSet<String>,
}

impl OnnxModel {
    pub fn read(path: &Path) -> Result<Self> {
        let file = open(path).doing("read", path).map_err(Error::into_bad_input)?;
        match file {
            Some(blob) => Self::decode(&blob),
            None => Err(OnnxFileError::LfsPointer.into()),
        }
    }

    fn decode(blob: &Blob) -> Result<Self> {
        let outline = match ModelOutline::read(blob) {
            Ok(outline) => outline,
            Err(ReadFault::Malformed(_)) => return Err(OnnxFileError::Undecodable.into()),
            Err(ReadFault::Stop(error)) => {
                // A signal is reported as itself, and not as a failure to read.
                signals::check()?;
                return Err(error.into_bad_input());
            }
        };
        let ModelOutline { mut inputs, outputs, initializers, has_opset, weights } = outline;
        if outputs.is_empty() || !has_opset {
            return Err(OnnxFileError::Incomplete.into());
        }
        if let Some(file) = weights.iter().find(|file| !tensor::is_inside_folder(file)) {
            return Err(OnnxFileError::WeightsOutside { file: file.clone() }.into());
        }
        // Old exporters list the weights among the inputs.
        inputs.retain(|input| !initializers.contains(&input.name));
        let signature = Signature {
            inputs: inputs.iter().map(DeclaredPort::to_port).collect::<Result<_>>()?,
            outputs: outputs.iter().map(DeclaredPort::to_port).collect::<Result<_>>()?,
        };
        Ok(Self { signature, batch_axes: batch_axes(&inputs), weights })
    }
}

/// Opens a model's file. Returns `None` if Git LFS has left a pointer in its place.
fn open(path: &Path) -> io::Result<Option<Blob>> {
    let file = File::open(path)?;
    let mut start = Vec::new();
    (&file).take(LFS_POINTER_START.len() as u64).read_to_end(&mut start)?;
    if start == LFS_POINTER_START {
        return Ok(None);
    }
    let length = file.metadata()?.len();
    Ok(Some(Blob::of_file(file, length)))
}

fn batch_axes(inputs: &[DeclaredPort]) -> Vec<Vec<usize>> {
    let first_axis = inputs.first().and_then(|input| input.axes().first());
    match first_axis.map(|axis| axis.name.as_str()) {
        // Exporters write `?` for an axis that has no name.
        None | Some("" | "?") => vec![Vec::new(); inputs.len()],
        Some(batch) => inputs.iter().map(|input| input.axes_named(batch)).collect(),
    }
}

/// The parts of a model from which a [`OnnxModel`] is made.
#[derive(Default)]
struct ModelOutline {
    inputs: Vec<DeclaredPort>,
    outputs: Vec<DeclaredPort>,
    /// The names of the main graph's weights.
    initializers: BTreeSet<String>,
    has_opset: bool,
    /// The files that hold external weights.
    weights: BTreeSet<String>,
}

impl ModelOutline {
    fn read(blob: &Blob) -> ReadResult<Self> {
        let mut outline = Self::default();
        for field in wire::valid_fields(blob) {
            let field = field?;
            match field.number {
                model::GRAPH => outline.read_graph(field.bytes()?)?,
                model::OPSET_IMPORT => outline.has_opset = true,
                _ => {}
            }
        }
        outline.find_weights(OnnxMessage::Model, blob, 0)?;
        Ok(outline)
    }

    fn read_graph(&mut self, blob: &Blob) -> ReadResult<()> {
        for field in wire::valid_fields(blob) {
            let field = field?;
            match field.number {
                graph::INPUT => self.inputs.push(DeclaredPort::read(field.bytes()?)?),
                graph::OUTPUT => self.outputs.push(DeclaredPort::read(field.bytes()?)?),
                graph::INITIALIZER => {
                    let name = match read_tensor(field.bytes()?)?.name {
                        Some(name) => wire::text(&name)?,
                        None => String::new(),
                    };
                    self.initializers.insert(name);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Notes the files of the external tensors in a message, at any depth.
    fn find_weights(&mut self, message: OnnxMessage, blob: &Blob, depth: usize) -> ReadResult<()> {
        ensure(depth <= DEEPEST_MESSAGE, Malformed::TooDeep)?;
        if message == OnnxMessage::Tensor {
            let tensor = read_tensor(blob)?;
            // A runtime opens the file only if the tensor is marked.
            if tensor.is_marked_external
                && let Some(file) = tensor.external_file()
            {
                self.weights.insert(file.to_owned());
            }
            return Ok(());
        }
        for field in wire::valid_fields(blob) {
            let field = field?;
            if let Some(inner) = searched_message(message, field.number) {
                self.find_weights(inner, field.bytes()?, depth + 1)?;
            }
        }
        Ok(())
    }
}

/// Returns the message that a field holds, if the search for weights goes into it.
fn searched_message(outer: OnnxMessage, number: u64) -> Option<OnnxMessage> {
    use OnnxMessage::{Attribute, Function, Graph, Node, Opset, SparseTensor, Tensor};

    match (outer, number) {
        (OnnxMessage::Model, model::GRAPH) => Some(Graph),
        (OnnxMessage::Model, model::FUNCTIONS) => Some(Function),
        // An operator set holds no tensor, but a model with a damaged one must be refused.
        (OnnxMessage::Model, model::OPSET_IMPORT) => Some(Opset),
        (Graph, graph::NODE) | (Function, function::NODE) => Some(Node),
        (Graph, graph::INITIALIZER) => Some(Tensor),
        (Graph, graph::SPARSE_INITIALIZER) => Some(SparseTensor),
        (Node, node::ATTRIBUTE) => Some(Attribute),
        (Attribute, attribute::TENSOR | attribute::TENSORS) => Some(Tensor),
        (Attribute, attribute::GRAPH | attribute::GRAPHS) => Some(Graph),
        (SparseTensor, sparse_tensor::VALUES | sparse_tensor::INDICES) => Some(Tensor),
        _ => None,
    }
}

fn read_tensor(blob: &Blob) -> ReadResult<OnnxTensor> {
    let mut tensor = OnnxTensor::default();
    for field in wire::valid_fields(blob) {
        tensor.add(field?)?;
    }
    Ok(tensor)
}

/// An input or an output, as the model declares it.
#[derive(Default)]
struct DeclaredPort {
    name: String,
    /// The number of its element type. It is 0, which no type has, for anything but a tensor.
    element_type: i32,
    /// Its axes, or `None` if its rank is unknown.
    shape: Option<Vec<DeclaredAxis>>,
}

#[derive(Default)]
struct DeclaredAxis {
    /// The length, which is 0 if none is given.
    length: i64,
    /// The name, which is empty if none is given.
    name: String,
}

impl DeclaredPort {
    fn read(blob: &Blob) -> ReadResult<Self> {
        let mut port = Self::default();
        for field in wire::valid_fields(blob) {
            let field = field?;
            match field.number {
                value_info::NAME => port.name = wire::text(field.bytes()?)?,
                value_info::TYPE => {
                    for tensor_type in messages_in(field.bytes()?, value_type::TENSOR_TYPE)? {
                        port.read_tensor_type(&tensor_type)?;
                    }
                }
                _ => {}
            }
        }
        Ok(port)
    }

    fn read_tensor_type(&mut self, blob: &Blob) -> ReadResult<()> {
        for field in wire::valid_fields(blob) {
            let field = field?;
            match field.number {
                tensor_type::ELEM_TYPE => self.element_type = field.varint()? as i32,
                tensor_type::SHAPE => {
                    let axes = self.shape.get_or_insert_default();
                    for axis in messages_in(field.bytes()?, shape::DIM)? {
                        axes.push(DeclaredAxis::read(&axis)?);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn axes(&self) -> &[DeclaredAxis] {
        self.shape.as_deref().unwrap_or_default()
    }

    fn axes_named(&self, name: &str) -> Vec<usize> {
        let axes = self.axes();
        (0..axes.len()).filter(|&axis| axes[axis].name == name).collect()
    }

    fn to_port(&self) -> Result<Port> {
        let (Some(dtype), Some(axes)) = (schema::dtype(self.element_type), &self.shape) else {
            return Err(OnnxFileError::NotNumeric { port: self.name.clone() }.into());
        };
        let dims = axes.iter().map(|axis| if axis.length > 0 { axis.length } else { ANY });
        Ok(Port { name: self.name.clone(), dtype, dims: dims.collect() })
    }
}

impl DeclaredAxis {
    fn read(blob: &Blob) -> ReadResult<Self> {
        let mut axis = Self::default();
        for field in wire::valid_fields(blob) {
            let field = field?;
            match field.number {
                dimension::VALUE => axis.length = field.varint()?.cast_signed(),
                dimension::PARAM => axis.name = wire::text(field.bytes()?)?,
                _ => {}
            }
        }
        Ok(axis)
    }
}

/// Returns the messages in the field `number` of another message.
fn messages_in(outer: &Blob, number: u64) -> ReadResult<Vec<Blob>> {
    let mut messages = Vec::new();
    for field in wire::valid_fields(outer) {
        let field = field?;
        if field.number == number {
            messages.push(field.bytes()?.clone());
        }
    }
    Ok(messages)
}

#[cfg(test)]
mod tests {
    use super::{
        schema::entry,
        wire::encode::{bytes, integer, message},
        *,
    };

    /// Encodes an input or an output of floats. An axis is a length or a name.
    fn port(number: u64, name: &str, axes: &[&str]) -> Vec<u8> {
        let dim = |axis: &&str| match axis.parse() {
            Ok(length) => message(shape::DIM, &[integer(dimension::VALUE, length)]),
            Err(_) => message(shape::DIM, &[bytes(dimension::PARAM, axis)]),
        };
        let dims: Vec<_> = axes.iter().map(dim).collect();
        let floats = [integer(tensor_type::ELEM_TYPE, 1), message(tensor_type::SHAPE, &dims)];
        let of_type = message(value_info::TYPE, &[message(value_type::TENSOR_TYPE, &floats)]);
        message(number, &[bytes(value_info::NAME, name), of_type])
    }

    fn external_weight(name: &str, file: &str) -> Vec<u8> {
        let location = [bytes(entry::KEY, "location"), bytes(entry::VALUE, file)];
        let fields = [
            bytes(schema::tensor::NAME, name),
            message(schema::tensor::EXTERNAL_DATA, &location),
            integer(schema::tensor::DATA_LOCATION, 1),
        ];
        message(graph::INITIALIZER, &fields)
    }

    fn encoded(graph_fields: &[Vec<u8>]) -> Vec<u8> {
        [message(model::GRAPH, graph_fields), message(model::OPSET_IMPORT, &[])].concat()
    }

    fn refusal(encoded: &[u8]) -> String {
        OnnxModel::decode(&Blob::of(encoded)).err().unwrap().to_string()
    }

    #[test]
    fn weights_are_not_inputs_and_are_found_in_nested_graphs() {
        let branch = message(attribute::GRAPHS, &[external_weight("v", "inner.bin")]);
        let found = OnnxModel::decode(&Blob::of(encoded(&[
            port(graph::INPUT, "w", &["3"]),
            port(graph::INPUT, "x", &["batch", "3"]),
            port(graph::INPUT, "y", &["2", "batch"]),
            port(graph::OUTPUT, "z", &[]),
            external_weight("w", "outer.bin"),
            message(graph::NODE, &[message(node::ATTRIBUTE, &[branch])]),
        ])))
        .unwrap();
        let inputs: Vec<_> = found.signature.inputs.iter().map(Port::to_string).collect();
        assert_eq!(inputs, ["F32[-1, 3]", "F32[2, -1]"]);
        assert_eq!(found.batch_axes, [[0], [1]]);
        assert_eq!(Vec::from_iter(found.weights), ["inner.bin", "outer.bin"]);
    }

    #[test]
    fn a_model_that_is_not_whole_is_refused() {
        let output = port(graph::OUTPUT, "z", &[]);
        let escaping = encoded(&[output, external_weight("w", "../w")]);
        assert!(refusal(&escaping).ends_with("its weights at ../w lie outside its folder"));
        assert!(refusal(&escaping[..9]).ends_with("it is cut short, or in another format"));
        assert!(refusal(&[0; 8]).ends_with("it is cut short, or in another format"));
        assert!(refusal(&[]).ends_with("it lacks its graph or its operator sets"));

        let untyped = encoded(&[message(graph::OUTPUT, &[bytes(value_info::NAME, "z")])]);
        assert_eq!(refusal(&untyped), "z is not a tensor of numbers with a known rank");
    }
}
