//! Rehashes the objects that events refer to.

use std::collections::{BTreeSet, HashMap};

use ledger_schema::{ObjectRef, StagePath};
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
        temporary_map::{TemporaryMap, TemporarySet},
    },
};

/// An object that is missing or damaged.
pub struct ObjectFault {
    pub object: ObjectRef,
    pub error: Error,
    /// What refers to the object, or to a folder that holds it.
    pub referrers: ObjectReferrers,
}

/// What some mentions say together.
#[derive(Default)]
pub struct ObjectReferrers {
    first_event: Option<u64>,
    users: BTreeSet<String>,
    /// Where the project had the object, or the folder that holds it.
    pub paths: BTreeSet<StagePath>,
}

impl ObjectReferrers {
    /// Takes the next mention. The oldest must come first.
    fn add(&mut self, mention: &Mention) {
        self.first_event.get_or_insert(mention.index);
        self.users.insert(mention.user());
        self.paths.extend(mention.path.clone());
    }

    fn merge(&mut self, other: &Self) {
        self.first_event = self.first_event.into_iter().chain(other.first_event).min();
        self.users.extend(other.users.iter().cloned());
        self.paths.extend(other.paths.iter().cloned());
    }
}

impl ObjectFault {
    /// Returns the error, with the stages and paths that it affects.
    pub fn explained(&self) -> Error {
        let users = self.referrers.users.iter().cloned().collect();
        let paths = self.referrers.paths.iter().map(StagePath::to_string).collect();
        VerifyError::ObjectNeeded { source: self.error.clone(), users, paths }.into()
    }
}

/// What has become of all objects that events refer to.
#[derive(Default)]
pub struct ObjectSurvey {
    /// The faults that nothing excuses, in the order of their digests.
    pub faults: Vec<ObjectFault>,
    sound: usize,
    /// How many are absent because `gc` dropped them.
    dropped: usize,
    /// How many are absent because an export need not hold them.
    left_out: usize,
}

/// The objects that some mentions refer to. Each has the index of the last event that does.
struct MentionedObjects {
    /// This has the files of the `whole_folders` too.
    all: TemporaryMap<ObjectRef, u64>,
    whole_folders: TemporaryMap<ObjectRef, u64>,
    /// Those of the `whole_folders` whose manifests could not be read, and whose files are therefore not in `all`.
    unlisted: TemporarySet<ObjectRef>,
}

impl MentionedObjects {
    fn gather(
        inventory: &Inventory,
        objects: &Objects,
        is_wanted: impl Fn(&Mention) -> bool,
    ) -> Result<Self> {
        let mut all = TemporaryMap::default();
        let mut whole_folders = TemporaryMap::default();
        for mention in inventory.mentions() {
            let mention = mention?;
            if !is_wanted(&mention) {
                continue;
            }
            all.insert(&mention.object, &mention.index)?;
            if mention.is_of_whole_folder() {
                whole_folders.insert(&mention.object, &mention.index)?;
            }
        }
        let mut unlisted = TemporarySet::default();
        for entry in whole_folders.iter() {
            let (folder, last_event) = entry?;
            let Ok(parts) = objects.parts(&folder) else {
                // What is wrong with the manifest is reported when it is rehashed.
                unlisted.add(&folder)?;
                continue;
            };
            for part in parts {
                all.raise(&part, last_event)?;
            }
        }
        Ok(Self { all, whole_folders, unlisted })
    }

    /// Fails if a sound object is a manifest that could not be read before, as after a passing fault of a disk or a
    /// network. No fault would then show that the files of its folder were left out.
    fn check_was_listed(&self, sound: &ObjectRef) -> Result<()> {
        if self.unlisted.contains(sound)? {
            return Err(VerifyError::UnsteadyManifest { digest: sound.digest }.into());
        }
        Ok(())
    }
}

/// Rehashes every object of a ledger's `inventory`. Each is read once, however many events and folders refer to it.
pub fn survey(inventory: &Inventory, objects: &Objects) -> Result<ObjectSurvey> {
    survey_with(inventory, objects, None)
}

/// Does what [`survey`] does for an export, which may lack the objects that no replay and no pin needs.
pub fn survey_of_export(inventory: &Inventory, objects: &Objects) -> Result<ObjectSurvey> {
    let for_replay = inventory.needed_for_replay()?;
    let is_needed =
        |mention: &Mention| for_replay.contains(mention) || inventory.pinned.contains(&mention.run);
    let needed = MentionedObjects::gather(inventory, objects, is_needed)?;
    survey_with(inventory, objects, Some(&needed))
}

/// With `needed`, every other object may be absent.
fn survey_with(
    inventory: &Inventory,
    objects: &Objects,
    needed: Option<&MentionedObjects>,
) -> Result<ObjectSurvey> {
    let mentioned = MentionedObjects::gather(inventory, objects, |_| true)?;
    let mut survey = ObjectSurvey::default();
    for page in mentioned.all.pages() {
        let page = page?;
        let results: Vec<_> = page.par_iter().map(|(object, _)| rehash(object, objects)).collect();
        for ((object, last_event), result) in page.into_iter().zip(results) {
            let Err(error) = result else {
                mentioned.check_was_listed(&object)?;
                if let Some(needed) = needed {
                    needed.check_was_listed(&object)?;
                }
                survey.sound += 1;
                continue;
            };
            // An object with wrong bytes is never excused.
            let is_absent = error.kind() == ErrorKind::Unavailable;
            if is_absent && inventory.was_dropped_since(&object.digest, last_event)? {
                survey.dropped += 1;
            } else if is_absent
                && let Some(needed) = needed
                && !needed.all.contains(&object)?
            {
                survey.left_out += 1;
            } else {
                let error = match error.fact() {
                    // A later run has stored the object again, so that `gc` is not why it is gone.
                    Some(&ObjectError::Dropped { digest, .. }) => ObjectError::Missing { digest }.into(),
                    _ => error,
                };
                survey.faults.push(ObjectFault { object, error, referrers: ObjectReferrers::default() });
            }
        }
    }
    if !survey.faults.is_empty() {
        note_referrers(&mut survey.faults, &mentioned, inventory, objects)?;
    }
    Ok(survey)
}

/// Notes in each fault what refers to its object.
fn note_referrers(
    faults: &mut [ObjectFault],
    mentioned: &MentionedObjects,
    inventory: &Inventory,
    objects: &Objects,
) -> Result<()> {
    let mut of_object: HashMap<ObjectRef, &mut ObjectReferrers> =
        faults.iter_mut().map(|fault| (fault.object, &mut fault.referrers)).collect();

    // A folder may have very many files and very many mentions, so its mentions are summed up first.
    let mut of_faulty_folder = HashMap::new();
    for folder in mentioned.whole_folders.keys() {
        let folder = folder?;
        if objects.parts(&folder).unwrap_or_default().iter().any(|part| of_object.contains_key(part)) {
            of_faulty_folder.insert(folder, ObjectReferrers::default());
        }
    }
    for mention in inventory.mentions() {
        let mention = mention?;
        if let Some(referrers) = of_object.get_mut(&mention.object) {
            referrers.add(&mention);
        }
        if mention.whole
            && let Some(referrers) = of_faulty_folder.get_mut(&mention.object)
        {
            referrers.add(&mention);
        }
    }
    for (folder, of_folder) in &of_faulty_folder {
        for part in objects.parts(folder).unwrap_or_default() {
            if let Some(referrers) = of_object.get_mut(&part) {
                referrers.merge(of_folder);
            }
        }
    }
    Ok(())
}

fn rehash(object: &ObjectRef, objects: &Objects) -> Result<()> {
    // A manifest must also be well-formed.
    objects.parts(object)?;
    objects.audit(object)
}

/// Notes in `audit` what a survey has found. With no survey, the objects were not asked for.
pub fn report(survey: Option<ObjectSurvey>, audit: &mut Audit) {
    let Some(survey) = survey else {
        audit.unchecked.push("the stored objects; pass --objects to rehash them".into());
        return;
    };
    for fault in &survey.faults {
        audit.problem(fault.referrers.first_event, fault.explained());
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
pub fn is_repairable(error: &Error) -> bool {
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
