//! Goes through two documents side by side.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ledger_schema::body::DifferenceKind as Kind;

use super::{
    Comparison, Terms,
    blob::{self, Blob},
    comparison::{Place, share},
    document::{Body, Document, Member, Node, Packaging},
    fault::{Fault, Reading},
    formats::{self, json},
    numbers::Tally,
    tensor::Tensor,
};
use crate::base::text::count;

pub struct Walk<'a> {
    pub terms: Terms<'a>,
    pub found: Comparison,
}

impl Walk<'_> {
    /// Their bytes, which are `files` unless one is a folder, are known to differ.
    pub fn documents(
        &mut self,
        place: &Place,
        a: &Document,
        b: &Document,
        files: Option<(&Blob, &Blob)>,
    ) -> Reading<()> {
        let (before, json) = (self.found.count(), Place { is_json: true, ..place.clone() });
        let doubts = match (&a.doubt, &b.doubt) {
            (a, b) if a == b => [a.clone(), None],
            (a, b) => [("the first", a), ("the second", b)]
                .map(|(side, doubt)| Some(doubt.as_ref()?.replacen("it", side, 1))),
        };
        self.found
            .doubts
            .extend(doubts.iter().flatten().map(|doubt| place.difference(Kind::Type, doubt).to_string()));
        match (&a.body, &b.body) {
            (Body::Members(a), Body::Members(b)) => self.fields(a, b, |name| place.member(name))?,
            (Body::Tensors(a), Body::Tensors(b)) | (Body::Graph(a), Body::Graph(b)) => {
                self.nodes(place, a, b)?
            }
            (Body::Json(a), Body::Json(b)) => self.nodes(&json, a, b)?,
            (Body::JsonLines(a), Body::JsonLines(b)) => self.json_lines(&json, a, b)?,
            (Body::Table(a), Body::Table(b)) => self.tables(place, a, b)?,
            (Body::Text(a), Body::Text(b)) => self.texts(place, a, b)?,
            (Body::Bytes(a), Body::Bytes(b)) => self.bytes(place, a, b)?,
            _ => {
                self.found.add(place, place.change(Kind::Type, "the format differs: ", a.format, b.format));
                return match files {
                    Some((a, b)) if formats::is_textual(a)? && formats::is_textual(b)? => {
                        self.texts(place, a, b)
                    }
                    Some((a, b)) => self.bytes(place, a, b),
                    None => Ok(()),
                };
            }
        }
        let [left, right] =
            [a, b].map(|document| match document.packaging.fields.contains_key("gzip time") {
                true => format!("{} in gzip", document.format),
                false => document.format.to_owned(),
            });
        if left == right {
            self.packaging(place, &a.packaging, &b.packaging);
        } else {
            self.found.add(place, place.at("format").change(Kind::Packaging, "", &left, &right));
        }
        if self.found.count() == before {
            let layout = match &a.body {
                Body::Json(_) | Body::JsonLines(_) if !self.terms.volatile.is_empty() => {
                    "volatile values, spacing or spelling only"
                }
                Body::Json(_) | Body::JsonLines(_) if !left.ends_with("gzip") => {
                    "spacing, key order or the spelling of values only"
                }
                _ => "compression or layout only",
            };
            self.found.add(place, place.difference(Kind::Packaging, layout));
        }
        Ok(())
    }

    fn fields(
        &mut self,
        a: &BTreeMap<String, Node>,
        b: &BTreeMap<String, Node>,
        place: impl Fn(&str) -> Place,
    ) -> Reading<()> {
        let names: BTreeSet<_> = a.keys().chain(b.keys()).collect();
        names.into_iter().try_for_each(|name| self.either(&place(name), a.get(name), b.get(name)))
    }

    fn either(&mut self, place: &Place, a: Option<&Node>, b: Option<&Node>) -> Reading<()> {
        let (kind, words, node) = match (a, b) {
            (Some(a), Some(b)) => return self.nodes(place, a, b),
            (Some(a), None) => (Kind::Removed, "removed", a),
            (None, Some(b)) => (Kind::Added, "added", b),
            (None, None) => return Ok(()),
        };
        let brief = console::truncate_str(&node.brief(), 80, "…").into_owned();
        self.found.add(place, place.difference(kind, format_args!("{words}: {brief}")));
        Ok(())
    }

    fn nodes(&mut self, place: &Place, a: &Node, b: &Node) -> Reading<()> {
        match (a, b) {
            (Node::Map(a), Node::Map(b)) => self.fields(a, b, |name| place.below(name))?,
            (Node::List(a), Node::List(b)) => self.lists(place, a, b)?,
            (Node::Atom(a), Node::Atom(b)) if a == b => {}
            (Node::Number(a), Node::Number(b)) if a.is_same_as(*b) => {}
            (Node::Number(a), Node::Number(b)) => {
                let mut tally = Tally::default();
                tally.distance.total = 1;
                tally.numbers(*a, *b, self.terms.tolerance());
                self.found.add_numbers(
                    place,
                    place.change(Kind::Value, "", &a.to_string(), &b.to_string()),
                    &tally,
                );
            }
            (Node::Tensor(a), Node::Tensor(b)) if a.is_like(b) => self.tensors(place, a, b)?,
            (Node::File(a), Node::File(b)) => {
                let place = if place.inner.is_empty() { place.clone() } else { place.member("") };
                self.members(&place, a, b)
                    .map_err(|fault| Fault::Stop(crate::base::error::Error::from(fault).at(&place.member)))?;
            }
            (Node::Atom(_) | Node::Number(_), Node::Atom(_) | Node::Number(_)) => {
                self.found.add(place, place.change(Kind::Value, "", &a.brief(), &b.brief()));
            }
            _ => self.found.add(place, place.change(Kind::Type, "", &a.brief(), &b.brief())),
        }
        Ok(())
    }

    fn lists(&mut self, place: &Place, a: &[Node], b: &[Node]) -> Reading<()> {
        let atoms = |items: &[Node]| {
            items
                .iter()
                .map(|item| if let Node::Atom(text) = item { Some(text.clone()) } else { None })
                .collect()
        };
        if let [Some(mut left), Some(mut right)] = [a, b].map::<_, Option<Vec<_>>>(atoms)
            && let Some(at) = left.iter().zip(&right).position(|(a, b)| a != b)
        {
            let first = place.change(
                Kind::Order,
                &format!("the same items in another order, first at {at}: "),
                &left[at],
                &right[at],
            );
            left.sort_unstable();
            right.sort_unstable();
            if left == right {
                self.found.add(place, first);
                return Ok(());
            }
        }
        (0..a.len().max(b.len()))
            .try_for_each(|at| self.either(&place.below(&at.to_string()), a.get(at), b.get(at)))
    }

    fn tensors(&mut self, place: &Place, a: &Tensor, b: &Tensor) -> Reading<()> {
        let mismatch = a.compare(b, self.terms.tolerance())?;
        if let Some((index, [left, right])) = a.first(&mismatch) {
            let distance = mismatch.tally.distance;
            let lead = format!(
                "{} in {a}, first at {index:?}: ",
                share(distance.differing, distance.total, "element")
            );
            let mut difference = place.change(Kind::Tensor, &lead, &left, &right);
            difference.index = Some(index);
            self.found.add_numbers(place, difference, &mismatch.tally);
        }
        Ok(())
    }

    fn members(&mut self, place: &Place, a: &Member, b: &Member) -> Reading<()> {
        if a.executable != b.executable {
            let [a, b] = [a, b].map(|member| if member.executable { "executable" } else { "not executable" });
            self.found.add(place, place.change(Kind::Type, "", a, b));
        }
        let are_plain = a.tensors.is_none() && b.tensors.is_none();
        if are_plain && a.digest.is_some() && a.digest == b.digest {
            return Ok(());
        }
        let (left, right) = (a.source.open()?, b.source.open()?);
        if are_plain && left.len() == right.len() && blob::first_difference(&left, &right)?.is_none() {
            return Ok(());
        }
        if let (Some(a), Some(b)) = (&a.tensors, &b.tensors) {
            return self.fields(a, b, |name| place.below(name));
        }
        let [a, b] = [(a, &left), (b, &right)]
            .map(|(member, blob)| formats::open_member(member, blob, &place.member, self.terms.volatile));
        self.documents(place, &a?, &b?, Some((&left, &right)))
    }

    fn json_lines(&mut self, place: &Place, a: &Blob, b: &Blob) -> Reading<()> {
        let [mut left, mut right] = [a, b].map(|blob| json::lines(blob, self.terms.volatile));
        let mut volatile: [Packaging; 2] = Default::default();
        for line in 1.. {
            let place = Place { line: Some(line), ..place.clone() };
            let (a, b) = (left.next().transpose()?, right.next().transpose()?);
            self.either(&place, a.as_ref().map(|(node, _)| node), b.as_ref().map(|(node, _)| node))?;
            match (a, b) {
                (None, None) => break,
                (Some((_, a)), Some((_, b))) if volatile[0].fields == volatile[1].fields => volatile = [a, b],
                _ => {}
            }
        }
        self.packaging(place, &volatile[0], &volatile[1]);
        Ok(())
    }

    pub fn bytes(&mut self, place: &Place, a: &Blob, b: &Blob) -> Reading<()> {
        let Some(offset) = blob::first_difference(a, b)? else { return Ok(()) };
        let sample = |blob: &Blob| {
            Ok::<_, Fault>(format!(
                "\"{}\"",
                blob.slice(offset, blob.len() - offset)?.head(16)?.escape_ascii()
            ))
        };
        let lead = if a.len() == b.len() {
            String::new()
        } else {
            format!("{} and {}; ", a.len(), count(b.len(), "byte"))
        };
        self.found.add(
            place,
            place.at(format_args!("offset {offset}")).change(Kind::Bytes, &lead, &sample(a)?, &sample(b)?),
        );
        Ok(())
    }

    /// One difference for each field, however many members have it.
    fn packaging(&mut self, place: &Place, a: &Packaging, b: &Packaging) {
        for (field, values) in &a.fields {
            let others = b.fields.get(field);
            let mut changed = values
                .iter()
                .filter_map(|(subject, a)| Some((subject, a, others?.get(subject).filter(|&b| b != a)?)));
            let Some((subject, a, b)) = changed.next() else { continue };
            let lead = match (subject.as_str(), changed.count()) {
                ("", 0) => String::new(),
                (_, 0) => format!("of {subject}, "),
                ("", more) => format!("in {} places, first ", more + 1),
                (_, more) => format!("of {subject} and {more} more, first "),
            };
            self.found.add(place, place.at(field).change(Kind::Packaging, &lead, a, b));
        }
        let [in_left, in_right] = [a, b].map(|packaging| packaging.order.iter().collect::<HashSet<_>>());
        let left = a.order.iter().filter(|name| in_right.contains(name));
        if let Some((a, b)) =
            left.zip(b.order.iter().filter(|name| in_left.contains(name))).find(|(a, b)| a != b)
        {
            self.found.add(place, place.at("order").change(Kind::Packaging, "first out of turn: ", a, b));
        }
    }
}
