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

#[cfg(test)]
mod tests {
    use super::*;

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
