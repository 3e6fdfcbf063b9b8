//! The graph that `why` shows: back from a file to its sources, or on from it to all that it reached.

mod builder;
mod picked;
mod render;
mod shortcut;
mod subject;
mod walk;

use std::collections::{BTreeMap, BTreeSet};

use ledger_schema::{Digest, KeyId, RunId, StageName};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

pub use self::{
    picked::{ancestry_among, reach_among},
    render::{forest, mermaid, mermaid_string, tree},
    shortcut::output_as_written,
    subject::{LineageSubject, SubjectSearch},
    walk::ancestry,
};

/// Something that data came from, went through or became.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum LineageNode {
    /// One version of a file or a folder.
    File {
        /// Its recorded path.
        path: String,
        /// Its digest.
        digest: Digest,
        /// Whether it, or some of the files in it, came from no stage.
        source: bool,
    },
    /// One successful run of a stage.
    Stage {
        /// The stage's name.
        name: StageName,
        /// The run's id.
        run: RunId,
        /// The index of its `stage.finished` event.
        index: u64,
        /// When it finished.
        time: String,
        /// The host on which it ran.
        host: String,
        /// The key that signed it.
        signer: KeyId,
        /// Whether it is the stage's latest success.
        latest: bool,
        /// Its parameters. It is absent if there are none.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        params: BTreeMap<String, Value>,
        /// The run whose outputs it took, in place of running its command. It is absent if it ran.
        #[serde(skip_serializing_if = "Option::is_none")]
        reused: Option<RunId>,
    },
    /// A container image.
    Image {
        /// The name by which it was asked for.
        reference: String,
        /// Its id.
        id: String,
    },
    /// A version in a model repository.
    Model {
        /// The version's folder.
        path: String,
        /// The digest of its engine.
        engine: Digest,
        /// Whether no other engine has been installed there since.
        latest: bool,
    },
    /// Where a source was fetched or adopted from, and who made it.
    Origin {
        /// What is known of that, in words.
        text: String,
    },
}

/// An edge, which leads the way that the data went.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct LineageEdge {
    /// The position of the node that the data came from.
    pub from: usize,
    /// The position of the node that the data went to.
    pub to: usize,
}

/// The way in which a graph leads away from its subject.
#[derive(Clone, Copy)]
pub enum LineageDirection {
    ToSources,
    ToProducts,
}

pub struct LineageGraph {
    /// The first node is the subject.
    pub nodes: Vec<LineageNode>,
    pub edges: BTreeSet<LineageEdge>,
    pub direction: LineageDirection,
}
