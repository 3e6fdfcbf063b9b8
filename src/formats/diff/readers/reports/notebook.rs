//! Reads a Jupyter notebook by the source and the outputs of its cells. Metadata, ids and execution counts are
//! packaging, and so are the ways in which text is split and the addresses that Python prints.

use super::embedded;
use crate::formats::{
    blob::Blob,
    diff::document::{ContentFields, ContentNode},
    fault::ReadResult,
};

/// Whether a JSON value is a notebook in the fourth version of the format.
pub fn is_notebook(root: &ContentNode) -> bool {
    let ContentNode::Map(fields) = root else { return false };
    let has_version = fields.get("nbformat").is_some_and(|version| version.brief() == "4");
    has_version && matches!(fields.get("cells"), Some(ContentNode::List(_)))
}

/// Takes the packaging out of a notebook that was read from `file`. What has an unknown form stays as it is.
pub fn keep_content(root: &mut ContentNode, file: &Blob) -> ReadResult<()> {
    let ContentNode::Map(notebook) = root else { return Ok(()) };
    notebook.remove("metadata");
    notebook.remove("nbformat_minor");
    let Some(ContentNode::List(cells)) = notebook.get_mut("cells") else { return Ok(()) };
    for cell in cells {
        let ContentNode::Map(cell) = cell else { continue };
        for key in ["id", "metadata", "execution_count"] {
            cell.remove(key);
        }
        if let Some(source) = cell.get_mut("source")
            && let Some(text) = joined(source)
        {
            // No tolerance covers a changed number in the source, so its lines are plain strings.
            *source = ContentNode::List(text.split('\n').map(ContentNode::text).collect());
        }
        if let Some(ContentNode::List(outputs)) = cell.get_mut("outputs") {
            *outputs = with_streams_joined(std::mem::take(outputs));
            for output in outputs {
                if let ContentNode::Map(output) = output {
                    keep_output_content(output, file)?;
                }
            }
        }
    }
    Ok(())
}

/// Returns a text that is kept as one string, or as a list of its pieces.
fn joined(node: &ContentNode) -> Option<String> {
    match node {
        ContentNode::List(pieces) => pieces.iter().map(ContentNode::as_text).collect(),
        _ => node.as_text(),
    }
}

/// Returns the name and the text of an output that is a piece of a stream, and nothing more.
fn stream_piece(output: &ContentNode) -> Option<(String, String)> {
    let ContentNode::Map(fields) = output else { return None };
    if fields.len() != 3 || fields.get("output_type")?.as_text()? != "stream" {
        return None;
    }
    Some((fields.get("name")?.as_text()?, joined(fields.get("text")?)?))
}

/// Joins the pieces of each stream that follow one another. The kernel cuts them by the clock, and takes turns
/// between stdout and stderr as it happens to.
fn with_streams_joined(outputs: Vec<ContentNode>) -> Vec<ContentNode> {
    let mut kept = Vec::new();
    let mut streams = std::collections::BTreeMap::<String, String>::new();
    let mut outputs = outputs.into_iter().peekable();
    while let Some(output) = outputs.next() {
        match stream_piece(&output) {
            Some((name, text)) => streams.entry(name).or_default().push_str(&text),
            None => kept.push(output),
        }
        if outputs.peek().and_then(stream_piece).is_some() {
            continue;
        }
        // In this order, stdout comes before stderr.
        for (name, text) in std::mem::take(&mut streams).into_iter().rev() {
            let fields = [("output_type", "stream"), ("name", &name), ("text", &text)];
            kept.push(ContentNode::Map(
                fields.map(|(key, text)| (key.to_owned(), ContentNode::text(text))).into(),
            ));
        }
    }
    kept
}

fn keep_output_content(output: &mut ContentFields, file: &Blob) -> ReadResult<()> {
    for key in ["metadata", "execution_count", "transient"] {
        output.remove(key);
    }
    if let Some(node) = output.get_mut("text")
        && let Some(text) = joined(node)
    {
        *node = printed_lines(&text);
    }
    let Some(ContentNode::Map(data)) = output.get_mut("data") else { return Ok(()) };
    for (media_type, node) in data {
        // JSON is kept as values, and may be a list of strings.
        let Some(text) = joined(node).filter(|_| !media_type.ends_with("json")) else { continue };
        let picture = match media_type.as_str() {
            "image/svg+xml" => Some(ContentNode::embedded_file(text.as_bytes(), file)?),
            "image/png" | "image/jpeg" | "application/pdf" => embedded::embedded_file(&text, file)?,
            _ => None,
        };
        *node = picture.unwrap_or_else(|| printed_lines(&text));
    }
    Ok(())
}

fn printed_lines(text: &str) -> ContentNode {
    // Python shows an object by its address, and a warning names a folder that has the kernel's process id.
    let text = without_number(text, " at 0x", '>', 8);
    let text = without_number(&text, "/ipykernel_", '/', 1);
    ContentNode::List(text.split('\n').map(ContentNode::line).collect())
}

/// Leaves out each run of at least `least_digits` hexadecimal digits that lies between `before` and `after`.
fn without_number(text: &str, before: &str, after: char, least_digits: usize) -> String {
    let mut pieces = text.split(before);
    let mut kept = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        kept += before;
        kept +=
            if rest.starts_with(after) && piece.len() - rest.len() >= least_digits { rest } else { piece };
    }
    kept
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::formats::diff::summaries;

    fn notebook(pieces: &[(&str, &str)]) -> String {
        let outputs: Vec<_> = pieces
            .iter()
            .map(|(name, text)| json!({"output_type": "stream", "name": name, "text": text}))
            .collect();
        json!({"nbformat": 4, "cells": [{"source": "f()", "outputs": outputs}]}).to_string()
    }

    #[test]
    fn how_streams_are_cut_is_packaging_but_a_printed_number_is_content() {
        let whole = notebook(&[("stdout", "<a at 0x7f0000aa00>\nloss 0.5\n"), ("stderr", "slow\n")]);
        let cut =
            notebook(&[("stdout", "<a at 0x7f0000bb00>\nloss"), ("stderr", "slow\n"), ("stdout", " 0.5\n")]);
        assert_eq!(summaries("a.ipynb", whole.clone(), cut), ["|metadata, ids or layout only"]);

        let changed = summaries("a.ipynb", whole.clone(), whole.replace("0.5", "0.6"));
        assert!(
            changed[0].starts_with(r#"/cells/0/outputs/0/text/1|"loss 0.5" → "loss 0.6""#),
            "{changed:?}"
        );
        let moved = summaries(
            "a.ipynb",
            notebook(&[("stdout", "<code at 0x10>")]),
            notebook(&[("stdout", "<code at 0x20>")]),
        );
        assert!(moved[0].starts_with("/cells/0/outputs/0/text/0|"));
    }
}
