//! Notices when a stage promises less of an output than it once did.

use ledger_schema::body::{ContractLoosened, Output};

/// The outputs that have weaker terms in `now` than in `then`.
pub fn loosened(then: &[Output], now: &[Output]) -> Vec<ContractLoosened> {
    let change = |to: &Output| {
        let from = then.iter().find(|from| loosens(to, from))?;
        Some(ContractLoosened::builder().from(from.clone()).to(to.clone()).build())
    };
    now.iter().filter_map(change).collect()
}

/// Keeps, of each output, the terms from before it was first loosened.
pub(crate) fn keep_strictest(strictest: &mut Vec<Output>, now: &[Output]) {
    strictest.retain(|old| now.iter().any(|output| loosens(output, old)));
    let unchanged = now.iter().filter(|output| !strictest.iter().any(|old| loosens(output, old)));
    let unchanged: Vec<_> = unchanged.cloned().collect();
    strictest.extend(unchanged);
}

/// An output may be declared anew as its folder, or as some of its files.
fn loosens(now: &Output, then: &Output) -> bool {
    (now.path.contains(&then.path) || then.path.contains(&now.path)) && now.is_looser_than(then)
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
