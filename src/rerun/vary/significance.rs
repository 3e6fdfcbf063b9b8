//! Decides whether a suspect factor really changes the outputs, with a known rate of error.
//!
//! Before each rerun of a test, a fair coin decides whether it has the factor changed or is a control. If the factor is
//! innocent, then what the rerun writes does not depend on that coin. That holds however the stage behaves: it may be
//! random, drift, or keep state between runs. So each rerun that is counted fits the coin with a chance of one half,
//! and `n` in a row do so with a chance of `2^-n`.
//!
//! Each test asks for one rerun more than the test before. The chances of all tests therefore add up to less than
//! twice that of the first, however many factors are tried.

use std::{cell::Cell, fmt, str::FromStr};

use crate::base::{error::Result, os};

/// A test of an effect that comes and goes is given up after so many reruns in a row in which nothing differed.
const MOST_QUIET_RERUNS: u32 = 24;

/// The greatest chance that the search for one stage's causes may have of blaming any innocent factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ErrorRate(f64);

impl ErrorRate {
    pub fn as_fraction(self) -> f64 {
        self.0
    }

    /// Returns how many tosses of a coin must all come out right for that to be as rare as this rate.
    fn tosses(self) -> u32 {
        (-self.0.log2()).ceil() as u32
    }
}

impl Default for ErrorRate {
    fn default() -> Self {
        Self(0.001)
    }
}

impl fmt::Display for ErrorRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for ErrorRate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(rate) if rate > 0.0 && rate <= 0.5 => Ok(Self(rate)),
            _ => Err("it must be a number above 0 and at most 0.5, such as 0.05"),
        }
    }
}

/// Which conditions one rerun of a test has.
#[derive(Clone, Copy, PartialEq)]
pub enum TestArm {
    Control,
    /// The factor is changed.
    Treated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TestOutcome {
    /// The factor changes the outputs. `is_steady` says that it did so each time.
    Confirmed { reruns: u32, is_steady: bool },
    /// A control differed, so the outputs change without the factor too.
    ControlDiffered,
    /// No control differed, but the factor's effect was too rare to be told from chance.
    TooRare,
}

/// Makes all tests of one stage.
pub struct SignificanceTests {
    /// How many reruns the latest test had to count.
    needed: Cell<u32>,
}

impl SignificanceTests {
    pub fn new(rate: ErrorRate) -> Self {
        Self { needed: Cell::new(rate.tosses()) }
    }

    /// Tests one factor. `differs` makes a rerun, and says whether it differs from the control's first sample.
    pub fn test(&self, mut differs: impl FnMut(TestArm) -> Result<bool>) -> Result<TestOutcome> {
        match self.test_steady_effect(&mut differs)? {
            TestOutcome::TooRare => self.test_unsteady_effect(&mut differs),
            outcome => Ok(outcome),
        }
    }

    /// Demands that each treated rerun differs, and that no control does. Every rerun counts.
    fn test_steady_effect(&self, differs: &mut impl FnMut(TestArm) -> Result<bool>) -> Result<TestOutcome> {
        let needed = self.needed_by_next_test();
        for _ in 0..needed {
            let arm = toss();
            match (arm, differs(arm)?) {
                (TestArm::Control, true) => return Ok(TestOutcome::ControlDiffered),
                (TestArm::Treated, false) => return Ok(TestOutcome::TooRare),
                _ => {}
            }
        }
        Ok(TestOutcome::Confirmed { reruns: needed, is_steady: true })
    }

    /// Demands only that each rerun which differs is a treated one, as with a race. Only those reruns count.
    fn test_unsteady_effect(&self, differs: &mut impl FnMut(TestArm) -> Result<bool>) -> Result<TestOutcome> {
        let needed = self.needed_by_next_test();
        let mut reruns = 0;
        let mut counted = 0;
        let mut quiet = 0;
        while counted < needed {
            if quiet == MOST_QUIET_RERUNS {
                return Ok(TestOutcome::TooRare);
            }
            let arm = toss();
            reruns += 1;
            if !differs(arm)? {
                quiet += 1;
            } else if arm == TestArm::Control {
                return Ok(TestOutcome::ControlDiffered);
            } else {
                counted += 1;
                quiet = 0;
            }
        }
        Ok(TestOutcome::Confirmed { reruns, is_steady: false })
    }

    fn needed_by_next_test(&self) -> u32 {
        self.needed.set(self.needed.get() + 1);
        self.needed.get()
    }
}

fn toss() -> TestArm {
    let [byte] = os::random();
    if byte < 128 { TestArm::Control } else { TestArm::Treated }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_confirmed(tests: &SignificanceTests, mut differs: impl FnMut(TestArm) -> bool) -> bool {
        matches!(tests.test(|arm| Ok(differs(arm))).unwrap(), TestOutcome::Confirmed { .. })
    }

    #[test]
    fn each_test_needs_one_rerun_more_than_the_last() {
        let tests = SignificanceTests::new(ErrorRate::default());
        for reruns in [11, 12] {
            let outcome = tests.test(|arm| Ok(arm == TestArm::Treated)).unwrap();
            assert_eq!(outcome, TestOutcome::Confirmed { reruns, is_steady: true });
        }
    }

    #[test]
    fn of_many_innocent_factors_any_is_blamed_no_more_often_than_the_rate_allows() {
        let stages: [fn(u32) -> bool; 4] =
            [|_| fastrand::bool(), |_| fastrand::u8(..10) == 0, |run| run % 2 == 0, |run| run > 2];
        for differs in stages {
            let mut wrong_searches = 0;
            for _ in 0..2000 {
                let tests = SignificanceTests::new(ErrorRate(0.125));
                let mut runs = 0..;
                let blames_any = (0..14).any(|_| is_confirmed(&tests, |_| differs(runs.next().unwrap())));
                wrong_searches += u32::from(blames_any);
            }
            // The rate allows 250, and chance adds up to six standard deviations of 15.
            assert!(wrong_searches < 340, "{wrong_searches}");
        }
    }

    #[test]
    fn an_effect_that_comes_and_goes_is_confirmed_and_one_that_never_returns_is_not() {
        let mut confirmed = 0;
        for _ in 0..100 {
            let tests = SignificanceTests::new(ErrorRate::default());
            if is_confirmed(&tests, |arm| arm == TestArm::Treated && fastrand::bool()) {
                confirmed += 1;
            }
        }
        assert!(confirmed > 85);
        let outcome = SignificanceTests::new(ErrorRate(1e-9)).test(|_| Ok(false)).unwrap();
        assert_eq!(outcome, TestOutcome::TooRare);
    }

    #[test]
    fn a_rate_must_leave_something_to_test() {
        assert_eq!("0.05".parse(), Ok(ErrorRate(0.05)));
        for text in ["0", "0.9", "-1", "NaN", "5%"] {
            assert!(text.parse::<ErrorRate>().is_err(), "{text}");
        }
    }
}
