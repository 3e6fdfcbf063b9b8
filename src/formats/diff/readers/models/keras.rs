//! Reads the zip that Keras 3 saves. The time of saving and the version of Keras are packaging, and so are the
//! addresses in memory by which its configuration marks shared objects. The weights are a member in HDF5.

use std::collections::HashMap;

use crate::formats::{
    diff::{
        document::{ContentDocument, ContentNode},
        readers::{folder::MemberList, json},
    },
    fault::ReadResult,
};

const CONFIG: &str = "config.json";
const METADATA: &str = "metadata.json";

pub fn is_model(members: &MemberList) -> bool {
    let has_weights = members.nodes.keys().any(|name| name.starts_with("model.weights."));
    has_weights && members.nodes.contains_key(CONFIG) && members.nodes.contains_key(METADATA)
}

pub fn open(mut members: MemberList) -> ReadResult<ContentDocument> {
    for name in [CONFIG, METADATA] {
        let Some(node) = members.nodes.get_mut(name) else { continue };
        let ContentNode::File(member) = node else { continue };
        *node = json::tree(&member.source.open()?)?;
        if name == CONFIG {
            number_shared_objects(node, &mut HashMap::new());
        } else if let ContentNode::Map(fields) = node {
            for key in ["date_saved", "keras_version"] {
                if let Some(value) = fields.remove(key) {
                    members.packaging.note(key, "", value.brief());
                }
            }
        }
    }
    members.finish("Keras")
}

/// Numbers the shared objects in the order in which they are met, so that which are shared stays content.
fn number_shared_objects(node: &mut ContentNode, numbers: &mut HashMap<String, usize>) {
    match node {
        ContentNode::Map(fields) => {
            for (key, value) in fields {
                if let ("shared_object_id", ContentNode::Number(address)) = (key.as_str(), &*value) {
                    let next = numbers.len();
                    let number = numbers.entry(address.canonical()).or_insert(next);
                    *value = ContentNode::Atom(format!("shared object {number}"));
                } else {
                    number_shared_objects(value, numbers);
                }
            }
        }
        ContentNode::List(items) => {
            for item in items {
                number_shared_objects(item, numbers);
            }
        }
        _ => {}
    }
}
