//! Finds the few among many suspects that bring an effect about.

use crate::base::error::Result;

/// Returns a part of `candidates` that suffices together with `fixed`, and from which none can be left out.
/// All of them together must suffice, and `fixed` alone must not. One culprit among n takes at most 2 log n tries.
pub fn smallest_sufficient<T: Copy>(
    fixed: &[T],
    candidates: &[T],
    suffices: &mut impl FnMut(&[T]) -> Result<bool>,
) -> Result<Vec<T>> {
    if candidates.len() <= 1 {
        return Ok(candidates.to_vec());
    }
    let (first, second) = candidates.split_at(candidates.len() / 2);
    for half in [first, second] {
        if suffices(&[fixed, half].concat())? {
            return smallest_sufficient(fixed, half, suffices);
        }
    }
    // Each half has something that is needed.
    let of_first = smallest_sufficient(&[fixed, second].concat(), first, suffices)?;
    let of_second = smallest_sufficient(&[fixed, &of_first].concat(), second, suffices)?;
    Ok([of_first, of_second].concat())
}

/// Returns a smaller part of `found` that suffices, if some of its members only need each other.
///
/// The parts of one library work only in matching versions. A try that has just some of them `fails`, so a bisection
/// takes each for needed, although they could all be left out together.
pub fn without_bystanders<T: Copy>(
    found: Vec<T>,
    suffices: &mut impl FnMut(&[T]) -> Result<bool>,
    fails: &mut impl FnMut(&[T]) -> Result<bool>,
) -> Result<Vec<T>> {
    // It takes two to need each other, and a third to have the effect.
    if found.len() < 3 {
        return Ok(found);
    }
    for &one in &found {
        if suffices(&[one])? {
            return Ok(vec![one]);
        }
    }
    let mut independent = Vec::new();
    for position in 0..found.len() {
        let mut others = found.clone();
        let one = others.remove(position);
        if !fails(&others)? {
            independent.push(one);
        }
    }
    let is_smaller = !independent.is_empty() && independent.len() < found.len();
    if is_smaller && suffices(&independent)? { Ok(independent) } else { Ok(found) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_that_only_need_each_other_are_left_out() {
        let is_mismatched = |tried: &[u32]| tried.contains(&1) != tried.contains(&2);
        for needed in [vec![3], vec![0, 3], vec![1, 2, 3]] {
            let mut suffices =
                |tried: &[u32]| Ok(!is_mismatched(tried) && needed.iter().all(|one| tried.contains(one)));
            let found = smallest_sufficient(&[], &[0, 1, 2, 3], &mut suffices).unwrap();
            assert!(found.contains(&1) && found.contains(&2));
            let mut fails = |tried: &[u32]| Ok(is_mismatched(tried));
            assert_eq!(without_bystanders(found, &mut suffices, &mut fails).unwrap(), needed);
        }
    }

    #[test]
    fn bisection_finds_just_the_needed_candidates() {
        let candidates: Vec<u32> = (0..6).collect();
        for mask in 1..64 {
            let needed: Vec<u32> = (0..6).filter(|bit| mask & (1 << bit) != 0).collect();
            let mut suffices = |tried: &[u32]| Ok(needed.iter().all(|one| tried.contains(one)));
            assert_eq!(smallest_sufficient(&[], &candidates, &mut suffices).unwrap(), needed);
        }
    }
}
