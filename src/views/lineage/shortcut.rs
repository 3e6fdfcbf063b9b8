//! Answers the usual question of `why` from the runs behind the subject alone: where did this output come from?

use ledger_schema::StagePath;
use stagelog_replay::lineage::Lineage;

use super::LineageSubject;
use crate::{
    audit::ancestry,
    base::{error::Result, hashing},
    store::ledger::Ledger,
    views::present::{Presence, PresentFiles},
};

/// Returns the subject at `name` with the runs behind it, if it is there just as the last run that wrote those bytes
/// left it, beside that run's other products. Any other case takes a search of all runs.
pub fn output_as_written(
    ledger: &Ledger,
    present: &PresentFiles<'_>,
    name: &StagePath,
) -> Result<Option<(Lineage, LineageSubject)>> {
    let place = present.workspace().locate(name);
    if !place.exists() {
        return Ok(None);
    }
    let file_digest = if place.is_file() { Some(hashing::hash_file(&place)?.digest) } else { None };
    let Some(lineage) = ancestry::of_output(ledger, name, file_digest)? else { return Ok(None) };

    let digest = match file_digest {
        Some(digest) => digest,
        None => {
            let steps = lineage.steps().iter().rev();
            let mut outputs =
                steps.flat_map(|step| step.run.finished.outputs.iter().map(move |output| (step, output)));
            match outputs.find(|(_, output)| output.path == *name) {
                Some((step, output)) if present.presence(&step.run, output)? == Presence::Same => {
                    output.digest
                }
                Some(_) | None => return Ok(None),
            }
        }
    };
    let Some(writer) = lineage.writers_at(name.as_str(), digest).pop() else { return Ok(None) };
    let step = &lineage.steps()[writer.step];
    let output = &step.run.finished.outputs[writer.output];
    if present.links_elsewhere(output) || !present.products(step)?.changed.is_empty() {
        return Ok(None);
    }
    let subject =
        LineageSubject { path: name.to_string(), digest, is_recorded: true, is_there: true, writer: None };
    Ok(Some((lineage, subject)))
}
