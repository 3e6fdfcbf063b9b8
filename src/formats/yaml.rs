//! Reads YAML into a tree, with every alias replaced by what it stands for. No tag is ever acted on.
//!
//! `saphyr-parser` does the parsing. The tree is built here, so that it has a limit on its size, and keeps repeated
//! keys, tags, and the spelling of each scalar.

use std::{collections::HashMap, ops::Range};

use saphyr_parser::{Event, Parser, ScalarStyle, Span};

use super::fault::{Malformed, ReadResult, ensure};

const DEEPEST_NODE: usize = 128;
/// The trees of one file may take about this much memory. A few aliases can stand for far more than that.
const LARGEST_TREE_BYTES: usize = 256 << 20;
/// A node is reckoned to take this much of the tree, besides its text.
const NODE_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct YamlNode {
    pub value: YamlValue,
    pub tag: Option<String>,
    /// Where the node starts and ends in the text, counted in characters. For an alias, it is the alias itself.
    pub characters: Range<usize>,
}

#[derive(Clone, Debug)]
pub enum YamlValue {
    /// A scalar with no quotes, whose spelling decides its type.
    Plain(String),
    /// A scalar in quotes or in a block, which is a string.
    Quoted(String),
    Sequence(Vec<YamlNode>),
    /// The keys and values, in the order of the file. A merge key `<<` is a key like any other.
    Mapping(Vec<(YamlNode, YamlNode)>),
}

/// Returns the root of each document in `text`.
pub fn parse(text: &str) -> ReadResult<Vec<YamlNode>> {
    let mut builder = YamlTreeBuilder {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        used_bytes: 0,
        deepest: 0,
    };
    let mut documents = Vec::new();
    loop {
        match builder.next_event()? {
            (Event::StreamEnd, _) => return Ok(documents),
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, span) => documents.push(builder.node(event, span, 0)?),
        }
    }
}

struct YamlAnchor {
    node: YamlNode,
    bytes: usize,
    /// How many levels lie below the node.
    height: usize,
}

struct YamlTreeBuilder<'a> {
    parser: Parser<'a, saphyr_parser::StrInput<'a>>,
    anchors: HashMap<usize, YamlAnchor>,
    used_bytes: usize,
    /// The greatest depth that has been reached inside the node that is being built.
    deepest: usize,
}

impl<'a> YamlTreeBuilder<'a> {
    fn next_event(&mut self) -> ReadResult<(Event<'a>, Span)> {
        let next = self.parser.next_event().ok_or(Malformed::CutShort)?;
        Ok(next.map_err(|error| Malformed::Syntax(error.to_string()))?)
    }

    fn spend(&mut self, bytes: usize) -> ReadResult<()> {
        self.used_bytes += bytes;
        ensure(self.used_bytes <= LARGEST_TREE_BYTES, Malformed::TooManyValues)
    }

    fn reach(&mut self, depth: usize) -> ReadResult<()> {
        self.deepest = self.deepest.max(depth);
        ensure(depth <= DEEPEST_NODE, Malformed::TooDeep)
    }

    /// Builds the node that starts with `event`.
    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> ReadResult<YamlNode> {
        let bytes_before = self.used_bytes;
        let deepest_before = std::mem::take(&mut self.deepest);
        self.reach(depth)?;
        self.spend(NODE_BYTES)?;
        let mut characters = span.start.index()..span.end.index();
        let (value, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let aliased = self.aliased(anchor, depth)?;
                (aliased.value, 0, aliased.tag)
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.spend(text.len())?;
                let value = match style {
                    ScalarStyle::Plain => YamlValue::Plain(text.into_owned()),
                    _ => YamlValue::Quoted(text.into_owned()),
                };
                (value, anchor, tag.map(|tag| tag.to_string()))
            }
            Event::SequenceStart(anchor, tag) => {
                let items = self.children(depth, &mut characters)?;
                (YamlValue::Sequence(items), anchor, tag.map(|tag| tag.to_string()))
            }
            Event::MappingStart(anchor, tag) => {
                let mut children = self.children(depth, &mut characters)?.into_iter();
                let mut entries = Vec::new();
                while let (Some(key), Some(value)) = (children.next(), children.next()) {
                    entries.push((key, value));
                }
                (YamlValue::Mapping(entries), anchor, tag.map(|tag| tag.to_string()))
            }
            _ => return Err(Malformed::CutShort.into()),
        };
        self.spend(tag.as_ref().map_or(0, String::len))?;
        let node = YamlNode { value, tag, characters };

        // The parser numbers anchors from 1.
        if anchor != 0 {
            let bytes = self.used_bytes - bytes_before;
            self.spend(bytes)?;
            self.anchors
                .insert(anchor, YamlAnchor { node: node.clone(), bytes, height: self.deepest - depth });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn aliased(&mut self, anchor: usize, depth: usize) -> ReadResult<YamlNode> {
        let Some(&YamlAnchor { bytes, height, .. }) = self.anchors.get(&anchor) else {
            return Err(Malformed::Syntax("an alias lies inside its own anchor".to_owned()).into());
        };
        self.reach(depth + height)?;
        self.spend(bytes)?;
        Ok(self.anchors[&anchor].node.clone())
    }

    /// Reads the nodes up to the end of a sequence or a mapping, and extends `characters` to that end.
    fn children(&mut self, depth: usize, characters: &mut Range<usize>) -> ReadResult<Vec<YamlNode>> {
        let mut children = Vec::new();
        loop {
            let (event, span) = self.next_event()?;
            if matches!(event, Event::SequenceEnd | Event::MappingEnd) {
                characters.end = span.end.index();
                return Ok(children);
            }
            children.push(self.node(event, span, depth + 1)?);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_is_replaced_and_keeps_its_own_place() {
        let documents = parse("[&a é, *a]").unwrap();
        let YamlValue::Sequence(items) = &documents[0].value else { panic!("it is a sequence") };
        assert!(matches!(&items[1].value, YamlValue::Plain(text) if text == "é"));
        assert_eq!(items[1].characters, 7..9);
    }

    #[test]
    fn aliases_cannot_make_a_tree_that_is_too_large_or_too_deep() {
        let chain = |width: usize, length: usize| {
            let mut text = format!("- &a0 {}\n", "x".repeat(100_000));
            for number in 1..length {
                let aliases = vec![format!("*a{}", number - 1); width];
                text += &format!("- &a{number} [{}]\n", aliases.join(", "));
            }
            parse(&text).err().map(|fault| fault.to_string())
        };
        assert_eq!(chain(1, 100), None);
        assert_eq!(chain(1, 200).unwrap(), "it is nested too deep");
        assert_eq!(chain(9, 9).unwrap(), "it has too many values");
        assert!(parse("&a [*a]").is_err());
    }
}
