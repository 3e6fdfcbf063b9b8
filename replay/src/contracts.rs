//! Notices when a stage promises less of an output than it once did.

use ledger_schema::body::{ContractLoosened, Output};

/// Returns each output that has weaker terms in `now` than it had in `then`.
pub fn loosened(then: &[Output], now: &[Output]) -> Vec<ContractLoosened> {
    let mut loosened = Vec::new();
    for to in now {
        if let Some(from) = then.iter().find(|from| loosens(to, from)) {
            loosened.push(ContractLoosened::builder().from(from.clone()).to(to.clone()).build());
        }
    }
    loosened
}

/// Brings `strictest` up to date with a new run. For each output, it holds the terms from before they were first loosened.
pub(crate) fn keep_strictest(strictest: &mut Vec<Output>, now: &[Output]) {
    // Old terms are remembered only for as long as the present ones are weaker.
    strictest.retain(|old| now.iter().any(|output| loosens(output, old)));

    let mut not_loosened = now.to_vec();
    not_loosened.retain(|output| !strictest.iter().any(|old| loosens(output, old)));
    strictest.extend(not_loosened);
}

/// Whether `now` covers some of the same files as `then`, under weaker terms.
fn loosens(now: &Output, then: &Output) -> bool {
    // The paths need not be equal, or a user could hide a loosening by declaring a folder as its files, or the reverse.
    let share_files = now.path.contains(&then.path) || then.path.contains(&now.path);
    share_files && now.is_looser_than(then)
}

#[cfg(test)]
mod tests {
    use ledger_schema::body::{Contract, Tolerance};

    use crate::testing::{Log, finished, started};

    #[test]
    fn a_loosening_shows_until_it_is_taken_back_though_no_event_admits_it() {
        let mut log = Log::new();
        let mut run_under = |contract| {
            let mut start = started(&[], &["out"]);
            start.spec.outputs[0].compare = contract;
            log.witness("a", start).witness("a", finished(&[("out", "1")]));
            log.stages()[0].loosened().iter().map(|change| change.from.terms()).collect::<String>()
        };
        let within = |rtol, ulp| Contract::Tolerance(Tolerance::builder().rtol(rtol).ulp(ulp).build());
        assert_eq!(run_under(within(1e-6, 0)), "");
        assert_eq!(run_under(within(1e-7, 1)), "{ rtol = 1e-6 }");
        assert_eq!(run_under(Contract::Content), "");
        assert_eq!(run_under(within(1e-6, 0)), "content");
        assert_eq!(run_under(Contract::Observed), "content");
        assert_eq!(run_under(Contract::Bytes), "");
    }

    #[test]
    fn a_loosening_shows_when_the_output_is_declared_anew_inside_its_folder() {
        let mut start = started(&[], &["out/a"]);
        start.spec.outputs[0].compare = Contract::Observed;
        let mut log = Log::new();
        log.succeed("a", &[], &[("out", "1")]).witness("a", start).witness("a", finished(&[("out/a", "1")]));
        assert_eq!(log.stages()[0].loosened().len(), 1);
    }
}
