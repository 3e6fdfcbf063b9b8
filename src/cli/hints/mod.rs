//! What the user is told to try after each error. Each file here has the hints of one part of the code.
//!
//! Every `match` names all variants, so that a new error does not compile until someone has thought of its cure.

mod audit;
mod base;
#[cfg(feature = "cli")]
mod formats;
mod general;
#[cfg(feature = "cli")]
mod host;
mod http;
#[cfg(feature = "cli")]
mod kinds;
mod ledger;
#[cfg(feature = "cli")]
mod measurements;
mod objects;
#[cfg(feature = "cli")]
mod pipeline;
#[cfg(feature = "cli")]
mod policy;
#[cfg(feature = "cli")]
mod python;
#[cfg(feature = "cli")]
mod rerun;
#[cfg(feature = "cli")]
mod serve;
#[cfg(feature = "cli")]
mod stage;
#[cfg(feature = "cli")]
mod views;

use crate::base::text::some_of;

/// Suggests the known name that is closest to what the user typed, or else lists the known names. Returns `None`
/// if there are none.
pub fn closest(typed: &str, known: &[impl AsRef<str>]) -> Option<String> {
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let edits_to = |name: &str| strsim::osa_distance(&typed.to_lowercase(), &name.to_lowercase());
    let nearest = known.iter().min_by_key(|name| edits_to(name))?;
    // A longer word may have more slips in it.
    let most_edits = 1 + typed.len() / 4;
    if edits_to(nearest) <= most_edits {
        Some(format!("did you mean `{nearest}`?"))
    } else {
        Some(format!("choose from {}", some_of(&known, 24)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_corrected_and_a_stranger_gets_the_list() {
        let known = ["train", "evaluate"];
        assert_eq!(closest("Trian", &known).unwrap(), "did you mean `train`?");
        assert_eq!(closest("deploy", &known).unwrap(), "choose from train, evaluate");
        assert_eq!(closest("train", &[] as &[&str]), None);
    }
}
