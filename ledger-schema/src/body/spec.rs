//! What a stage is asked to do, signed before it runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ExactArithmetic, Parameter, StageRule, StepWatch, Verdict};
use crate::{StageName, StagePath, text::is_default};

record! {
    /// A stage's identity. Together with the content of its inputs, it should decide the outputs.
    Spec {
        /// `command`, or the name of a built-in stage.
        pub kind: String,
        /// The kind's own settings, with their defaults filled in.
        pub params: serde_json::Map<String, serde_json::Value>,
        /// The folder in which the stage runs, and from which paths in `params` start.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub folder: StagePath,
        /// What it reads.
        #[builder(default)]
        pub inputs: Vec<StagePath>,
        /// What it writes.
        #[builder(default)]
        pub outputs: Vec<Output>,
        /// Glob patterns for what does not count as part of a declared folder.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub exclude: Vec<String>,
        /// More such patterns, for single inputs and outputs.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub path_excludes: BTreeMap<StagePath, Vec<String>>,
        /// Nor does what an input folder's own `.dockerignore` lists, except that file and `Dockerfile`.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub dockerignore: bool,
        /// The environment variables that it depends on. `null` is one that was not set.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub variables: BTreeMap<String, Option<String>>,
        /// The names of variables that it needs, and whose values are never recorded.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub secrets: Vec<String>,
        /// The stage whose image it runs in or builds on, or for a recorded command, a reference.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub image: Option<String>,
        /// The stage that must have locked a protocol before it starts.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lock: Option<StageName>,
        /// What it may use.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub resources: Resources,
        /// How long it may run. There is no limit by default.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout_ms: Option<u64>,
        /// Its inputs and outputs are hashed, but no copies are kept.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub no_store: bool,
        /// A failure that its command's exit code hides, as inside a pipe, fails the stage.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub strict: bool,
        /// What becomes of processes that outlive its command. By default they are waited for while they work.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub background: Option<Background>,
        /// How the steps of its training are watched, if they are.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub steps: Option<StepWatch>,
        /// The exact arithmetic under which its command runs, if it does.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub exact: Option<ExactArithmetic>,
        /// Some output has `members`. A release that would pass over those, and so check too little, does not know this
        /// setting either, and refuses the stage.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub has_members: bool,
        /// The values that it depends on: those of its point in a sweep, and then those from files.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub parameters: Vec<Parameter>,
        /// Patterns for more files that it reads. They start from the project's folder, as `inputs` do.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub patterns: Vec<StagePath>,
        /// The files among its outputs whose values are signed when it finishes.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub metrics: Vec<StagePath>,
        /// What must hold of other stages before it starts.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub rules: Vec<StageRule>,
        /// Settings from a later release. Whoever does not know them must not run the stage.
        #[serde(flatten)]
        #[schemars(skip)]
        #[builder(skip)]
        pub unknown: serde_json::Map<String, serde_json::Value>,
    }
}

impl Spec {
    /// Returns the files that its parameters come from. A run lists them among its inputs, as it saw them.
    pub fn parameter_files(&self) -> BTreeSet<&StagePath> {
        self.parameters.iter().filter_map(|parameter| parameter.file.as_ref()).collect()
    }

    /// Whether the stage depends on some values of this file, and not on its bytes.
    pub fn reads_only_keys_of(&self, path: &StagePath) -> bool {
        self.parameters.iter().any(|parameter| parameter.file.as_ref() == Some(path))
            && !self.inputs.contains(path)
    }
}

record! {
    /// What a stage may use. All but GPUs apply to its containers.
    #[derive(Default)]
    Resources {
        /// The limit on memory.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub memory_bytes: Option<u64>,
        /// The limit on processor time, in cores.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cpus: Option<f64>,
        /// The GPUs that it asks for.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub gpus: Option<Gpus>,
        /// Whether it has a network.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub network: bool,
        /// Limits from a later release. Whoever does not know them must not run the stage.
        #[serde(flatten)]
        #[schemars(skip)]
        #[builder(skip)]
        pub unknown: serde_json::Map<String, serde_json::Value>,
    }
}

/// What becomes of the processes that are left when a stage's command has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Background {
    /// They are waited for, even while they are idle.
    Wait,
    /// They are ended at once, since they have no part in the outputs.
    Stop,
}

/// A request for GPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Gpus {
    /// Every one that is visible.
    All,
    /// This many, from the chosen device on.
    #[serde(untagged)]
    Count(u32),
    /// Those with these CUDA device numbers.
    #[serde(untagged)]
    Numbers(Vec<u32>),
}

record! {
    /// An output that a stage promises.
    Output {
        /// Where it will be, inside the project.
        pub path: StagePath,
        /// What a replay must give.
        #[builder(default)]
        pub compare: Contract,
        /// JSON pointers to values that are no part of its content. `*` stands for any one key or index.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub volatile: Vec<String>,
        /// The order of the rows of its tables is no part of its content.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub unordered: bool,
        /// Each member of a folder or an archive has the first of these terms that matches it, in place of the
        /// output's own. `compare` then says only which verdicts pass.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub members: Vec<MemberTerms>,
        /// The stage starts from whatever lies at this path.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub persist: bool,
    }
}

record! {
    /// How some members of a folder or an archive are compared.
    MemberTerms {
        /// A glob pattern for their paths. One with no slash matches at any depth.
        pub pattern: String,
        /// What a replay must give. Members that are `observed` need not even have the same names.
        pub compare: Contract,
        /// Pointers to values that are no part of their content.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub volatile: Vec<String>,
        /// The order of their rows is no part of their content.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub unordered: bool,
    }
}

impl Output {
    /// Describes the output's contract and what it sets aside, for people.
    pub fn terms(&self) -> String {
        let all = self.terms_by_pattern();
        if self.members.is_empty() {
            return all[0].describe();
        }
        let parts: Vec<_> =
            all.iter().map(|terms| format!("{} for {}", terms.describe(), terms.pattern)).collect();
        parts.join("; ")
    }

    /// Whether some of its values, or some of its members, are not compared.
    pub fn sets_values_aside(&self) -> bool {
        let is_observed = |terms: &MemberTerms| terms.compare == Contract::Observed;
        self.members.iter().any(is_observed)
            || self.terms_by_pattern().iter().any(|terms| !terms.volatile.is_empty())
    }

    /// Whether something could pass under its terms that could not under those of `other`. Two patterns are taken to
    /// overlap unless both outputs have the same list of them.
    pub fn is_looser_than(&self, other: &Self) -> bool {
        let own = self.terms_by_pattern();
        let others = other.terms_by_pattern();
        if own.iter().map(|terms| &terms.pattern).eq(others.iter().map(|terms| &terms.pattern)) {
            return own.iter().zip(&others).any(|(own, other)| own.is_looser_than(other));
        }
        own.iter().any(|own| others.iter().any(|other| own.is_looser_than(other)))
    }

    /// Returns the terms of its members, or else its own as those of all members.
    fn terms_by_pattern(&self) -> Vec<MemberTerms> {
        if !self.members.is_empty() {
            return self.members.clone();
        }
        let volatile = self.volatile.clone();
        vec![MemberTerms {
            pattern: "**".to_owned(),
            compare: self.compare,
            volatile,
            unordered: self.unordered,
        }]
    }
}

impl MemberTerms {
    fn describe(&self) -> String {
        let mut words = self.compare.to_string();
        if !self.volatile.is_empty() {
            words += &format!(" without {}", self.volatile.join(", "));
        }
        if self.unordered {
            words += " in any order of rows";
        }
        words
    }

    fn is_looser_than(&self, other: &Self) -> bool {
        let rank = |contract| match contract {
            Contract::Bytes => 0,
            Contract::Content => 1,
            Contract::Tolerance(_) => 2,
            Contract::Behaviour => 3,
            Contract::Observed => 4,
        };
        let widens = match (self.compare, other.compare) {
            (_, Contract::Observed) => return false,
            (Contract::Tolerance(own), Contract::Tolerance(other)) => {
                own.rtol > other.rtol || own.atol > other.atol || own.ulp > other.ulp
            }
            (own, other) => rank(own) > rank(other),
        };
        let frees_order = self.unordered && !other.unordered;
        widens || frees_order || self.volatile.iter().any(|pointer| !other.volatile.contains(pointer))
    }
}

/// What a replay must give for an output to pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Contract {
    /// The same SHA-256.
    #[default]
    Bytes,
    /// An engine with the same signature and probe outputs.
    Behaviour,
    /// Nothing: it is a measurement. The stored evidence is rehashed instead.
    Observed,
    /// The same tensors, archive members, JSON values or cells.
    Content,
    /// The same content, but for numbers within these limits.
    Tolerance(Tolerance),
}

impl Contract {
    /// Whether a comparison with this result fulfils it.
    pub fn accepts(self, verdict: Verdict) -> bool {
        let weakest_accepted = match self {
            Self::Bytes => Verdict::Identical,
            Self::Content => Verdict::SameContent,
            Self::Tolerance(_) => Verdict::WithinTolerance,
            Self::Behaviour => Verdict::SameBehaviour,
            Self::Observed => Verdict::Observed,
        };
        // Verdicts are ordered from the strongest to the weakest.
        verdict <= weakest_accepted
    }

    /// Whether outputs are opened, and compared by what they hold.
    pub fn looks_inside(self) -> bool {
        matches!(self, Self::Content | Self::Tolerance(_))
    }
}

impl fmt::Display for Contract {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bytes => "bytes",
            Self::Behaviour => "behaviour",
            Self::Observed => "observed",
            Self::Content => "content",
            Self::Tolerance(tolerance) => return tolerance.fmt(f),
        })
    }
}

record! {
    /// Two numbers pass if `|a - b| <= atol + rtol * max(|a|, |b|)`, or if they are floats at most `ulp` steps apart.
    #[derive(Copy, Default)]
    Tolerance {
        /// The relative limit.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub rtol: f64,
        /// The absolute limit.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub atol: f64,
        /// The limit in units in the last place.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub ulp: u32,
    }
}

/// A tolerance is shown as a pipeline file would write it.
impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limits = Vec::new();
        if self.rtol != 0.0 {
            limits.push(format!("rtol = {:e}", self.rtol));
        }
        if self.atol != 0.0 {
            limits.push(format!("atol = {:e}", self.atol));
        }
        if self.ulp > 0 || limits.is_empty() {
            limits.push(format!("ulp = {}", self.ulp));
        }
        write!(f, "{{ {} }}", limits.join(", "))
    }
}

record! {
    /// A stage is about to run under weaker terms for an output than its last success had.
    ContractLoosened {
        /// The output as it was promised then.
        pub from: Output,
        /// As it is promised now.
        pub to: Output,
    }
}

impl fmt::Display for ContractLoosened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to } = self;
        write!(f, "the contract of {} was loosened from {} to {}", to.path, from.terms(), to.terms())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn within(rtol: f64, atol: f64, ulp: u32) -> Contract {
        Contract::Tolerance(Tolerance { rtol, atol, ulp })
    }

    fn output(compare: Contract, volatile: &[&str]) -> Output {
        let mut output = Output::builder().path("out".parse().unwrap()).build();
        output.compare = compare;
        output.volatile = volatile.iter().map(|&pointer| pointer.to_owned()).collect();
        output
    }

    #[test]
    fn a_contract_accepts_its_own_verdict_and_no_weaker_one() {
        let ladder = [
            (Contract::Bytes, Verdict::Identical),
            (Contract::Content, Verdict::SameContent),
            (within(1.0, 0.0, 0), Verdict::WithinTolerance),
            (Contract::Behaviour, Verdict::SameBehaviour),
            (Contract::Observed, Verdict::Observed),
        ];
        for (own_rung, (contract, _)) in ladder.into_iter().enumerate() {
            for (rung, (other, verdict)) in ladder.into_iter().enumerate() {
                assert_eq!(contract.accepts(verdict), rung <= own_rung, "{contract} and {verdict}");
                assert_eq!(output(contract, &[]).is_looser_than(&output(other, &[])), rung < own_rung);
                assert!(verdict.passes());
            }
            for failure in [Verdict::NotReplayable, Verdict::Diverged] {
                assert!(!contract.accepts(failure) && !failure.passes());
            }
            assert_eq!(contract.looks_inside(), own_rung == 1 || own_rung == 2);
        }
    }

    #[test]
    fn one_wider_limit_or_one_more_volatile_value_loosens_a_contract() {
        let old = output(within(0.2, 0.2, 2), &["/a"]);
        for looser in [within(0.3, 0.1, 1), within(0.1, 0.3, 1), within(0.1, 0.1, 3)] {
            assert!(output(looser, &[]).is_looser_than(&old), "{looser}");
        }
        assert!(output(Contract::Content, &["/b"]).is_looser_than(&old));
        assert!(!output(within(0.1, 0.1, 1), &["/a"]).is_looser_than(&old));

        // Nothing is compared under `observed`, so no terms can be weaker.
        assert!(!old.is_looser_than(&output(Contract::Observed, &[])));
        assert_eq!(output(Contract::Content, &["/a", "/b"]).terms(), "content without /a, /b");
    }
}
