//! Turns the items of a pickle into a tree of content.
//!
//! Calls that PyTorch and NumPy are known for become what they would give. Any other object becomes a map of its
//! class, arguments and state, under names in angle brackets.

use std::collections::BTreeMap;

use super::{
    arrays::{self, DescribedArray},
    numpy::PickledArray,
    storage::{self, PickledTensor, StorageRef},
};
use crate::formats::diff::readers::models::ubjson;
use crate::formats::{
    blob::Blob,
    diff::{
        digest,
        document::{self, ContentFields, ContentNode, DEEPEST_VALUE, LONGEST_SPELLED_BYTES},
        element::ElementType,
        lazy_blob::LazyBlob,
        numbers::ParsedNumber,
        packaging::Packaging,
        readers::pickle::{ItemId, Pickle, PickleCall, PickleItem},
        tensor::TensorView,
        version::V2,
    },
    fault::{Malformed, ReadFault, ReadLimit, ReadResult, ensure},
};

/// A tree may take about this much memory. A shared item is in it once for each use, so a short pickle can stand
/// for a vast tree.
const LARGEST_TREE_BYTES: usize = 256 << 20;
/// A value is reckoned to take this much of the tree, besides its text.
const NODE_BYTES: usize = 64;
/// A tensor is reckoned to take this much more, with the notes on its packaging.
const TENSOR_BYTES: usize = 8 * NODE_BYTES;

pub struct PickleTree<'a> {
    pub root: ContentNode,
    /// The keys of the storages that tensors in the tree refer to.
    pub used_storages: Vec<&'a str>,
}

/// Builds the tree of a pickle that was read from `blob`. `storages` has the bytes of each storage, by its key.
pub fn build<'a>(
    pickle: &'a Pickle,
    blob: &Blob,
    storages: BTreeMap<String, LazyBlob>,
    packaging: &mut Packaging,
) -> ReadResult<PickleTree<'a>> {
    let mut unpickler = Unpickler {
        pickle,
        blob,
        storages,
        first_users: BTreeMap::new(),
        packaging,
        ancestors: Vec::new(),
        room_bytes: LARGEST_TREE_BYTES,
    };
    let root = unpickler.node(pickle.root, "")?;
    Ok(PickleTree { root, used_storages: unpickler.first_users.into_keys().collect() })
}

/// In its methods, `place` is the path of a value from the root, such as `model/fc.weight`.
struct Unpickler<'a, 'b> {
    pickle: &'a Pickle,
    /// The file whose allowance pays for the arrays that are copied out of the pickle.
    blob: &'b Blob,
    storages: BTreeMap<String, LazyBlob>,
    /// The place of the first tensor that used each storage.
    first_users: BTreeMap<&'a str, String>,
    packaging: &'b mut Packaging,
    /// The items that hold the present one, from the root down.
    ancestors: Vec<ItemId>,
    /// How much more memory the tree may take.
    room_bytes: usize,
}

impl<'a> Unpickler<'a, '_> {
    fn spend(&mut self, bytes: usize) -> ReadResult<()> {
        self.room_bytes = self.room_bytes.checked_sub(bytes).ok_or(ReadLimit::PickleSize)?;
        Ok(())
    }

    fn node(&mut self, id: ItemId, place: &str) -> ReadResult<ContentNode> {
        // An item that holds itself is cut off where it comes round again.
        if let Some(level) = self.ancestors.iter().rev().position(|&ancestor| ancestor == id) {
            return Ok(ContentNode::Atom(format!("what holds it, {} up", level + 1)));
        }
        ensure(self.ancestors.len() < DEEPEST_VALUE, Malformed::PickleTooDeep)?;
        self.spend(NODE_BYTES + place.len())?;
        self.ancestors.push(id);
        let node = self.convert(id, place)?;
        self.ancestors.pop();
        Ok(node)
    }

    /// Returns the trees of an XGBoost model, if an item is the bytes in which its pickle holds them.
    fn booster(&mut self, id: ItemId) -> ReadResult<Option<ContentNode>> {
        let may_be_booster = match &self.pickle.items[id] {
            PickleItem::Bytes(bytes) => bytes.starts_with(ubjson::XGBOOST_MAGIC),
            PickleItem::LongBytes(blob) => {
                blob.head(ubjson::XGBOOST_MAGIC.len() as u64)? == ubjson::XGBOOST_MAGIC
            }
            _ => false,
        };
        if self.pickle.version < V2 || !may_be_booster {
            return Ok(None);
        }
        let Some(blob) = self.bytes_of(id)? else { return Ok(None) };
        blob.charge(blob.len())?;
        match ubjson::tree(&blob) {
            Ok((root, tree_bytes)) => {
                self.spend(tree_bytes)?;
                Ok(Some(ContentNode::Map(ContentFields::from([("<UBJSON>".to_owned(), root)]))))
            }
            Err(ReadFault::Malformed(_)) => Ok(None),
            Err(stop) => Err(stop),
        }
    }

    fn convert(&mut self, id: ItemId, place: &str) -> ReadResult<ContentNode> {
        if let Some(booster) = self.booster(id)? {
            return Ok(booster);
        }
        match &self.pickle.items[id] {
            PickleItem::Constant(name) => Ok(ContentNode::Atom((*name).to_owned())),
            PickleItem::Integer(number) => Ok(ContentNode::Number(ParsedNumber::Integer(*number))),
            PickleItem::Float(number) => Ok(ContentNode::Number(ParsedNumber::Float(*number))),
            PickleItem::Text(text) => {
                self.spend(text.len())?;
                Ok(ContentNode::text(text))
            }
            PickleItem::Bytes(bytes) => {
                self.spend(bytes.len())?;
                Ok(ContentNode::bytes(bytes))
            }
            PickleItem::LongBytes(blob) => {
                blob.charge(blob.len())?;
                if blob.len() <= LONGEST_SPELLED_BYTES as u64 {
                    return Ok(ContentNode::bytes(&blob.head(blob.len())?));
                }
                Ok(ContentNode::long_bytes(blob.len(), blob.digest()?))
            }
            PickleItem::Global(name) => {
                self.spend(name.len())?;
                Ok(ContentNode::Atom(format!("<{name}>")))
            }
            PickleItem::Sequence(items) => Ok(ContentNode::List(self.list(items, place)?)),
            PickleItem::Set(items) => self.set(items, place),
            PickleItem::Dict(entries) => Ok(ContentNode::Map(self.dict(entries, place)?)),
            PickleItem::Persistent(inner) => match StorageRef::of(self.pickle, id) {
                Some(storage) => self.whole_storage(&storage, place),
                None => self.node(*inner, place),
            },
            PickleItem::Call(call) => match self.known_call(id, place)? {
                Some(node) => Ok(node),
                None => self.object(call, place),
            },
        }
    }

    fn list(&mut self, items: &[ItemId], place: &str) -> ReadResult<Vec<ContentNode>> {
        let mut nodes = Vec::new();
        for (index, &item) in items.iter().enumerate() {
            nodes.push(self.node(item, &below(place, &index.to_string()))?);
        }
        Ok(nodes)
    }

    fn set(&mut self, items: &[ItemId], place: &str) -> ReadResult<ContentNode> {
        // A set is pickled in an order that comes from Python's hash seed, so its items are sorted here.
        let mut sorted = BTreeMap::new();
        for item in self.list(items, place)? {
            sorted.insert(spelled(&item)?, item);
        }
        let items = ContentNode::List(sorted.into_values().collect());
        Ok(ContentNode::Map(ContentFields::from([("<set>".to_owned(), items)])))
    }

    fn dict(&mut self, entries: &[ItemId], place: &str) -> ReadResult<ContentFields> {
        let mut fields = ContentFields::new();
        let (pairs, _) = entries.as_chunks();
        for &[key, value] in pairs {
            let name = self.key(key, place)?;
            // A vectorizer of scikit-learn keeps the address of its stop words, to see whether they have been replaced.
            if name == "_stop_words_id" && self.pickle.version >= V2 {
                continue;
            }
            let mut node = self.node(value, &below(place, &name))?;
            // `Sequential` runs its layers in the order of this dict, so here the order is content.
            if name == "_modules"
                && let ContentNode::Map(layers) = &mut node
            {
                layers.insert("<order>".to_owned(), self.keys_in_order(value, place)?);
            }
            document::insert(&mut fields, name, node);
        }
        Ok(fields)
    }

    /// Names a field. Text stands for itself, unless it could be taken for another key or for one of our own names.
    fn key(&mut self, id: ItemId, place: &str) -> ReadResult<String> {
        let node = self.node(id, place)?;
        match &self.pickle.items[id] {
            PickleItem::Text(text) if !text.starts_with(['[', '<']) => Ok(text.clone()),
            _ => Ok(format!("[{}]", spelled(&node)?)),
        }
    }

    fn keys_in_order(&mut self, dict: ItemId, place: &str) -> ReadResult<ContentNode> {
        let entries = match &self.pickle.items[dict] {
            PickleItem::Dict(entries) => entries.as_slice(),
            PickleItem::Call(call) => &call.entries,
            _ => &[],
        };
        let keys: Vec<_> = entries.iter().step_by(2).copied().collect();
        Ok(ContentNode::List(self.list(&keys, place)?))
    }

    /// Describes an object whose class we do not know.
    fn object(&mut self, call: &PickleCall, place: &str) -> ReadResult<ContentNode> {
        let mut fields = self.dict(&call.entries, place)?;
        document::insert(&mut fields, "<class>".to_owned(), self.node(call.callee, place)?);
        self.add_list(&mut fields, "<arguments>", &call.arguments, place)?;
        if let [state] = call.states[..] {
            document::insert(&mut fields, "<state>".to_owned(), self.node(state, &below(place, "<state>"))?);
        } else {
            self.add_list(&mut fields, "<state>", &call.states, place)?;
        }
        self.add_list(&mut fields, "<items>", &call.appended, place)?;
        Ok(ContentNode::Map(fields))
    }

    /// Adds a list to the fields of the object at `place`, unless the list is empty.
    fn add_list(
        &mut self,
        fields: &mut ContentFields,
        name: &str,
        items: &[ItemId],
        place: &str,
    ) -> ReadResult<()> {
        if !items.is_empty() {
            let nodes = self.list(items, &below(place, name))?;
            document::insert(fields, name.to_owned(), ContentNode::List(nodes));
        }
        Ok(())
    }

    /// Returns what a call would give, if it is one that PyTorch or NumPy is known for.
    fn known_call(&mut self, id: ItemId, place: &str) -> ReadResult<Option<ContentNode>> {
        let pickle = self.pickle;
        let Some((name, call)) = pickle.call(id) else { return Ok(None) };
        if pickle.version < V2 && name.starts_with("numpy.") {
            return self.array(name, call);
        }
        if pickle.version >= V2 {
            match self.known_since_version_2(id, name, call, place) {
                // What cannot be read as an array is still compared as an object.
                Ok(None) | Err(ReadFault::Malformed(_)) => {}
                found => return found,
            }
        }
        if is_ordered_dict(pickle, name, call) {
            return Ok(Some(ContentNode::Map(self.dict(&call.entries, place)?)));
        }
        // What is done to an object after the call is content, and the forms below would lose it.
        if !call.is_plain() {
            return Ok(None);
        }
        let node = match (name, call.arguments.as_slice()) {
            ("__builtin__.set" | "builtins.set" | "__builtin__.frozenset", &[items]) => {
                let items = pickle.sequence(items).ok_or(Malformed::SetWithoutItems)?;
                self.set(items, place)?
            }
            ("torch._utils._rebuild_parameter", &[tensor, _requires_grad, _hooks]) => {
                self.node(tensor, place)?
            }
            (_, arguments) => match PickledTensor::of(pickle, name, arguments) {
                Some(tensor) => self.tensor(tensor, place)?,
                None => return Ok(None),
            },
        };
        Ok(Some(node))
    }

    /// Returns the array, set, bytes or tensor outside an archive that a call would give.
    fn known_since_version_2(
        &mut self,
        id: ItemId,
        name: &str,
        call: &PickleCall,
        place: &str,
    ) -> ReadResult<Option<ContentNode>> {
        let pickle = self.pickle;
        if let Some(array) = DescribedArray::of(pickle, id) {
            self.spend(TENSOR_BYTES * (1 + array.element_type.fields.len()))?;
            let Some(data) = self.bytes_of(array.data)? else { return Ok(None) };
            return array.element_type.array(&array.shape, array.is_fortran, &data).map(Some);
        }
        if let ("builtins.frozenset", &[items], true) = (name, &call.arguments[..], call.is_plain())
            && let Some(items) = pickle.sequence(items)
        {
            return self.set(items, place).map(Some);
        }
        if let Some(bytes) = arrays::short_bytes(pickle, id) {
            self.spend(bytes.len())?;
            return Ok(Some(ContentNode::bytes(&bytes)));
        }
        if let ("torch._utils._rebuild_tensor_v2", &[storage, offset, shape, strides, _requires_grad, _hooks]) =
            (name, &call.arguments[..])
            && let Some(("torch.storage._load_from_bytes", load)) = pickle.call(storage)
            && let (&[data], true) = (&load.arguments[..], call.is_plain() && load.is_plain())
            && let (Some(offset), Some(shape), Some(strides)) =
                (pickle.count(offset), pickle.counts(shape), pickle.counts(strides))
            && let Some(data) = self.bytes_of(data)?
        {
            self.spend(TENSOR_BYTES + 16 * (shape.len() + strides.len()))?;
            let (element_type, source) = super::embedded_storage(&data, pickle.version)?;
            let offset_bytes = offset.saturating_mul(element_type.value_bytes());
            return Ok(Some(
                TensorView::new(element_type, shape, Some(strides), source, offset_bytes)?.into(),
            ));
        }
        Ok(None)
    }

    /// Returns the bytes that an item stands for, if it stands for bytes.
    fn bytes_of(&mut self, id: ItemId) -> ReadResult<Option<Blob>> {
        let bytes = match &self.pickle.items[id] {
            PickleItem::LongBytes(blob) => return Ok(Some(blob.clone())),
            // Python 2 has one type for text and bytes.
            PickleItem::Text(text) if text.is_ascii() => Some(text.clone().into_bytes()),
            _ => arrays::short_bytes(self.pickle, id),
        };
        let Some(bytes) = bytes else { return Ok(None) };
        self.spend(bytes.len())?;
        Ok(Some(self.blob.unpack(bytes.as_slice())?))
    }

    fn tensor(&mut self, tensor: PickledTensor<'a>, place: &str) -> ReadResult<ContentNode> {
        let PickledTensor { storage, element_type, offset, shape, strides } = tensor;
        self.spend(TENSOR_BYTES + 16 * strides.len() + 3 * place.len() + storage.device.len())?;
        self.packaging.note("strides", place, format_args!("{strides:?} from {offset}"));
        let offset_bytes = offset.saturating_mul(element_type.value_bytes());
        let source = self.use_storage(&storage, place)?;
        Ok(TensorView::new(element_type, shape, Some(strides), source, offset_bytes)?.into())
    }

    /// Reads a storage that is not part of a known kind of tensor, as a tensor of one axis.
    fn whole_storage(&mut self, storage: &StorageRef<'a>, place: &str) -> ReadResult<ContentNode> {
        let element_type =
            storage::element_type(storage.class).unwrap_or_else(|| ElementType::opaque(storage.class, 1));
        self.spend(TENSOR_BYTES + storage.class.len() + storage.device.len())?;
        let source = self.use_storage(storage, place)?;
        let shape = vec![source.len()? / element_type.value_bytes()];
        Ok(TensorView::new(element_type, shape, None, source, 0)?.into())
    }

    /// Returns the bytes of a storage, and notes the packaging of the tensor that uses it.
    fn use_storage(&mut self, storage: &StorageRef<'a>, place: &str) -> ReadResult<LazyBlob> {
        let first = self.first_users.entry(storage.key).or_insert_with(|| place.to_owned());
        let sharing = if first == place { "its own".to_owned() } else { format!("that of {first}") };
        self.spend(sharing.len())?;
        self.packaging.note("storage", place, sharing);
        self.packaging.note("device", place, storage.device);
        self.packaging.order.push(place.to_owned());
        let source = self.storages.get(storage.key).ok_or(Malformed::MissingStorage)?;
        Ok(source.clone())
    }

    fn array(&mut self, name: &str, call: &PickleCall) -> ReadResult<Option<ContentNode>> {
        let Some(PickledArray { layout, bytes }) = PickledArray::of(self.pickle, name, call) else {
            return Ok(None);
        };
        self.spend(TENSOR_BYTES + bytes.len())?;
        let source = LazyBlob::Slice(self.blob.unpack(bytes.as_slice())?);
        let tensor = layout.into_tensor(1, source, 0)?;
        // Bytes beyond the tensor would go unseen, so such an array stays an object.
        if tensor.end_bytes() != Some(bytes.len() as u64) {
            return Ok(None);
        }
        Ok(Some(tensor.into()))
    }
}

/// Whether a call makes an `OrderedDict` that has nothing but its entries.
fn is_ordered_dict(pickle: &Pickle, name: &str, call: &PickleCall) -> bool {
    // A state dict also carries the versions of its modules, which are not content.
    let is_versions = |&state: &ItemId| match &pickle.items[state] {
        PickleItem::Dict(entries) => entries.len() == 2 && pickle.text(entries[0]) == Some("_metadata"),
        _ => false,
    };
    name == "collections.OrderedDict" && call.arguments.is_empty() && call.states.iter().all(is_versions)
}

/// Spells a key, or an item of a set, so that unlike ones differ.
fn spelled(node: &ContentNode) -> ReadResult<String> {
    match node {
        ContentNode::Atom(text) => Ok(text.clone()),
        ContentNode::Number(number) => Ok(number.canonical()),
        ContentNode::List(items) => {
            let items: Vec<_> = items.iter().map(spelled).collect::<ReadResult<_>>()?;
            Ok(format!("({})", items.join(", ")))
        }
        other => Ok(format!("#{}", digest::of_value(other)?)),
    }
}

fn below(place: &str, name: &str) -> String {
    if place.is_empty() { name.to_owned() } else { format!("{place}/{name}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(bytes: &[u8]) -> ContentNode {
        let pickle = Pickle::of(bytes).unwrap();
        build(&pickle, &Blob::of(""), BTreeMap::new(), &mut Packaging::default()).unwrap().root
    }

    #[test]
    fn a_set_has_no_order_but_a_tuple_has() {
        let content = |bytes: &[u8]| spelled(&tree(bytes)).unwrap();
        assert_eq!(content(b"(K\x01K\x02\x91."), content(b"(K\x02K\x01\x91."));
        assert_ne!(content(b"(K\x01K\x02t."), content(b"(K\x02K\x01t."));
    }

    #[test]
    fn keys_of_unlike_types_stay_apart() {
        let ContentNode::Map(fields) = tree(b"}(K\x01NU\x011NU\x03[1]Nu.") else { panic!("it is a dict") };
        assert_eq!(fields.keys().collect::<Vec<_>>(), ["1", "[\"[1]\"]", "[1]"]);
    }

    #[test]
    fn a_list_that_holds_itself_is_finite() {
        assert_eq!(spelled(&tree(b"]q\x00h\x00a.")).unwrap(), "(what holds it, 1 up)");
    }
}
