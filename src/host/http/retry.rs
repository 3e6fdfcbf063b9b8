//! The one loop that tries a request again. How patient it is, and what the user hears meanwhile, is up to the
//! caller's [`RetryPolicy`].

use std::{io, time::Duration};

use reqwest::StatusCode;

use super::UnreachableReason;
use crate::base::error::{Error, Result};

/// Says whether a request with this answer is worth another try.
pub fn is_passing(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
}

/// A failure that may well be over by the next try.
#[derive(Debug, thiserror::Error)]
pub enum PassingFailure {
    /// The connection failed. The cause is in the words of the HTTP or TLS library.
    #[error("{cause}")]
    Network { cause: String, reason: UnreachableReason },
    /// The server is busy or broken for now. `retry_after` is the wait that it asked for, or else zero.
    #[error("the server answered {status}")]
    Answered { status: StatusCode, retry_after: Duration },
    /// The server is busy or broken for now, and has said why.
    #[error("{refusal}")]
    Explained { refusal: Error },
    #[error("{0}")]
    UnreadableBody(io::Error),
    #[error("the server sent only a part")]
    ShortBody,
    #[error("the server cannot continue the part that arrived")]
    CannotResume,
}

impl PassingFailure {
    pub fn network(error: reqwest::Error) -> Self {
        let reason = reason_of(&error);
        Self::Network { cause: super::cause(error), reason }
    }

    /// Returns the likeliest reason why the server could not be reached.
    pub fn reason(&self) -> UnreachableReason {
        match self {
            Self::Network { reason, .. } => *reason,
            _ => UnreachableReason::Unknown,
        }
    }
}

/// Looks through an error and its causes for a refusal by the TLS library or the HTTP library.
fn reason_of(error: &(dyn std::error::Error + 'static)) -> UnreachableReason {
    if let Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented) =
        error.downcast_ref()
    {
        return UnreachableReason::Certificate;
    }
    if error.downcast_ref().is_some_and(hyper::Error::is_parse) {
        return UnreachableReason::NotHttp;
    }
    // The `source` of an I/O error skips the error that it wraps, so that one is asked for by name.
    if let Some(wrapped) = error.downcast_ref().and_then(io::Error::get_ref) {
        return reason_of(wrapped);
    }
    match error.source() {
        Some(source) => reason_of(source),
        None => UnreachableReason::Unknown,
    }
}

/// Why one attempt did not succeed.
pub enum Setback {
    Passing(PassingFailure),
    /// Another try would end in the same way.
    Final(Error),
}

impl From<PassingFailure> for Setback {
    fn from(failure: PassingFailure) -> Self {
        Self::Passing(failure)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// A pause that doubles with each failure, up to a limit.
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// Returns the pause after this many failures in a row, which must be at least one.
    pub fn after(&self, failures: u32) -> Duration {
        let factor = 2_u32.saturating_pow(failures - 1);
        self.first.saturating_mul(factor).min(self.longest)
    }
}

/// Decides what follows a failure that may pass.
pub trait RetryPolicy {
    /// Returns how long to pause before the next attempt, or the error with which to give up. `failures` counts
    /// the failures in a row, including this one.
    fn pause_after(&self, failure: PassingFailure, failures: u32) -> Result<Duration>;

    /// Says whether the attempt that has just failed got further than any before it. If so, the count of failures
    /// starts again.
    fn has_advanced(&mut self) -> bool {
        false
    }

    /// Waits out a pause. An error ends the retries.
    fn wait(&self, pause: Duration) -> Result<()> {
        std::thread::sleep(pause);
        Ok(())
    }
}

/// Repeats attempts under one policy.
pub struct Retries<P> {
    pub policy: P,
    failures: u32,
}

impl<P: RetryPolicy> Retries<P> {
    pub fn under(policy: P) -> Self {
        Self { policy, failures: 0 }
    }

    /// Calls `attempt` until it succeeds, fails for good, or the policy gives up. A second call goes on counting
    /// failures where the first left off.
    pub fn run<T>(&mut self, mut attempt: impl FnMut() -> Result<T, Setback>) -> Result<T> {
        loop {
            let failure = match attempt() {
                Ok(value) => return Ok(value),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing(failure)) => failure,
            };
            if self.policy.has_advanced() {
                self.failures = 0;
            }
            self.failures += 1;
            let pause = self.policy.pause_after(failure, self.failures)?;
            self.policy.wait(pause)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::http::HttpError;

    /// Gives up at the third failure in a row.
    struct ThreeTries {
        advances_left: u32,
    }

    impl RetryPolicy for ThreeTries {
        fn pause_after(&self, _: PassingFailure, failures: u32) -> Result<Duration> {
            if failures == 3 {
                return Err(HttpError::NoCertificates.into());
            }
            Ok(Duration::ZERO)
        }

        fn has_advanced(&mut self) -> bool {
            let has_advanced = self.advances_left > 0;
            self.advances_left = self.advances_left.saturating_sub(1);
            has_advanced
        }
    }

    fn count_attempts(advances_left: u32, setback: impl Fn() -> Setback) -> u32 {
        let mut attempts = 0;
        let result: Result<()> = Retries::under(ThreeTries { advances_left }).run(|| {
            attempts += 1;
            Err(setback())
        });
        assert!(result.is_err());
        attempts
    }

    #[test]
    fn only_a_passing_failure_is_tried_again() {
        assert_eq!(count_attempts(0, || PassingFailure::ShortBody.into()), 3);
        assert_eq!(count_attempts(0, || Setback::Final(HttpError::BadPrefix.into())), 1);
    }

    #[test]
    fn an_attempt_that_gets_further_starts_the_count_again() {
        assert_eq!(count_attempts(4, || PassingFailure::ShortBody.into()), 6);
    }

    #[test]
    fn the_pause_doubles_up_to_its_limit() {
        let backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(5) };
        let pauses_s = [1, 2, 3, 4, 1000].map(|failures| backoff.after(failures).as_secs());
        assert_eq!(pauses_s, [1, 2, 4, 5, 5]);
    }

    #[test]
    fn a_busy_or_broken_server_passes_and_a_refusal_does_not() {
        let passes = |code| is_passing(StatusCode::from_u16(code).unwrap());
        assert!([408, 429, 500, 503].into_iter().all(passes));
        assert!(![200, 400, 401, 404, 422].into_iter().any(passes));
    }
}
