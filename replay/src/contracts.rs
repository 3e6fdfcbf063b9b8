//! Notices when a stage promises less of an output than it once did.

use std::collections::BTreeMap;

use ledger_schema::body::{ContractLoosened, Output};

/// Returns each output that has weaker terms in `now` than it had in `then`.
pub fn loosened(then: &[Output], now: &[Output]) -> Vec<ContractLoosened> {
    let then = OutputsByPath::of(then);
    let mut loosened = Vec::new();
    for to in now {
        if let Some(from) = then.near(to).find(|from| loosens(to, from)) {
            loosened.push(ContractLoosened::builder().from(from.clone()).to(to.clone()).build());
        }
    }
    loosened
}

/// Brings `strictest` up to date with a new run. For each output, it holds the terms from before they were first loosened.
pub(crate) fn keep_strictest(strictest: &mut Vec<Output>, now: &[Output]) {
    // Old terms are remembered only for as long as the present ones are weaker.
    let present = OutputsByPath::of(now);
    strictest.retain(|old| present.near(old).any(|output| loosens(output, old)));

    let remembered = OutputsByPath::of(strictest);
    let mut not_loosened = now.to_vec();
    not_loosened.retain(|output| !remembered.near(output).any(|old| loosens(output, old)));
    strictest.extend(not_loosened);
}

/// A stage may have thousands of outputs, so they are not each held against all others.
struct OutputsByPath<'a> {
    outputs: &'a [Output],
    positions: BTreeMap<&'a str, Vec<usize>>,
}

impl<'a> OutputsByPath<'a> {
    fn of(outputs: &'a [Output]) -> Self {
        let mut positions = BTreeMap::<_, Vec<_>>::new();
        for (position, output) in outputs.iter().enumerate() {
            positions.entry(output.path.as_str()).or_default().push(position);
        }
        Self { outputs, positions }
    }

    /// Returns all that lie at, inside or around the path of `other`, in their order. A few more may be among them.
    fn near(&self, other: &Output) -> impl Iterator<Item = &'a Output> {
        let path = other.path.as_str();
        let inside = if path == "." || path == "/" { String::new() } else { format!("{path}/") };
        let mut found = Vec::new();
        for (inner, positions) in self.positions.range(inside.as_str()..) {
            if !inner.starts_with(&inside) {
                break;
            }
            found.extend(positions);
        }
        let folders_above = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        for around in folders_above.chain([path, ".", "/"]) {
            found.extend(self.positions.get(around).into_iter().flatten());
        }
        found.sort_unstable();
        let outputs = self.outputs;
        found.into_iter().map(move |position: usize| &outputs[position])
    }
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
