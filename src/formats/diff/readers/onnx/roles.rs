//! Says which fields of an ONNX model are content, and what each is called.
//!
//! Invariant: this table never changes, since content digests are made from it. A field that it does not list is
//! content, by its number and its bytes.

use self::FieldRole::{Float, Inner, Integer, Keyed, Packaging, Text};
use crate::formats::onnx::schema::{
    OnnxMessage, attribute, dimension, entry, function, graph, model, node, opset, shape, sparse_tensor,
    tensor, tensor_type, value_info, value_type,
};

#[derive(Clone, Copy)]
pub enum FieldRole {
    Text,
    Integer,
    Float,
    /// The field holds another message.
    Inner(OnnxMessage),
    /// The field holds messages whose order is packaging. Each is known by the text in its own field `key`.
    Keyed {
        message: OnnxMessage,
        key: u64,
    },
    /// The field is not content.
    Packaging,
}

const OPSETS: FieldRole = Keyed { message: OnnxMessage::Opset, key: opset::DOMAIN };
/// A node is known by its first output, since its name is packaging.
const NODES: FieldRole = Keyed { message: OnnxMessage::Node, key: node::OUTPUT };

/// Returns the name and the role of a field.
pub fn of(message: OnnxMessage, number: u64) -> Option<(&'static str, FieldRole)> {
    let listed = match (message, number) {
        (OnnxMessage::Model, _) => return in_model(number),
        (OnnxMessage::Graph, _) => return in_graph(number),
        (OnnxMessage::Function, _) => return in_function(number),
        (OnnxMessage::Node, _) => return in_node(number),
        (OnnxMessage::Attribute, _) => return in_attribute(number),
        (OnnxMessage::ValueInfo, value_info::NAME) => ("name", Text),
        (OnnxMessage::ValueInfo, value_info::TYPE) => ("type", Inner(OnnxMessage::ValueType)),
        (OnnxMessage::ValueInfo, value_info::DOC_STRING) => ("comment", Packaging),
        (OnnxMessage::ValueInfo, value_info::METADATA_PROPS) => ("metadata", Packaging),
        (OnnxMessage::ValueType, value_type::TENSOR_TYPE) => ("tensor", Inner(OnnxMessage::TensorType)),
        (OnnxMessage::TensorType, tensor_type::ELEM_TYPE) => ("type", Integer),
        (OnnxMessage::TensorType, tensor_type::SHAPE) => ("shape", Inner(OnnxMessage::Shape)),
        (OnnxMessage::Shape, shape::DIM) => ("axis", Inner(OnnxMessage::Dimension)),
        (OnnxMessage::Dimension, dimension::VALUE) => ("length", Integer),
        (OnnxMessage::Dimension, dimension::PARAM) => ("name", Text),
        (OnnxMessage::Opset, opset::DOMAIN) => ("domain", Text),
        (OnnxMessage::Opset, opset::VERSION) => ("version", Integer),
        (OnnxMessage::Entry, entry::KEY) => ("key", Text),
        (OnnxMessage::Entry, entry::VALUE) => ("value", Text),
        (OnnxMessage::SparseTensor, sparse_tensor::VALUES) => ("tensor", Inner(OnnxMessage::Tensor)),
        (OnnxMessage::SparseTensor, sparse_tensor::INDICES) => ("indices", Inner(OnnxMessage::Tensor)),
        _ => return None,
    };
    Some(listed)
}

fn in_model(number: u64) -> Option<(&'static str, FieldRole)> {
    Some(match number {
        model::IR_VERSION => ("ir_version", Integer),
        model::PRODUCER_NAME => ("producer", Packaging),
        model::PRODUCER_VERSION => ("producer's version", Packaging),
        model::DOMAIN => ("domain", Text),
        model::MODEL_VERSION => ("model_version", Packaging),
        model::DOC_STRING => ("comment", Packaging),
        model::GRAPH => ("graph", Inner(OnnxMessage::Graph)),
        model::OPSET_IMPORT => ("opset", OPSETS),
        // The model's own metadata is content, because it holds class labels.
        model::METADATA_PROPS => ("metadata", Keyed { message: OnnxMessage::Entry, key: entry::KEY }),
        model::FUNCTIONS => ("function", Keyed { message: OnnxMessage::Function, key: function::NAME }),
        _ => return None,
    })
}

fn in_graph(number: u64) -> Option<(&'static str, FieldRole)> {
    Some(match number {
        graph::NODE => ("node", NODES),
        graph::NAME => ("name", Packaging),
        graph::INITIALIZER => ("initializer", Keyed { message: OnnxMessage::Tensor, key: tensor::NAME }),
        graph::DOC_STRING => ("comment", Packaging),
        graph::INPUT => ("input", Inner(OnnxMessage::ValueInfo)),
        graph::OUTPUT => ("output", Inner(OnnxMessage::ValueInfo)),
        graph::VALUE_INFO => ("inferred shapes", Packaging),
        graph::SPARSE_INITIALIZER => ("sparse", Inner(OnnxMessage::SparseTensor)),
        graph::METADATA_PROPS => ("metadata", Packaging),
        _ => return None,
    })
}

fn in_function(number: u64) -> Option<(&'static str, FieldRole)> {
    Some(match number {
        function::NAME => ("name", Text),
        function::INPUT => ("input", Text),
        function::OUTPUT => ("output", Text),
        function::NODE => ("node", NODES),
        function::DOC_STRING => ("comment", Packaging),
        function::OPSET_IMPORT => ("opset", OPSETS),
        function::DOMAIN => ("domain", Text),
        function::VALUE_INFO => ("inferred shapes", Packaging),
        function::METADATA_PROPS => ("metadata", Packaging),
        _ => return None,
    })
}

fn in_node(number: u64) -> Option<(&'static str, FieldRole)> {
    Some(match number {
        node::INPUT => ("input", Text),
        node::OUTPUT => ("output", Text),
        node::NAME => ("name", Packaging),
        node::OP_TYPE => ("op_type", Text),
        node::ATTRIBUTE => ("attribute", Keyed { message: OnnxMessage::Attribute, key: attribute::NAME }),
        node::DOC_STRING => ("comment", Packaging),
        node::DOMAIN => ("domain", Text),
        node::METADATA_PROPS => ("metadata", Packaging),
        _ => return None,
    })
}

fn in_attribute(number: u64) -> Option<(&'static str, FieldRole)> {
    Some(match number {
        attribute::NAME => ("name", Text),
        attribute::FLOAT | attribute::FLOATS => ("float", Float),
        attribute::INT | attribute::INTS => ("int", Integer),
        attribute::STRING | attribute::STRINGS => ("string", Text),
        attribute::TENSOR | attribute::TENSORS => ("tensor", Inner(OnnxMessage::Tensor)),
        attribute::GRAPH => ("graph", Inner(OnnxMessage::Graph)),
        attribute::DOC_STRING => ("comment", Packaging),
        attribute::TYPE => ("type", Integer),
        attribute::SPARSE_TENSOR => ("sparse", Inner(OnnxMessage::SparseTensor)),
        _ => return None,
    })
}
