//! Takes in entries that were signed elsewhere.

use std::collections::{HashMap, HashSet};

use ledger_schema::{Entry, KeyId, PrivateKey};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use stagelog_replay::rules::Member;

use super::Locked;
use crate::base::error::{Error, Result};

/// Where the entries of a parcel stand in the log.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub indices: Vec<u64>,
    /// How many the log did not have before.
    pub appended: u64,
}

/// Parcels, with the members whose keys they name. Checking them needs no ledger, so it can overlap a commit.
pub struct Unchecked {
    parcels: Vec<Vec<Entry>>,
    members: HashMap<KeyId, Option<Member>>,
}

/// Parcels whose signatures hold, or why they do not. Whether a signer still has standing is for the rules.
#[derive(Default)]
pub struct Checked(Vec<Result<Vec<Entry>>>);

impl Unchecked {
    pub fn check(self) -> Checked {
        let check = |entry: &Entry| check_signature(entry, self.members[&entry.event().keyid].as_ref());
        let check_all = |parcel: Vec<Entry>| parcel.par_iter().try_for_each(check).map(|()| parcel);
        Checked(self.parcels.into_par_iter().map(check_all).collect())
    }
}

impl Locked<'_> {
    pub fn with_signers(&self, parcels: Vec<Vec<Entry>>) -> Result<Unchecked> {
        let signers: HashSet<_> = parcels.iter().flatten().map(|entry| entry.event().keyid).collect();
        let members = signers.into_iter().map(|key| Ok((key, self.member(key)?)));
        Ok(Unchecked { members: members.collect::<Result<_>>()?, parcels })
    }

    /// Admits each parcel whole or not at all. An entry that the log has keeps its index. When this returns, all
    /// that has a receipt is durable. After an error of its own, any of the parcels may be in the log.
    pub fn admit(&mut self, Checked(parcels): Checked, keys: &[&PrivateKey]) -> Result<Vec<Result<Receipt>>> {
        // Nearly always all are new and keep the rules, and then they share one sync.
        let mut next = self.size();
        let are_in = self.offer(parcels.iter().flatten().flatten().cloned().collect(), keys)?.is_ok();
        let receipt = |parcel: Result<Vec<Entry>>| match parcel {
            Err(refusal) => Ok(Err(refusal)),
            Ok(parcel) if !are_in => self.admit_alone(&parcel, keys),
            Ok(parcel) => {
                let appended = parcel.len() as u64;
                next += appended;
                Ok(Ok(Receipt { indices: (next - appended..next).collect(), appended }))
            }
        };
        parcels.into_iter().map(receipt).collect()
    }

    fn admit_alone(&mut self, parcel: &[Entry], keys: &[&PrivateKey]) -> Result<Result<Receipt>> {
        let (mut known, mut new) =
            (self.leaves_of(parcel.iter().map(|entry| entry.event().run).collect())?, Vec::new());
        let place = |entry: &Entry| {
            *known.entry(entry.leaf()).or_insert_with(|| {
                new.push(entry.clone());
                self.size() + new.len() as u64 - 1
            })
        };
        let receipt = Receipt { indices: parcel.iter().map(place).collect(), appended: new.len() as u64 };
        Ok(self.offer(new, keys)?.map(|()| receipt))
    }
}

fn check_signature(entry: &Entry, signer: Option<&Member>) -> Result<()> {
    match signer {
        Some(signer) if entry.is_strictly_signed_by(&signer.key) => Ok(()),
        Some(signer) => {
            Err(Error::damaged(format!("an entry does not match the signature of {}", signer.name))
                .old_hint("it was changed; ask for the file again"))
        }
        None => Err(Error::damaged(format!(
            "an entry is signed by {:.16}, which this ledger has not admitted",
            entry.event().keyid
        ))
        .old_hint("an admin admits its signer with `stagelog key add KEY --role auditor`, or operator")),
    }
}
