//! Makes a working ledger of an export.

use std::{collections::HashSet, path::Path};

use rayon::prelude::*;

use super::{Export, tiles::Tiles};
use crate::{
    audit::verify::Checks,
    base::error::{Error, Exit, Result},
    store::{
        ledger::{Inventory, Ledger, damage},
        objects::Objects,
    },
};

pub struct Imported {
    pub events: u64,
    pub objects: usize,
    /// Those that events refer to, and the export lacks.
    pub absent: usize,
}

impl Export {
    /// Nothing is written unless the export passes `checks`.
    pub fn import(&self, folder: &Path, checks: &Checks) -> Result<Imported> {
        let taken = || {
            Error::bad_input(format!("there is a ledger at {} already", folder.display()))
                .old_hint("name a new place with --ledger")
        };
        if Ledger::exists(folder) {
            return Err(taken());
        }
        let mut inventory = Inventory::default();
        let audit = self.verify(checks, |logged| {
            inventory.note(logged);
            Ok(())
        })?;
        let (_, claim) = audit.into_parts()?;

        let mut wanted = HashSet::new();
        for (object, whole) in
            inventory.mentions.iter().map(|mention| (mention.object, mention.whole)).collect::<HashSet<_>>()
        {
            match whole.then(|| self.objects.parts(&object)) {
                Some(Err(error)) if error.exit == Exit::Damaged => return Err(error),
                parts => wanted.extend(parts.and_then(Result::ok).unwrap_or(vec![object])),
            }
        }
        let is_there = wanted.par_iter().map(|object| Ok(self.objects.is_present(object)?.then_some(object)));
        let present: Vec<_> = is_there.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        present.par_iter().try_for_each(|object| self.objects.check(object))?;
        let fill = |store: &Objects| {
            let batch = store.batch();
            present
                .par_iter()
                .try_for_each(|object| batch.put_from(&self.objects, object))
                .and_then(|()| batch.commit())
        };

        // The server could answer otherwise the second time.
        let lines = damage::giving(
            claim.head,
            Tiles::of(&self.site, claim.head).lines(0).map(|line| Ok(line?.bytes)),
        );
        if !Ledger::assemble(folder, lines, &claim.note, fill)? {
            return Err(taken());
        }
        Ok(Imported { events: claim.head.size, objects: present.len(), absent: wanted.len() - present.len() })
    }
}
