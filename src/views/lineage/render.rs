//! Draws a lineage graph as a tree of lines, and as a Mermaid flowchart.

use std::collections::{BTreeMap, HashSet};

use super::{LineageDirection, LineageEdge, LineageGraph, LineageNode};
use crate::{base::text, views::runs};

/// Deeper lines are not indented further, so that a long chain costs no more than its length.
const DEEPEST_INDENT: usize = 40;

impl LineageNode {
    fn label(&self) -> String {
        match self {
            Self::File { path, digest, source } => {
                let remark = if *source { " (source)" } else { "" };
                format!("{path} {digest:.12}{remark}")
            }
            Self::Stage { name, run, index, time, host, signer, latest, params, reused } => {
                let mut label = format!(
                    "stage {name}: event {index}, run {run:.8}, {time:.19}Z on {host}, signed by {signer:.16}"
                );
                if let Some(origin) = reused {
                    label += &format!(", reused from run {origin:.8}");
                }
                if !params.is_empty() {
                    label += &format!(
                        ", with {}",
                        text::abridged(&text::some_of(&runs::values_in_words(params), 8), 400)
                    );
                }
                if *latest { label } else { format!("{label} (since rerun)") }
            }
            Self::Image { reference, id } => format!("image {reference} {id:.19}"),
            Self::Model { path, engine, latest } => {
                let remark = if *latest { "" } else { " (since replaced)" };
                format!("installed model {path} {engine:.12}{remark}")
            }
            Self::Origin { text } => format!("from {text}"),
        }
    }
}

/// A node whose line of the tree is still to be drawn.
struct PendingTreeLine {
    node: usize,
    depth: usize,
    /// What stands before the node's own label.
    prefix: String,
    /// What stands before the branches of its children.
    indent: String,
}

/// Draws the graph from its subject outward. A node that comes up a second time is not followed again.
pub fn tree(graph: &LineageGraph) -> Vec<String> {
    forest(0..1, &children_by_node(graph), |node| graph.nodes[node].label())
}

/// Draws a tree from each of the `roots` that no earlier tree has reached.
pub fn forest(
    roots: std::ops::Range<usize>,
    children_of: &BTreeMap<usize, Vec<usize>>,
    label: impl Fn(usize) -> String,
) -> Vec<String> {
    let mut lines = Vec::new();
    let mut drawn = HashSet::new();
    // A stack stands in for recursion, which a long chain of stages would take too deep.
    let root = |node| PendingTreeLine { node, depth: 0, prefix: String::new(), indent: String::new() };
    let mut pending: Vec<_> = roots.rev().map(root).collect();
    while let Some(PendingTreeLine { node, depth, prefix, indent }) = pending.pop() {
        let is_first_time = drawn.insert(node);
        if depth == 0 && !is_first_time {
            continue;
        }
        let label = label(node);
        let children = children_of.get(&node).map(Vec::as_slice).unwrap_or_default();
        if !is_first_time && !children.is_empty() {
            lines.push(format!("{prefix}{label} (see above)"));
            continue;
        }
        lines.push(format!("{prefix}{label}"));

        // The last child goes on the stack first, so that it is drawn last.
        for (position, &child) in children.iter().enumerate().rev() {
            let is_last = position + 1 == children.len();
            let (branch, below_branch) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            let depth = depth + 1;
            pending.push(PendingTreeLine {
                node: child,
                depth,
                prefix: format!("{indent}{branch}"),
                indent: if depth < DEEPEST_INDENT {
                    format!("{indent}{below_branch}")
                } else {
                    indent.clone()
                },
            });
        }
    }
    lines
}

/// Returns, for each node, its neighbours that are one edge further from the subject.
fn children_by_node(graph: &LineageGraph) -> BTreeMap<usize, Vec<usize>> {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for &LineageEdge { from, to } in &graph.edges {
        match graph.direction {
            LineageDirection::ToProducts => children.entry(from).or_default().push(to),
            LineageDirection::ToSources => children.entry(to).or_default().push(from),
        }
    }
    children
}

pub fn mermaid(graph: &LineageGraph) -> Vec<String> {
    let mut lines = vec!["flowchart LR".to_owned()];
    for (position, node) in graph.nodes.iter().enumerate() {
        lines.push(format!("  n{position}{}", mermaid_shape(node)));
    }
    for LineageEdge { from, to } in &graph.edges {
        lines.push(format!("  n{from} --> n{to}"));
    }
    lines
}

/// Returns a node's label in the brackets that give it its shape.
fn mermaid_shape(node: &LineageNode) -> String {
    let label = mermaid_string(&node.label());
    match node {
        LineageNode::Stage { name, index, signer, .. } => {
            let short_label = mermaid_string(&format!("{name}: event {index}, signed by {signer:.16}"));
            format!("([{short_label}])")
        }
        LineageNode::File { .. } => format!("[{label}]"),
        LineageNode::Image { .. } => format!("[[{label}]]"),
        LineageNode::Model { .. } => format!("[({label})]"),
        LineageNode::Origin { .. } => format!("[/{label}/]"),
    }
}

/// Quotes text for Mermaid. Any unusual character could close the label or be taken for markup, so it is given
/// by its number.
pub fn mermaid_string(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        if c.is_alphanumeric() || " /.,:-_()".contains(c) {
            quoted.push(c);
        } else {
            quoted.push_str(&format!("#{};", u32::from(c)));
        }
    }
    quoted.push('"');
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graph(nodes: usize, edges: impl IntoIterator<Item = (usize, usize)>) -> LineageGraph {
        LineageGraph {
            nodes: (0..nodes).map(|number| LineageNode::Origin { text: number.to_string() }).collect(),
            edges: edges.into_iter().map(|(from, to)| LineageEdge { from, to }).collect(),
            direction: LineageDirection::ToProducts,
        }
    }

    #[test]
    fn a_shared_branch_is_drawn_once() {
        let diamond = graph(5, [(0, 1), (0, 2), (1, 3), (2, 3), (3, 4)]);
        let expected = [
            "from 0",
            "├─ from 1",
            "│  └─ from 3",
            "│     └─ from 4",
            "└─ from 2",
            "   └─ from 3 (see above)",
        ];
        assert_eq!(tree(&diamond), expected);
    }

    #[test]
    fn a_long_chain_stops_being_indented() {
        let lines = tree(&graph(100, (0..99).map(|node| (node, node + 1))));
        assert_eq!(lines[99], format!("{}└─ from 99", "   ".repeat(DEEPEST_INDENT - 1)));
    }

    #[test]
    fn a_label_cannot_close_its_quotes() {
        assert_eq!(mermaid_string("a\"]<b>"), "\"a#34;#93;#60;b#62;\"");
    }
}
