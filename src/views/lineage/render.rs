//! A graph as a tree of lines, and as a Mermaid flowchart.

use std::collections::{BTreeMap, HashSet};

use super::{Graph, Node};

/// Deeper lines are not indented further, so that a long chain costs no more than its length.
const DEEPEST_INDENT: usize = 40;

impl Node {
    fn label(&self) -> String {
        let stale = |latest: bool, words| if latest { "" } else { words };
        match self {
            Self::File { path, digest, source } => {
                format!("{path} {digest:.12}{}", if *source { " (source)" } else { "" })
            }
            Self::Stage { name, run, index, time, host, signer, latest } => format!(
                "stage {name}: event {index}, run {run:.8}, {time:.19}Z on {host}, signed by {signer:.16}{}",
                stale(*latest, " (since rerun)")
            ),
            Self::Image { reference, id } => format!("image {reference} {id:.19}"),
            Self::Model { path, engine, latest } => {
                format!("installed model {path} {engine:.12}{}", stale(*latest, " (since replaced)"))
            }
            Self::Origin { text } => format!("from {text}"),
        }
    }
}

/// What comes up a second time is not followed again.
pub fn tree(graph: &Graph) -> Vec<String> {
    let mut next = BTreeMap::<_, Vec<_>>::new();
    for &(from, to) in &graph.edges {
        let (near, far) = if graph.is_forward { (from, to) } else { (to, from) };
        next.entry(near).or_default().push(far);
    }
    let (mut lines, mut seen, mut open) = (Vec::new(), HashSet::new(), vec![(0, String::new(), "", 0)]);
    while let Some((node, indent, branch, depth)) = open.pop() {
        let children = next.get(&node).map_or(&[][..], Vec::as_slice);
        let is_repeat = !seen.insert(node) && !children.is_empty();
        lines.push(format!(
            "{indent}{branch}{}{}",
            graph.nodes[node].label(),
            if is_repeat { " (see above)" } else { "" }
        ));
        let indent = indent
            + match branch {
                "├─ " if depth < DEEPEST_INDENT => "│  ",
                "└─ " if depth < DEEPEST_INDENT => "   ",
                _ => "",
            };
        for (position, &child) in children.iter().rev().enumerate().filter(|_| !is_repeat) {
            open.push((child, indent.clone(), if position == 0 { "└─ " } else { "├─ " }, depth + 1));
        }
    }
    lines
}

pub fn mermaid(graph: &Graph) -> Vec<String> {
    let node = |(id, node): (usize, &Node)| {
        let (open, close, label) = match node {
            Node::Stage { name, index, signer, .. } => {
                ("([", "])", format!("{name}: event {index}, signed by {signer:.16}"))
            }
            Node::File { .. } => ("[", "]", node.label()),
            Node::Image { .. } => ("[[", "]]", node.label()),
            Node::Model { .. } => ("[(", ")]", node.label()),
            Node::Origin { .. } => ("[/", "/]", node.label()),
        };
        // Anything else could close the label, or be taken for markup.
        let spell = |c: char| {
            if c.is_alphanumeric() || " /.,:-_()".contains(c) {
                c.to_string()
            } else {
                format!("#{};", u32::from(c))
            }
        };
        format!("  n{id}{open}\"{}\"{close}", label.chars().map(spell).collect::<String>())
    };
    let edges = graph.edges.iter().map(|(from, to)| format!("  n{from} --> n{to}"));
    ["flowchart LR".to_owned()]
        .into_iter()
        .chain(graph.nodes.iter().enumerate().map(node))
        .chain(edges)
        .collect()
}
