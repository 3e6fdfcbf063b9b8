//! Takes in entries that were signed elsewhere.

use std::collections::{HashMap, HashSet};

use ledger_schema::{Entry, PrivateKey};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use stagelog_replay::rules::Member;

use super::Locked;
use crate::error::{Error, Result};

/// Where the entries of a parcel stand in the log.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub indices: Vec<u64>,
    /// How many the log did not have before.
    pub appended: u64,
}

impl Locked<'_> {
    /// Admits each parcel whole or not at all. An entry that the log has keeps its index. When this returns, all
    /// that has a receipt is durable. After an error of its own, any of the parcels may be in the log.
    pub fn admit(&mut self, parcels: &[Vec<Entry>], keys: &[&PrivateKey]) -> Result<Vec<Result<Receipt>>> {
        let signers: HashSet<_> = parcels.iter().flatten().map(|entry| entry.event().keyid).collect();
        let members = signers.into_iter().map(|key| Ok((key, self.member(key)?)));
        let members: HashMap<_, _> = members.collect::<Result<_>>()?;
        let check = |entry: &Entry| check_signature(entry, members[&entry.event().keyid].as_ref());
        let signed: Vec<_> = parcels.par_iter().map(|parcel| parcel.par_iter().try_for_each(check)).collect();

        // Nearly always all are new and keep the rules, and then they share one sync.
        let sound = parcels.iter().zip(&signed).filter(|(_, signed)| signed.is_ok());
        let mut next = self.size();
        let are_in = self.offer(sound.flat_map(|(parcel, _)| parcel).cloned().collect(), keys)?.is_ok();
        let receipt = |(parcel, signed): (&Vec<Entry>, Result<()>)| match signed {
            Err(refusal) => Ok(Err(refusal)),
            Ok(()) if !are_in => self.admit_alone(parcel, keys),
            Ok(()) => {
                let appended = parcel.len() as u64;
                next += appended;
                Ok(Ok(Receipt { indices: (next - appended..next).collect(), appended }))
            }
        };
        parcels.iter().zip(signed).map(receipt).collect()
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
                .hint("it was changed; ask for the file again"))
        }
        None => Err(Error::damaged(format!(
            "an entry is signed by {:.16}, which this ledger has not admitted",
            entry.event().keyid
        ))
        .hint("an admin admits its signer with `stagelog key add KEY --role auditor`, or operator")),
    }
}
