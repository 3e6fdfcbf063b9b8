//! Folders, and what archives have in common with them.

use std::collections::BTreeMap;

use ledger_schema::{
    ObjectRef, ObjectType,
    manifest::{self, Manifest, RawName},
};

use super::onnx;
use crate::formats::diff::{
    blob::LazyBlob,
    document,
    document::{Body, Document, Member, Node, Packaging},
    fault::{Fault, Reading},
};

const MOST_MEMBERS: usize = 1_000_000;
const EMPTY_FOLDER: &str = "an empty folder";

/// `source` says where each file's bytes are.
pub fn open(manifest: &Manifest, source: impl Fn(&RawName, ObjectRef) -> LazyBlob) -> Reading<Document> {
    let mut members = Members::default();
    for (name, node) in manifest {
        let node = match *node {
            manifest::Node::File { digest, size, executable } => {
                let source = source(name, ObjectRef { r#type: ObjectType::File, digest, size });
                Member { executable, digest: Some(digest), ..Member::new(source) }.into()
            }
            manifest::Node::Folder => folder(),
            manifest::Node::Link { ref target } => link(target.as_bytes()),
        };
        members.nodes.insert(name.to_string(), node);
    }
    members.finish("folder")
}

pub fn folder() -> Node {
    Node::Atom(EMPTY_FOLDER.to_owned())
}

pub fn link(target: &[u8]) -> Node {
    Node::Atom(format!("a link to {}", RawName::from(target)))
}

/// `./a/` and `a` name one member.
pub fn member_name(raw: &[u8]) -> String {
    RawName::from(raw).to_string().trim_start_matches("./").trim_end_matches('/').to_owned()
}

#[derive(Default)]
pub struct Members {
    pub nodes: BTreeMap<String, Node>,
    pub packaging: Packaging,
}

impl Members {
    pub fn add(&mut self, name: String, node: Node) -> Reading<()> {
        if self.packaging.order.len() == MOST_MEMBERS {
            return Err(Fault::past_limit(format_args!("it has more than {MOST_MEMBERS} members")));
        }
        self.packaging.order.push(name.clone());
        if !(is_folder(&node)
            && (matches!(name.as_str(), "" | ".") || self.nodes.get(&name).is_some_and(is_folder)))
        {
            document::insert(&mut self.nodes, name, node);
        }
        Ok(())
    }

    pub fn finish(mut self, format: &'static str) -> Reading<Document> {
        // An archive may list a folder that has something in it, or not.
        let has_entries = |name: &String| {
            let inside = format!("{name}/");
            self.nodes.range(inside.clone()..).next().is_some_and(|(next, _)| next.starts_with(&inside))
        };
        let implied = self.nodes.iter().filter(|(name, node)| is_folder(node) && has_entries(name));
        for name in implied.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.nodes.remove(&name);
        }
        onnx::describe_weights(&mut self.nodes)?;
        Ok(Document::new(format, Body::Members(self.nodes), self.packaging))
    }
}

fn is_folder(node: &Node) -> bool {
    matches!(node, Node::Atom(text) if text == EMPTY_FOLDER)
}
