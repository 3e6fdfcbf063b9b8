//! Filters and sorts a list of runs.

use std::{cmp::Ordering, collections::BTreeSet, str::FromStr};

use serde_json::Value;

use super::{ListedRun, in_words};
use crate::{
    base::{error::Result, names},
    views::ViewError,
};

/// Each sign of a condition, with the orders that meet it. The longer signs come first.
const SIGNS: [(&str, &[Ordering]); 7] = [
    ("<=", &[Ordering::Less, Ordering::Equal]),
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("==", &[Ordering::Equal]),
    ("=", &[Ordering::Equal]),
    ("<", &[Ordering::Less]),
    (">", &[Ordering::Greater]),
];

/// What a metric or a parameter must be, as in `accuracy>=0.9`.
#[derive(Clone)]
pub struct RunCondition {
    name: String,
    orders: &'static [Ordering],
    bound: String,
}

impl FromStr for RunCondition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let usage = "write NAME, one of = != < <= > >=, and a value, as in 'accuracy>=0.9'";
        let (name, rest) = text.split_at(text.find(['<', '>', '=', '!']).ok_or(usage)?);
        let (sign, orders) = SIGNS.into_iter().find(|(sign, _)| rest.starts_with(sign)).ok_or(usage)?;
        let bound = rest[sign.len()..].trim();
        if sign.starts_with(['<', '>']) && !bound.parse::<f64>().is_ok_and(f64::is_finite) {
            return Err("only numbers can be compared with < and >");
        }
        Ok(Self { name: name.trim().to_owned(), orders, bound: bound.to_owned() })
    }
}

impl RunCondition {
    fn is_met_by(&self, run: &ListedRun) -> bool {
        let Some(value) = run.value(&self.name) else { return false };
        if let (Some(number), Ok(bound)) = (value.as_f64(), self.bound.parse::<f64>()) {
            return number.partial_cmp(&bound).is_some_and(|order| self.orders.contains(&order));
        }
        // What is no number, such as a loss of NaN, is neither above a bound nor below it.
        match self.orders {
            [Ordering::Equal] => in_words(value) == self.bound,
            [Ordering::Less, Ordering::Greater] => in_words(value) != self.bound,
            _ => false,
        }
    }
}

/// Which runs to list, and in what order.
pub struct RunChoice<'a> {
    /// Stages or sweeps. With none, all runs that have parameters or metrics are meant, or else all runs.
    pub stages: &'a [String],
    pub conditions: &'a [RunCondition],
    /// The metric or parameter to sort by.
    pub sort: Option<&'a str>,
    pub reverse: bool,
    pub limit: Option<usize>,
}

impl RunChoice<'_> {
    pub(super) fn apply(&self, mut runs: Vec<ListedRun>) -> Result<Vec<ListedRun>> {
        self.keep_stages(&mut runs)?;
        for name in self.conditions.iter().map(|condition| condition.name.as_str()).chain(self.sort) {
            check_is_known(name, &runs)?;
        }
        runs.retain(|run| self.conditions.iter().all(|condition| condition.is_met_by(run)));
        match self.sort {
            Some(name) => runs.sort_by(|a, b| compare_values(a.value(name), b.value(name), self.reverse)),
            None if self.reverse => runs.reverse(),
            None => {}
        }
        runs.truncate(self.limit.unwrap_or(usize::MAX));
        Ok(runs)
    }

    fn keep_stages(&self, runs: &mut Vec<ListedRun>) -> Result<()> {
        if self.stages.is_empty() {
            if runs.iter().any(ListedRun::has_values) {
                runs.retain(ListedRun::has_values);
            }
            return Ok(());
        }
        let means =
            |name: &str, run: &ListedRun| run.stage.as_str() == name || names::is_point_of(&run.stage, name);
        if let Some(name) = self.stages.iter().find(|name| !runs.iter().any(|run| means(name, run))) {
            let known = names::choices(BTreeSet::from_iter(runs.iter().map(|run| &run.stage)), name);
            return Err(ViewError::NeverSucceeded { name: name.clone(), known }.into());
        }
        runs.retain(|run| self.stages.iter().any(|name| means(name, run)));
        Ok(())
    }
}

fn check_is_known(name: &str, runs: &[ListedRun]) -> Result<()> {
    if runs.is_empty() || runs.iter().any(|run| run.value(name).is_some()) {
        return Ok(());
    }
    let tables = runs.iter().flat_map(|run| [&run.metrics, &run.params, &run.upstream_params]);
    let known: BTreeSet<_> = tables.flat_map(|table| table.keys()).cloned().collect();
    Err(ViewError::NoSuchValue { name: name.to_owned(), known: Vec::from_iter(known) }.into())
}

/// Puts numbers first, then other values, and then gaps. That holds in `reverse` too, so NaN is never the best.
pub fn compare_values(first: Option<&Value>, second: Option<&Value>, reverse: bool) -> Ordering {
    let (Some(first), Some(second)) = (first, second) else { return first.is_none().cmp(&second.is_none()) };
    let order = match (first.as_f64(), second.as_f64()) {
        (Some(first), Some(second)) => first.total_cmp(&second),
        (None, None) => in_words(first).cmp(&in_words(second)),
        (first, second) => return first.is_none().cmp(&second.is_none()),
    };
    if reverse { order.reverse() } else { order }
}
