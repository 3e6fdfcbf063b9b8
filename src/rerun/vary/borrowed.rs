//! Finds which of the things that a rerun borrowed change its outputs.
//!
//! The control is sealed in, and is lent all that the rerun borrowed. An experiment withholds some of that. No
//! borrowed file is read, copied or changed for this.

use std::path::Path;

use ledger_schema::body::Borrowed;

use super::{
    FoundCause, Variation,
    bisection::smallest_sufficient,
    control::{ControlGroup, FactorFinding},
    lab::Lab,
    round::HIDDEN_BY_NOISE,
};
use crate::{
    base::error::Result,
    rerun::{
        isolation::{self, Loan},
        trial::Conditions,
    },
    stage::outside,
    store::objects::Secrets,
};

const CAUSE: &str = "borrowed";
/// Each cause takes a dozen reruns, and all have the same cure, so the search ends after this many.
const MOST_CAUSES: usize = 3;

/// Things that can only be withheld together: one file, or all that is reached over the network.
type Suspect<'a> = &'a [Borrowed];

/// Adds to `found` what the `borrowed` things have to do with the outputs.
pub fn seek(lab: &Lab<'_>, borrowed: &[Borrowed], found: &mut Variation) -> Result<()> {
    if borrowed.is_empty() || !lab.trials.replayer.runs_command_on_host(lab.trials.run) {
        return Ok(());
    }
    if isolation::check_can_seal().is_err() {
        found.skip(CAUSE, "this host cannot seal a command");
        return Ok(());
    }
    let lending_all = withholding(borrowed, &[]);
    let reference = lab.sample(&lending_all)?;
    if reference.has_failed() {
        found.leave_open(CAUSE, "it fails under a seal, even if it may read all that it borrowed");
        return Ok(());
    }
    let mut control = ControlGroup::around(lab, lending_all, reference)?;

    let (files, addresses): (Vec<_>, Vec<_>) = borrowed.iter().cloned().partition(has_path);
    let mut suspects: Vec<Suspect<'_>> = files.chunks(1).collect();
    if !addresses.is_empty() {
        suspects.push(&addresses);
    }
    for round in 0..MOST_CAUSES {
        let mut has_effect = |withheld: &[Suspect<'_>]| {
            let sample = lab.sample(&withholding(borrowed, &withheld.concat()))?;
            Ok(!control.effect_of(&sample)?.is_empty())
        };
        if suspects.is_empty() || !has_effect(&suspects)? {
            if round == 0 {
                clear(&control, found);
            }
            break;
        }
        let culprits = smallest_sufficient(&[], &suspects, &mut has_effect)?;
        confirm(&mut control, borrowed, &culprits.concat(), found)?;
        suspects.retain(|suspect| !culprits.contains(suspect));
    }
    Ok(())
}

/// Says whether a thing is reached through the file system, as a file and most Unix sockets are.
fn has_path(thing: &Borrowed) -> bool {
    Path::new(&thing.name).is_absolute()
}

/// Returns the conditions under which a command has all that it `borrowed`, apart from the `withheld` things.
fn withholding(borrowed: &[Borrowed], withheld: &[Borrowed]) -> Conditions {
    let mut loan = Loan::default();
    for thing in borrowed.iter().filter(|thing| !withheld.contains(thing)) {
        if has_path(thing) {
            loan.files.push(thing.name.clone().into());
        } else {
            loan.network = true;
        }
    }
    Conditions { loan: Some(loan), ..Conditions::default() }
}

/// Notes that withholding everything showed no effect.
fn clear(control: &ControlGroup<'_>, found: &mut Variation) {
    if control.background().verdict(control.lab.outputs()).passes() {
        found.no_effect.push(CAUSE.to_owned());
    } else {
        found.leave_open(CAUSE, HIDDEN_BY_NOISE);
    }
}

/// Tests the `culprits` against the control, and blames them if they pass.
fn confirm(
    control: &mut ControlGroup<'_>,
    borrowed: &[Borrowed],
    culprits: &[Borrowed],
    found: &mut Variation,
) -> Result<()> {
    let lab = control.lab;
    let treated = withholding(borrowed, culprits);
    let first = lab.sample(&treated)?;

    // The names will be signed.
    let secrets = Secrets::from_environment(&lab.trials.run.spec().secrets, None)?;
    let mut culprits = culprits.to_vec();
    for culprit in &mut culprits {
        culprit.name = secrets.masked(&culprit.name);
    }
    let things = outside::describe(&culprits);

    let FactorFinding::Confirmed(confirmed) = control.examine(&treated, &first)? else {
        found
            .leave_open(CAUSE, &format!("{things} seemed to matter, but that could not be told from chance"));
        return Ok(());
    };
    let mut cause = FoundCause::of_effect(lab, CAUSE, &format!("without {things}"), &confirmed.effect)?;
    if lab.is_as_recorded(&first) && !lab.is_as_recorded(&control.reference) {
        cause.sensitivity.evidence += ", and is then as recorded";
    }
    cause.sensitivity.name = Some(culprits[0].name.clone());
    cause.sensitivity.pin = Some(outside::declarations(&culprits).join("; "));
    cause.confirming_reruns = Some(confirmed.reruns);
    found.causes.push(cause);
    Ok(())
}
