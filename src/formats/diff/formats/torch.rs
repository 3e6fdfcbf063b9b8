//! PyTorch's files: the zip, and the older form that is a row of pickles.
//!
//! Tensors and all other pickled values are content. Devices, strides, shared storage and the order of
//! keys are packaging, but for the order of a module's layers.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    folder::Members,
    npy::Layout,
    pickle::{Call, Id, Item, Pickle},
};
use crate::formats::diff::{
    blob::{Blob, LazyBlob},
    digest, document,
    document::{Body, DEEPEST_VALUE, Document, Node, Packaging},
    dtype::Dtype,
    fault::{Fault, OrMalformed as _, Reading, ensure},
    numbers::Number,
    tensor::Tensor,
};

const LONGEST_PICKLE_BYTES: u64 = 64 << 20;
/// Shared items count once for each use, so a short pickle can stand for a vast tree.
const LARGEST_TREE_BYTES: usize = 256 << 20;
const NODE_BYTES: usize = 64;
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const BOOKKEEPING: [&str; 6] = [
    "byteorder",
    "version",
    ".data/version",
    ".data/serialization_id",
    ".format_version",
    ".storage_alignment",
];

/// The names of each type's storage class and `torch.dtype`, and ours.
const DTYPES: [(&str, &str, &str); 15] = [
    ("Double", "float64", "f64"),
    ("Float", "float32", "f32"),
    ("Half", "float16", "f16"),
    ("BFloat16", "bfloat16", "bf16"),
    ("Long", "int64", "i64"),
    ("Int", "int32", "i32"),
    ("Short", "int16", "i16"),
    ("Char", "int8", "i8"),
    ("Byte", "uint8", "u8"),
    ("Bool", "bool", "bool"),
    ("ComplexDouble", "complex128", "c128"),
    ("ComplexFloat", "complex64", "c64"),
    ("UInt16", "uint16", "u16"),
    ("UInt32", "uint32", "u32"),
    ("UInt64", "uint64", "u64"),
];

/// The folder in a zip that holds all of it, if that is PyTorch's.
pub fn top_folder(members: &Members) -> Option<String> {
    let top = format!("{}/", members.nodes.keys().next()?.split_once('/')?.0);
    let has = |name| members.nodes.contains_key(&format!("{top}{name}"));
    let is_torch = has("data.pkl") && (has("version") || has(".data/version"));
    (is_torch && members.nodes.keys().all(|name| name.starts_with(&top))).then_some(top)
}

pub fn open(top: &str, members: Members) -> Reading<Document> {
    let mut packaging = Packaging::default();
    packaging.note("archive name", "", top.trim_end_matches('/'));
    let mut files: BTreeMap<_, _> =
        members.nodes.into_iter().map(|(name, node)| (name[top.len()..].to_owned(), node)).collect();
    let mut take = |name: &str| match files.remove(name) {
        Some(Node::File(member)) => Some(member.source),
        _ => None,
    };
    let pickled = take("data.pkl").or_malformed("it has no pickle")?.open()?;
    for (name, source) in BOOKKEEPING.into_iter().filter_map(|name| Some((name, take(name)?))) {
        let value = source.head(64)?;
        ensure(value != b"big", "it is big-endian")?;
        // That is a hash of all the rest.
        if name != ".data/serialization_id" {
            packaging.note("bookkeeping", name, value.trim_ascii().escape_ascii());
        }
    }
    let storages = files.iter().filter_map(|(name, node)| match node {
        Node::File(member) => Some((name.strip_prefix("data/")?.to_owned(), member.source.clone())),
        _ => None,
    });
    let pickle = Pickle::read(&mut pickled.head(LONGEST_PICKLE_BYTES)?.as_slice())?;
    let (mut root, used) = Unpickler::run(&pickle, &pickled, storages.collect(), &mut packaging)?;
    files.retain(|name, _| !name.strip_prefix("data/").is_some_and(|key| used.contains(key)));
    // Such as the code of a TorchScript module.
    if !files.is_empty() {
        root = Node::Map(BTreeMap::from([
            ("data.pkl".to_owned(), root),
            ("files".to_owned(), Node::Map(files)),
        ]));
    }
    Ok(Document::new("PyTorch", Body::Tensors(root), packaging))
}

pub fn is_legacy(head: &[u8]) -> bool {
    // From protocol 4, a frame comes first.
    head.starts_with(b"\x80")
        && [2, 11].into_iter().any(|at| head.get(at..).is_some_and(|rest| rest.starts_with(LEGACY_MAGIC)))
}

/// A magic number, a version, facts of the host, the value and the storages' keys, and then each storage.
pub fn legacy(blob: &Blob) -> Reading<Document> {
    let head = blob.head(LONGEST_PICKLE_BYTES)?;
    let mut rest = head.as_slice();
    let [_, _, _, pickle, keys] = [(); 5].map(|()| Pickle::read(&mut rest));
    let (pickle, keys) = (pickle?, keys?);
    let mut offset = (head.len() - rest.len()) as u64;
    drop(head);

    let described = (0..pickle.items.len()).filter_map(|id| Storage::of(&pickle, id));
    let sizes: BTreeMap<_, _> = described.map(|storage| (storage.key, storage.element_bytes())).collect();
    let mut storages = BTreeMap::new();
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let (key, size) = keys
            .text(key)
            .and_then(|key| sizes.get_key_value(key))
            .or_malformed("it lists an unknown storage")?;
        let mut elements = [0; 8];
        blob.read_at(offset, &mut elements)?;
        let data = blob.slice(offset + 8, u64::from_le_bytes(elements).saturating_mul(*size))?;
        offset += 8 + data.len();
        storages.insert((*key).to_owned(), LazyBlob::Slice(data));
    }
    ensure(offset == blob.len(), "other bytes follow its end")?;
    let mut packaging = Packaging::default();
    let (root, _) = Unpickler::run(&pickle, blob, storages, &mut packaging)?;
    Ok(Document::new("PyTorch before 1.6", Body::Tensors(root), packaging))
}

/// What a pickle says of a storage: `("storage", class, key, device, length)`.
struct Storage<'a> {
    class: &'a str,
    key: &'a str,
    device: &'a str,
}

impl<'a> Storage<'a> {
    fn of(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let Item::Persistent(id) = pickle.items[id] else { return None };
        let &[_, class, key, device, _, ref view @ ..] = pickle.sequence(id)? else { return None };
        let is_whole = view.iter().all(|&id| matches!(pickle.items[id], Item::Constant("None")));
        is_whole.then_some(Self {
            class: pickle.text(class)?,
            key: pickle.text(key)?,
            device: pickle.text(device)?,
        })
    }

    fn element_bytes(&self) -> u64 {
        dtype(self.class)
            .map_or(if self.class.contains("QInt32") { 4 } else { 1 }, |dtype| element_bytes(&dtype))
    }
}

fn dtype(name: &str) -> Option<Dtype> {
    let name = name.rsplit('.').next()?;
    let known =
        DTYPES.iter().find(|(class, dtype, _)| name.strip_suffix("Storage") == Some(class) || name == *dtype);
    known
        .and_then(|(.., ours)| Dtype::named(ours))
        .or_else(|| name.starts_with("float8").then(|| Dtype::opaque(name, 1)))
}

fn element_bytes(dtype: &Dtype) -> u64 {
    dtype.size as u64 * if dtype.is_complex() { 2 } else { 1 }
}

struct Unpickler<'a> {
    pickle: &'a Pickle,
    blob: &'a Blob,
    storages: BTreeMap<String, LazyBlob>,
    /// The first tensor that used each storage.
    users: BTreeMap<&'a str, String>,
    packaging: &'a mut Packaging,
    above: Vec<Id>,
    room_bytes: usize,
}

impl<'a> Unpickler<'a> {
    /// Also gives the keys of the storages that were used.
    fn run(
        pickle: &'a Pickle,
        blob: &'a Blob,
        storages: BTreeMap<String, LazyBlob>,
        packaging: &'a mut Packaging,
    ) -> Reading<(Node, BTreeSet<&'a str>)> {
        let (users, above) = Default::default();
        let mut unpickler =
            Self { pickle, blob, storages, users, packaging, above, room_bytes: LARGEST_TREE_BYTES };
        Ok((unpickler.node(pickle.root, "")?, unpickler.users.into_keys().collect()))
    }

    fn spend(&mut self, bytes: usize) -> Reading<()> {
        let left = self.room_bytes.checked_sub(bytes);
        self.room_bytes = left.ok_or_else(|| Fault::past_limit("its pickle expands to more than 256 MiB"))?;
        Ok(())
    }

    fn node(&mut self, id: Id, place: &str) -> Reading<Node> {
        if let Some(level) = self.above.iter().rev().position(|&above| above == id) {
            return Ok(Node::Atom(format!("what holds it, {} up", level + 1)));
        }
        ensure(self.above.len() < DEEPEST_VALUE, "its pickle is nested too deep")?;
        self.spend(NODE_BYTES + place.len())?;
        self.above.push(id);
        let node = match &self.pickle.items[id] {
            Item::Constant(name) => Node::Atom((*name).to_owned()),
            Item::Integer(number) => Node::Number(Number::Integer(*number)),
            Item::Float(number) => Node::Number(Number::Float(*number)),
            Item::Text(text) => self.spend(text.len()).map(|()| Node::text(text))?,
            Item::Bytes(bytes) => self.spend(bytes.len()).map(|()| Node::bytes(bytes))?,
            Item::Global(name) => self.spend(name.len()).map(|()| Node::Atom(format!("<{name}>")))?,
            Item::Sequence(items) => Node::List(self.list(items, place)?),
            Item::Set(items) => self.set(items, place)?,
            Item::Dict(entries) => Node::Map(self.dict(entries, place)?),
            Item::Persistent(inner) => match Storage::of(self.pickle, id) {
                Some(storage) => self.whole_storage(&storage, place)?,
                None => self.node(*inner, place)?,
            },
            Item::Call(call) => match self.known(id, place)? {
                Some(node) => node,
                None => self.object(call, place)?,
            },
        };
        self.above.pop();
        Ok(node)
    }

    fn list(&mut self, items: &[Id], place: &str) -> Reading<Vec<Node>> {
        items
            .iter()
            .enumerate()
            .map(|(index, &item)| self.node(item, &below(place, &index.to_string())))
            .collect()
    }

    /// A set's order comes from the hash seed.
    fn set(&mut self, items: &[Id], place: &str) -> Reading<Node> {
        let named = self.list(items, place)?.into_iter().map(|item| Ok((spelled(&item)?, item)));
        let items = named.collect::<Reading<BTreeMap<_, _>>>()?.into_values().collect();
        Ok(Node::Map(BTreeMap::from([("<set>".to_owned(), Node::List(items))])))
    }

    /// Text stands for itself, unless it could be taken for another key or for one of our own names.
    fn key(&mut self, id: Id, place: &str) -> Reading<String> {
        Ok(match (self.node(id, place)?, &self.pickle.items[id]) {
            (_, Item::Text(text)) if !text.starts_with(['[', '<']) => text.clone(),
            (node, _) => format!("[{}]", spelled(&node)?),
        })
    }

    fn dict(&mut self, entries: &[Id], place: &str) -> Reading<BTreeMap<String, Node>> {
        let mut fields = BTreeMap::new();
        for &[key, value] in entries.as_chunks().0 {
            let name = self.key(key, place)?;
            let mut node = self.node(value, &below(place, &name))?;
            if let ("_modules", Node::Map(layers)) = (name.as_str(), &mut node) {
                layers.insert("<order>".to_owned(), self.keys(value, place)?);
            }
            document::insert(&mut fields, name, node);
        }
        Ok(fields)
    }

    /// Of a dict, in their order. `Sequential` runs its layers in that.
    fn keys(&mut self, dict: Id, place: &str) -> Reading<Node> {
        let entries = match &self.pickle.items[dict] {
            Item::Dict(entries) => entries.as_slice(),
            Item::Call(call) => &call.entries,
            _ => &[],
        };
        let keys: Vec<_> = entries.iter().step_by(2).copied().collect();
        self.list(&keys, place).map(Node::List)
    }

    fn object(&mut self, call: &Call, place: &str) -> Reading<Node> {
        let mut fields = self.dict(&call.entries, place)?;
        document::insert(&mut fields, "<class>".to_owned(), self.node(call.callee, place)?);
        for (name, items) in
            [("<arguments>", &call.arguments), ("<state>", &call.states), ("<items>", &call.appended)]
        {
            let node = match items[..] {
                [] => continue,
                [state] if name == "<state>" => self.node(state, &below(place, name))?,
                _ => Node::List(self.list(items, &below(place, name))?),
            };
            document::insert(&mut fields, name.to_owned(), node);
        }
        Ok(Node::Map(fields))
    }

    /// What a call that PyTorch or NumPy is known for would give.
    fn known(&mut self, id: Id, place: &str) -> Reading<Option<Node>> {
        let pickle = self.pickle;
        let Some((name, call)) = pickle.call(id) else { return Ok(None) };
        let is_plain = call.states.is_empty() && call.entries.is_empty() && call.appended.is_empty();
        // A state dict carries the versions of its modules.
        let is_bookkeeping = |&state: &Id| matches!(&pickle.items[state], Item::Dict(entries) if entries.len() == 2 && pickle.text(entries[0]) == Some("_metadata"));
        Ok(Some(match (name, &call.arguments[..]) {
            ("collections.OrderedDict", []) if call.states.iter().all(is_bookkeeping) => {
                Node::Map(self.dict(&call.entries, place)?)
            }
            ("__builtin__.set" | "builtins.set" | "__builtin__.frozenset", &[items]) if is_plain => {
                self.set(pickle.sequence(items).or_malformed("a set has no items")?, place)?
            }
            ("torch._utils._rebuild_parameter", &[tensor, _, _]) if is_plain => self.node(tensor, place)?,
            // More arguments mark a view whose values are negated or conjugated.
            ("torch._utils._rebuild_tensor", &[storage, offset, shape, strides])
            | ("torch._utils._rebuild_tensor_v2", &[storage, offset, shape, strides, _, _])
                if is_plain =>
            {
                return self.tensor([storage, offset, shape, strides], None, place);
            }
            ("torch._utils._rebuild_tensor_v3", &[storage, offset, shape, strides, _, _, dtype])
                if is_plain =>
            {
                return self.tensor([storage, offset, shape, strides], pickle.text(dtype), place);
            }
            _ if name.starts_with("numpy.") => return self.array(name, call),
            _ => return Ok(None),
        }))
    }

    fn tensor(
        &mut self,
        [storage, offset, shape, strides]: [Id; 4],
        given: Option<&str>,
        place: &str,
    ) -> Reading<Option<Node>> {
        let pickle = self.pickle;
        let described = || {
            let storage = Storage::of(pickle, storage)?;
            Some((
                dtype(given.unwrap_or(storage.class))?,
                storage,
                pickle.count(offset)?,
                pickle.counts(shape)?,
                pickle.counts(strides)?,
            ))
        };
        let Some((dtype, storage, offset, shape, strides)) = described() else { return Ok(None) };
        self.spend(8 * NODE_BYTES + 16 * strides.len() + 3 * place.len() + storage.device.len())?;
        self.packaging.note("strides", place, format_args!("{strides:?} from {offset}"));
        let offset_bytes = offset.saturating_mul(element_bytes(&dtype));
        Ok(Some(Node::Tensor(
            Tensor::new(dtype, shape, Some(strides), self.source(&storage, place)?, offset_bytes)?.into(),
        )))
    }

    fn whole_storage(&mut self, storage: &Storage<'a>, place: &str) -> Reading<Node> {
        let dtype = dtype(storage.class).unwrap_or_else(|| Dtype::opaque(storage.class, 1));
        self.spend(8 * NODE_BYTES + storage.class.len() + storage.device.len())?;
        let source = self.source(storage, place)?;
        let shape = vec![source.len()? / element_bytes(&dtype)];
        Ok(Node::Tensor(Tensor::new(dtype, shape, None, source, 0)?.into()))
    }

    fn source(&mut self, storage: &Storage<'a>, place: &str) -> Reading<LazyBlob> {
        let first = self.users.entry(storage.key).or_insert_with(|| place.to_owned());
        let sharing = if first == place { "its own".to_owned() } else { format!("that of {first}") };
        self.spend(sharing.len())?;
        self.packaging.note("storage", place, sharing);
        self.packaging.note("device", place, storage.device);
        self.packaging.order.push(place.to_owned());
        self.storages.get(storage.key).cloned().or_malformed("a storage is missing")
    }

    /// A NumPy array or scalar of numbers, which checkpoints hold as metrics and as a generator's state.
    fn array(&mut self, name: &str, call: &Call) -> Reading<Option<Node>> {
        let pickle = self.pickle;
        let described = || {
            let (shape, dtype, fortran, data) =
                match (name.rsplit('.').next()?, &call.arguments[..], &call.states[..]) {
                    ("scalar", &[dtype, data], []) => (Vec::new(), dtype, false, data),
                    ("_reconstruct", _, &[state]) => {
                        let &[_, shape, dtype, fortran, data] = pickle.sequence(state)? else { return None };
                        (
                            pickle.counts(shape)?,
                            dtype,
                            matches!(pickle.items[fortran], Item::Constant("True")),
                            data,
                        )
                    }
                    _ => return None,
                };
            let dtype = pickle.call(dtype)?.1;
            let (code, order) = (
                pickle.text(*dtype.arguments.first()?)?,
                pickle.text(*pickle.sequence(*dtype.states.first()?)?.get(1)?)?,
            );
            let bytes = match (&pickle.items[data], pickle.call(data)) {
                (Item::Bytes(bytes), _) => bytes.clone(),
                // Protocol 2 has no bytes, and spells them as Latin-1.
                (_, Some(("_codecs.encode", call))) => pickle
                    .text(*call.arguments.first()?)?
                    .chars()
                    .map(|c| u8::try_from(c).ok())
                    .collect::<Option<_>>()?,
                _ => return None,
            };
            (code.len() <= 3 && order.len() == 1 && code.starts_with(['f', 'i', 'u', 'b', 'c']))
                .then(|| (format!("{order}{code}"), fortran, shape, bytes))
        };
        let Some((descr, fortran, shape, bytes)) = described() else { return Ok(None) };
        self.spend(8 * NODE_BYTES + bytes.len())?;
        let tensor = Layout { descr: &descr, fortran, shape, size: 1 }
            .tensor(LazyBlob::Slice(self.blob.unpack(bytes.as_slice())?), 0)?;
        Ok((tensor.end_bytes() == Some(bytes.len() as u64)).then(|| Node::Tensor(tensor.into())))
    }
}

/// A key or an item of a set, so that unlike ones differ.
fn spelled(node: &Node) -> Reading<String> {
    Ok(match node {
        Node::Atom(text) => text.clone(),
        Node::Number(number) => number.canonical(),
        Node::List(items) => {
            format!("({})", items.iter().map(spelled).collect::<Reading<Vec<_>>>()?.join(", "))
        }
        other => format!("#{}", digest::of_value(other)?),
    })
}

fn below(place: &str, name: &str) -> String {
    if place.is_empty() { name.to_owned() } else { format!("{place}/{name}") }
}
