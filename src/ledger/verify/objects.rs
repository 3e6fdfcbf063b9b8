//! Rehashes the objects that events refer to.

use std::collections::{BTreeSet, HashMap};

use ledger_schema::{Artifact, Body, ObjectRef, ObjectType, RunId, StageName};
use rayon::prelude::*;
use stagelog_replay::Logged;

use super::Audit;
use crate::{
    objects::Objects,
    terminal::{count, some_of},
};

#[derive(Default)]
pub struct References {
    users: HashMap<Reference, Users>,
    /// The running stages that keep no copies.
    unstored: BTreeSet<(RunId, Option<StageName>)>,
}

#[derive(PartialEq, Eq, Hash)]
struct Reference {
    object: ObjectRef,
    /// False for a folder of which only the manifest is stored.
    whole: bool,
}

struct Users {
    first_index: u64,
    /// Stages, and events that belong to none.
    stages: BTreeSet<String>,
}

impl References {
    pub fn note(&mut self, logged: &Logged) {
        let (stage, Some(body)) = (&logged.event().stage, logged.witnessed()) else { return };
        let key = (logged.event().run, stage.clone());
        let (artifacts, whole): (&[Artifact], bool) = match body {
            Body::StageStarted(started) => {
                self.unstored.extend(started.spec.no_store.then_some(key));
                (&started.inputs, !started.spec.no_store)
            }
            Body::StageFinished(finished) => (&finished.outputs, !self.unstored.remove(&key)),
            _ => (&[], true),
        };
        let stored = artifacts
            .iter()
            .map(Artifact::object)
            .filter(|object| whole || object.r#type == ObjectType::Tree);
        let logs = body.attachments().into_iter();
        for reference in stored
            .map(|object| Reference { object, whole })
            .chain(logs.map(|object| Reference { object, whole: true }))
        {
            let users = Users { first_index: logged.index(), stages: BTreeSet::new() };
            self.users.entry(reference).or_insert(users).stages.insert(
                stage.as_ref().map_or_else(|| format!("event {}", logged.index()), StageName::to_string),
            );
        }
    }

    pub fn check(self, objects: &Objects, audit: &mut Audit) {
        let check = |(reference, users): (&Reference, &Users)| {
            let checked = if reference.whole {
                objects.check(&reference.object)
            } else {
                objects.manifest(&reference.object).map(drop)
            };
            let mut error = checked.err()?;
            error.message += &format!("; it is needed by {}", some_of(&Vec::from_iter(&users.stages), 10));
            Some((users.first_index, error))
        };
        let mut faults: Vec<_> = self.users.par_iter().filter_map(check).collect();
        faults.sort_by(|a, b| a.1.message.cmp(&b.1.message));
        faults.into_iter().for_each(|(index, error)| audit.problem(Some(index), error));
        audit.checked.push(format!(
            "the digests of {}, and of the files in those that are folders",
            count(self.users.len(), "stored object")
        ));
    }
}
