//! Rehashes the objects that events refer to.

use std::collections::{BTreeSet, HashMap};

use ledger_schema::ObjectRef;
use rayon::prelude::*;

use super::{Audit, error::VerifyError};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        text::count,
    },
    store::{
        ledger::inventory::{Inventory, Mention},
        objects::{ObjectError, Objects},
    },
};

/// An object that is missing or damaged.
pub struct ObjectFault<'a> {
    pub object: ObjectRef,
    pub error: Error,
    /// The references to the object, or to a folder that holds it. The oldest comes first.
    pub mentions: Vec<&'a Mention>,
}

impl ObjectFault<'_> {
    /// Returns the error, with the stages that it affects.
    pub fn explained(&self) -> Error {
        let users: BTreeSet<_> = self.mentions.iter().map(|mention| mention.user()).collect();
        VerifyError::ObjectNeeded { source: self.error.clone(), users: users.into_iter().collect() }.into()
    }

    /// Returns whether the object could not be had, for whatever reason. One with wrong bytes is never excused.
    fn is_absence(&self) -> bool {
        self.error.kind() == ErrorKind::Unavailable
    }

    /// Returns whether `gc` dropped the object after the last event that refers to it.
    fn was_dropped(&self, inventory: &Inventory) -> bool {
        let digest = &self.object.digest;
        self.is_absence()
            && self.mentions.iter().all(|mention| inventory.was_dropped_since(digest, mention.index))
    }
}

/// What has become of all objects that events refer to.
pub struct ObjectSurvey<'a> {
    /// The faults that nothing excuses, in the order of their digests.
    pub faults: Vec<ObjectFault<'a>>,
    sound: usize,
    /// How many are absent because `gc` dropped them.
    dropped: usize,
    /// How many are absent because an export need not hold them.
    left_out: usize,
}

impl ObjectSurvey<'_> {
    /// Excuses each absent object that no mention needs. An export has to hold only the objects that a replay needs.
    pub fn excuse_absence(&mut self, is_needed: impl Fn(&Mention) -> bool) {
        let before = self.faults.len();
        self.faults
            .retain(|fault| !fault.is_absence() || fault.mentions.iter().any(|mention| is_needed(mention)));
        self.left_out += before - self.faults.len();
    }
}

/// What a mention refers to: an object, either with the files that it lists or without them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MentionTarget {
    object: ObjectRef,
    whole: bool,
}

/// Rehashes every object of `inventory`. Each is read once, however many events and folders refer to it.
pub fn survey<'a>(inventory: &'a Inventory, objects: &Objects) -> ObjectSurvey<'a> {
    let mut mentions_of: HashMap<MentionTarget, Vec<&Mention>> = HashMap::new();
    for mention in &inventory.mentions {
        let target = MentionTarget { object: mention.object, whole: mention.whole };
        mentions_of.entry(target).or_default().push(mention);
    }
    // The files of a folder share its list of mentions, because there may be very many of both.
    let mut lists_of: HashMap<ObjectRef, Vec<&[&Mention]>> = HashMap::new();
    for (&target, mentions) in &mentions_of {
        for part in stored_parts(target, objects) {
            lists_of.entry(part).or_default().push(mentions);
        }
    }

    let faults = lists_of.par_iter().filter_map(|(&object, lists)| {
        let error = rehash(&object, objects).err()?;
        let mut mentions = lists.concat();
        mentions.sort_by_key(|mention| mention.index);
        Some(ObjectFault { object, error, mentions })
    });
    let (dropped, mut faults): (Vec<_>, Vec<_>) = faults.partition(|fault| fault.was_dropped(inventory));
    faults.sort_by_key(|fault| fault.object.digest);
    let sound = lists_of.len() - dropped.len() - faults.len();
    ObjectSurvey { faults, sound, dropped: dropped.len(), left_out: 0 }
}

/// Returns the objects that must be stored for `target`. A manifest that cannot be read stands for itself alone, and
/// is reported when it is rehashed.
fn stored_parts(target: MentionTarget, objects: &Objects) -> Vec<ObjectRef> {
    if target.whole
        && let Ok(parts) = objects.parts(&target.object)
    {
        return parts;
    }
    vec![target.object]
}

fn rehash(object: &ObjectRef, objects: &Objects) -> Result<()> {
    // A manifest must also be well-formed.
    objects.parts(object)?;
    objects.audit(object)
}

/// Notes in `audit` what a survey has found. With no survey, the objects were not asked for.
pub fn report(survey: Option<ObjectSurvey<'_>>, audit: &mut Audit) {
    let Some(survey) = survey else {
        audit.unchecked.push("the stored objects; pass --objects to rehash them".into());
        return;
    };
    for fault in &survey.faults {
        audit.problem(Some(fault.mentions[0].index), fault.explained());
    }
    audit.checked.push(format!("the digests of {}", count(survey.sound, "stored object")));
    if survey.dropped > 0 {
        audit.unchecked.push(format!("{} that `gc` dropped", count(survey.dropped, "object")));
    }
    if survey.left_out > 0 {
        audit
            .unchecked
            .push(format!("{} of older runs, which the export leaves out", count(survey.left_out, "object")));
    }
}

/// Returns whether `error` is that of a lost or damaged object, which the ledger's owner may be able to put back.
pub(super) fn is_repairable(error: &Error) -> bool {
    matches!(
        error.fact(),
        Some(
            ObjectError::Missing { .. }
                | ObjectError::Damaged { .. }
                | ObjectError::PieceMissing { .. }
                | ObjectError::DamagedInBucket { .. }
        )
    )
}
