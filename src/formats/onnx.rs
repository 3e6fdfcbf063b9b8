//! Reads what an ONNX file says of its inputs, outputs and external weights. It needs no runtime.

use std::{collections::BTreeSet, fs, path::Path};

use prost::Message;
use safetensors::Dtype;

use crate::{
    base::error::{Doing as _, Error, Result},
    formats::signature::{Port, Signature},
};

pub struct Model {
    pub signature: Signature,
    /// For each input, which of its axes the model names as it does the first input's first.
    pub batch_axes: Vec<Vec<usize>>,
    /// The files beside the model that hold its weights.
    pub weights: BTreeSet<String>,
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        let broken = |cause: &dyn std::fmt::Display| {
            Error::bad_input(format!("it is not a whole ONNX model: {cause}"))
                .old_hint("fetch or export it again")
        };
        let bytes = fs::read(path).doing("read", path).map_err(Error::into_bad_input)?;
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(broken(&"it is a Git LFS pointer").old_hint("run `git lfs pull`"));
        }
        let model = ModelProto::decode(bytes.as_slice())
            .map_err(|_| broken(&"it is cut short, or in another format"))?;
        let graph = model.graph.filter(|graph| !graph.outputs.is_empty() && !model.opsets.is_empty());
        let graph = graph.ok_or_else(|| broken(&"it lacks its graph or its operator sets"))?;

        let mut weights = BTreeSet::new();
        graph.weights(&mut weights);
        model
            .functions
            .iter()
            .flat_map(|function| &function.nodes)
            .for_each(|node| node.weights(&mut weights));
        if let Some(name) =
            weights.iter().find(|name| name.starts_with('/') || name.split('/').any(|part| part == ".."))
        {
            return Err(broken(&format_args!("its weights at {name} lie outside its folder")));
        }
        // Old exporters list the weights among the inputs.
        let inputs: Vec<_> = graph
            .inputs
            .iter()
            .filter(|input| graph.initializers.iter().all(|weight| weight.name != input.name))
            .collect();
        let batch = inputs
            .first()
            .and_then(|input| input.axes().first()?.name.as_ref())
            .filter(|name| !matches!(name.as_str(), "" | "?"));
        let batch_axes = |input: &&ValueInfo| {
            (0..input.axes().len())
                .filter(|&axis| batch.is_some() && input.axes()[axis].name.as_ref() == batch)
                .collect()
        };
        let signature = Signature {
            inputs: inputs.iter().map(|input| input.port()).collect::<Result<_>>()?,
            outputs: graph.outputs.iter().map(ValueInfo::port).collect::<Result<_>>()?,
        };
        Ok(Self { signature, batch_axes: inputs.iter().map(batch_axes).collect(), weights })
    }
}

/// The element types that both ONNX Runtime and Triton have, by their numbers in ONNX.
pub const DTYPES: [(i32, Dtype); 13] = [
    (1, Dtype::F32),
    (2, Dtype::U8),
    (3, Dtype::I8),
    (4, Dtype::U16),
    (5, Dtype::I16),
    (6, Dtype::I32),
    (7, Dtype::I64),
    (9, Dtype::BOOL),
    (10, Dtype::F16),
    (11, Dtype::F64),
    (12, Dtype::U32),
    (13, Dtype::U64),
    (16, Dtype::BF16),
];

impl ValueInfo {
    fn tensor(&self) -> Option<&TensorType> {
        self.r#type.as_ref()?.tensor.as_ref()
    }

    fn axes(&self) -> &[Axis] {
        self.tensor().and_then(|tensor| tensor.shape.as_ref()).map_or(&[], |shape| &shape.axes)
    }

    fn port(&self) -> Result<Port> {
        let tensor = self.tensor().filter(|tensor| tensor.shape.is_some());
        let dtype = DTYPES.iter().find(|(number, _)| tensor.is_some_and(|tensor| tensor.element == *number));
        let (_, dtype) = *dtype.ok_or_else(|| {
            Error::bad_input(format!("{} is not a tensor of numbers with a known rank", self.name)).old_hint(
                "export the model with numeric inputs and outputs, and run ONNX's shape inference on it",
            )
        })?;
        let dims = self.axes().iter().map(|axis| axis.length.filter(|&length| length > 0).unwrap_or(-1));
        Ok(Port { name: self.name.clone(), dtype, dims: dims.collect() })
    }
}

impl Graph {
    fn weights(&self, files: &mut BTreeSet<String>) {
        let sparse = self.sparse.iter().flat_map(|sparse| sparse.values.iter().chain(&sparse.indices));
        files.extend(self.initializers.iter().chain(sparse).filter_map(TensorProto::file));
        self.nodes.iter().for_each(|node| node.weights(files));
    }
}

impl NodeProto {
    fn weights(&self, files: &mut BTreeSet<String>) {
        for attribute in &self.attributes {
            files.extend(attribute.tensor.iter().chain(&attribute.tensors).filter_map(TensorProto::file));
            attribute.graph.iter().chain(&attribute.graphs).for_each(|graph| graph.weights(files));
        }
    }
}

impl TensorProto {
    fn file(&self) -> Option<String> {
        let location = self.external.iter().find(|entry| self.is_external && entry.key == "location");
        location.map(|entry| entry.value.clone())
    }
}

/// Declares those fields of onnx.proto that we read, by their tags. The rest is skipped unread.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = $($how:meta),*;)* })*) => {
        $(#[derive(Clone, PartialEq, Message)] struct $name { $(#[prost($($how),*)] $field: $type,)* })*
    };
}

messages! {
    ModelProto {
        graph: Option<Graph> = message, optional, tag = "7";
        opsets: Vec<()> = message, repeated, tag = "8";
        functions: Vec<Function> = message, repeated, tag = "25";
    }
    Function { nodes: Vec<NodeProto> = message, repeated, tag = "7"; }
    Graph {
        nodes: Vec<NodeProto> = message, repeated, tag = "1";
        initializers: Vec<TensorProto> = message, repeated, tag = "5";
        inputs: Vec<ValueInfo> = message, repeated, tag = "11";
        outputs: Vec<ValueInfo> = message, repeated, tag = "12";
        sparse: Vec<SparseTensor> = message, repeated, tag = "15";
    }
    NodeProto { attributes: Vec<Attribute> = message, repeated, tag = "5"; }
    Attribute {
        tensor: Option<TensorProto> = message, optional, tag = "5";
        graph: Option<Graph> = message, optional, tag = "6";
        tensors: Vec<TensorProto> = message, repeated, tag = "10";
        graphs: Vec<Graph> = message, repeated, tag = "11";
    }
    SparseTensor {
        values: Option<TensorProto> = message, optional, tag = "1";
        indices: Option<TensorProto> = message, optional, tag = "2";
    }
    TensorProto {
        name: String = string, tag = "8";
        external: Vec<Entry> = message, repeated, tag = "13";
        is_external: bool = bool, tag = "14";
    }
    Entry {
        key: String = string, tag = "1";
        value: String = string, tag = "2";
    }
    ValueInfo {
        name: String = string, tag = "1";
        r#type: Option<Type> = message, optional, tag = "2";
    }
    Type { tensor: Option<TensorType> = message, optional, tag = "1"; }
    TensorType {
        element: i32 = int32, tag = "1";
        shape: Option<Shape> = message, optional, tag = "2";
    }
    Shape { axes: Vec<Axis> = message, repeated, tag = "1"; }
    Axis {
        length: Option<i64> = int64, optional, tag = "1";
        name: Option<String> = string, optional, tag = "2";
    }
}
