//! Takes in entries that were signed elsewhere. They come in parcels, each of which is admitted whole or not at all.
//!
//! There are three steps, so that a server can check the signatures of one group while it commits another:
//! [`Locked::with_signers`] looks up the keys, [`Unchecked::check`] checks the signatures, and [`Locked::admit`]
//! applies the rules and appends.

use std::collections::{HashMap, hash_map};

use ledger_schema::{Entry, KeyId, PrivateKey};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use stagelog_replay::rules::Member;

use super::{Locked, commit::OfferOutcome, error::AdmissionError};
use crate::base::error::Result;

#[cfg(test)]
mod tests;

/// Where the entries of a parcel stand in the log.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub indices: Vec<u64>,
    /// How many of the entries the log did not have before.
    pub appended: u64,
}

/// Parcels, with the members whose keys they name. Checking them needs no ledger, so it can overlap a commit.
pub struct Unchecked {
    parcels: Vec<Vec<Entry>>,
    /// Every key that the parcels name. One that the ledger has never admitted has no member.
    signers: HashMap<KeyId, Option<Member>>,
}

/// Each parcel whose signatures hold, or why they do not. Whether a signer still has standing is for the rules.
#[derive(Default)]
pub struct Checked(Vec<Result<Vec<Entry>>>);

impl Unchecked {
    /// Checks every signature, on all cores.
    pub fn check(self) -> Checked {
        let parcels = self.parcels.into_par_iter().map(|parcel| check_parcel(parcel, &self.signers));
        Checked(parcels.collect())
    }
}

fn check_parcel(parcel: Vec<Entry>, signers: &HashMap<KeyId, Option<Member>>) -> Result<Vec<Entry>> {
    parcel.par_iter().try_for_each(|entry| check_signature(entry, signers[&entry.event().keyid].as_ref()))?;
    Ok(parcel)
}

fn check_signature(entry: &Entry, signer: Option<&Member>) -> Result<()> {
    let Some(signer) = signer else {
        return Err(AdmissionError::UnknownSigner { key: entry.event().keyid }.into());
    };
    if !entry.is_strictly_signed_by(&signer.key) {
        return Err(AdmissionError::BadSignature { signer: signer.name.clone() }.into());
    }
    Ok(())
}

impl Locked<'_> {
    /// Looks up the member behind each key that the parcels name.
    pub fn with_signers(&self, parcels: Vec<Vec<Entry>>) -> Result<Unchecked> {
        let mut signers = HashMap::new();
        for entry in parcels.iter().flatten() {
            let key = entry.event().keyid;
            if let hash_map::Entry::Vacant(unknown) = signers.entry(key) {
                unknown.insert(self.member(key)?);
            }
        }
        Ok(Unchecked { parcels, signers })
    }

    /// Admits each parcel whole or not at all, and returns a receipt or a refusal for each. An entry that the log
    /// has keeps its index.
    ///
    /// When this returns, all that has a receipt is durable. If it fails as a whole, any of the parcels may be in
    /// the log.
    pub fn admit(&mut self, Checked(parcels): Checked, keys: &[&PrivateKey]) -> Result<Vec<Result<Receipt>>> {
        // Nearly always all entries are new and keep the rules, and then they can share one sync.
        let first = self.size();
        let well_signed = parcels.iter().filter_map(|parcel| parcel.as_ref().ok());
        let all_entries = well_signed.flatten().cloned().collect();
        if let OfferOutcome::Appended = self.offer(all_entries, keys)? {
            return Ok(consecutive_receipts(parcels, first));
        }

        // Some entry is a repeat or breaks a rule. That must not keep the other parcels out.
        let mut receipts = Vec::with_capacity(parcels.len());
        for parcel in parcels {
            receipts.push(match parcel {
                Ok(entries) => self.admit_alone(&entries, keys)?,
                Err(refusal) => Err(refusal),
            });
        }
        Ok(receipts)
    }

    /// Appends those entries of one parcel that the log lacks. The inner error is the ledger's refusal.
    fn admit_alone(&mut self, parcel: &[Entry], keys: &[&PrivateKey]) -> Result<Result<Receipt>> {
        let runs = parcel.iter().map(|entry| entry.event().run).collect();
        let mut index_of_leaf = self.leaves_of(runs)?;
        let mut new_entries = Vec::new();
        let mut indices = Vec::with_capacity(parcel.len());
        for entry in parcel {
            let index = match index_of_leaf.entry(entry.leaf()) {
                hash_map::Entry::Occupied(known) => *known.get(),
                hash_map::Entry::Vacant(unknown) => {
                    let next_index = self.size() + new_entries.len() as u64;
                    new_entries.push(entry.clone());
                    // The parcel may repeat this entry, and the repeat then gets the same index.
                    *unknown.insert(next_index)
                }
            };
            indices.push(index);
        }
        let receipt = Receipt { indices, appended: new_entries.len() as u64 };
        match self.offer(new_entries, keys)? {
            OfferOutcome::Appended => Ok(Ok(receipt)),
            OfferOutcome::Refused(refusal) => Ok(Err(refusal)),
        }
    }
}

/// Returns the receipts for parcels whose entries were all appended, in order, from the index `first` on.
fn consecutive_receipts(parcels: Vec<Result<Vec<Entry>>>, first: u64) -> Vec<Result<Receipt>> {
    let mut receipts = Vec::with_capacity(parcels.len());
    let mut next = first;
    for parcel in parcels {
        match parcel {
            Ok(entries) => {
                let appended = entries.len() as u64;
                receipts.push(Ok(Receipt { indices: (next..next + appended).collect(), appended }));
                next += appended;
            }
            Err(refusal) => receipts.push(Err(refusal)),
        }
    }
    receipts
}
