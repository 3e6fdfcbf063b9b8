//! Rehashes the objects that events refer to.

use std::collections::{BTreeSet, HashMap};

use ledger_schema::ObjectRef;
use rayon::prelude::*;

use super::Audit;
use crate::{
    base::{
        error::{Error, Exit},
        text::{count, some_of},
    },
    store::{
        ledger::inventory::{Inventory, Mention},
        objects::Objects,
    },
};

/// An object that is missing or damaged.
pub struct Fault<'a> {
    pub object: ObjectRef,
    pub error: Error,
    /// Of it, or of a folder that holds it. The oldest comes first.
    pub mentions: Vec<&'a Mention>,
}

pub struct Survey<'a> {
    pub faults: Vec<Fault<'a>>,
    sound: usize,
    dropped: usize,
    left_out: usize,
}

/// Each object is read once, however many folders hold it.
pub fn survey<'a>(inventory: &'a Inventory, objects: &Objects) -> Survey<'a> {
    let mut references = HashMap::<_, Vec<_>>::new();
    for mention in &inventory.mentions {
        references.entry((mention.object, mention.whole)).or_default().push(mention);
    }
    let mut holders = HashMap::<_, Vec<_>>::new();
    for (&(object, whole), mentions) in &references {
        let parts = whole.then(|| objects.parts(&object).ok()).flatten().unwrap_or(vec![object]);
        parts.into_iter().for_each(|part| holders.entry(part).or_default().push(mentions));
    }
    let check = |(&object, holders): (&ObjectRef, &Vec<&Vec<&'a Mention>>)| {
        let error = objects.parts(&object).and_then(|_| objects.audit(&object)).err()?;
        let mut mentions: Vec<_> = holders.iter().copied().flatten().copied().collect();
        mentions.sort_by_key(|mention| mention.index);
        Some(Fault { object, error, mentions })
    };
    let is_dropped = |Fault { object, error, mentions }: &Fault<'_>| {
        error.exit == Exit::Unavailable
            && mentions.iter().all(|mention| inventory.was_dropped_since(&object.digest, mention.index))
    };
    let (dropped, mut faults): (Vec<_>, Vec<_>) = holders.par_iter().filter_map(check).partition(is_dropped);
    faults.sort_by_key(|fault| fault.object.digest);
    Survey {
        sound: holders.len() - dropped.len() - faults.len(),
        dropped: dropped.len(),
        left_out: 0,
        faults,
    }
}

impl Fault<'_> {
    /// The error, with the stages that it affects.
    pub fn explained(&self) -> Error {
        let users: BTreeSet<_> = self.mentions.iter().map(|mention| mention.user()).collect();
        let message = format!("{}; it is needed by {}", self.error, some_of(&Vec::from_iter(users), 10));
        Error { message, ..self.error.clone() }
    }
}

impl Survey<'_> {
    /// An export need hold only the objects that a replay needs.
    pub fn excuse_absence(&mut self, is_needed: impl Fn(&Mention) -> bool) {
        let is_excused = |fault: &mut Fault<'_>| {
            fault.error.exit == Exit::Unavailable && !fault.mentions.iter().any(|mention| is_needed(mention))
        };
        self.left_out += self.faults.extract_if(.., is_excused).count();
    }
}

/// With no survey, the objects were not asked for.
pub fn report(survey: Option<Survey<'_>>, audit: &mut Audit) {
    let Some(survey) = survey else {
        return audit.unchecked.push("the stored objects; pass --objects to rehash them".into());
    };
    survey.faults.iter().for_each(|fault| audit.problem(Some(fault.mentions[0].index), fault.explained()));
    audit.checked.push(format!("the digests of {}", count(survey.sound, "stored object")));
    for (number, fate) in [
        (survey.dropped, "that `gc` dropped"),
        (survey.left_out, "of older runs, which the export leaves out"),
    ] {
        audit.unchecked.extend((number > 0).then(|| format!("{} {fate}", count(number, "object"))));
    }
}
