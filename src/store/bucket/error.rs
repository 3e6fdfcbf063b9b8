//! What can go wrong with a bucket.

use std::io;

use crate::base::error::{Error, ErrorKind, Fact, FileError};

#[derive(Debug, thiserror::Error)]
pub enum BucketError {
    /// The URL is not repeated, since what is wrong with it may be that it holds a password.
    #[error("that is not the URL of a place in S3")]
    BadUrl,
    #[error("there are no credentials")]
    NoCredentials,
    /// The S3 client refuses the settings in the environment.
    #[error("{source}")]
    BadSettings { source: Box<dyn std::error::Error + Send + Sync> },
    /// `cause` is S3's error code if it sent one, or else what broke the connection.
    #[error("cannot {verb} {url}: {cause}")]
    RequestFailed { verb: &'static str, url: String, cause: String },
    #[cfg(not(feature = "s3"))]
    #[error("this build of stagelog cannot reach S3")]
    NotInThisBuild,
}

impl Fact for BucketError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::BadUrl | Self::BadSettings { .. } => ErrorKind::BadInput,
            Self::NoCredentials | Self::RequestFailed { .. } => ErrorKind::Unavailable,
            #[cfg(not(feature = "s3"))]
            Self::NotInThisBuild => ErrorKind::Unavailable,
        }
    }
}

/// Turns the failure of a request into an error that is safe to show.
pub(super) fn request_failure(verb: &'static str, url: &str, error: io::Error) -> Error {
    let url = url.trim_end_matches('/');
    // An error number comes from a file on this host, and not from the bucket.
    if error.raw_os_error().is_some() {
        return FileError { verb: verb.to_owned(), path: url.into(), source: error }.into();
    }
    let mut root: &dyn std::error::Error = &error;
    while let Some(cause) = root.source() {
        root = cause;
    }
    let text = root.to_string();
    // Only the code of S3's answer is shown, since the rest may repeat the request with its token.
    let cause = s3_error_code(&text).unwrap_or(text.trim_end_matches([':', ' ']));
    BucketError::RequestFailed { verb, url: url.to_owned(), cause: cause.to_owned() }.into()
}

fn s3_error_code(answer: &str) -> Option<&str> {
    let (_, rest) = answer.split_once("<Code>")?;
    let (code, _) = rest.split_once('<')?;
    Some(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_code_of_an_answer_is_shown() {
        let answer = io::Error::other("<Error><Code>ExpiredToken</Code><Token>secret</Token></Error>");
        let error = request_failure("list", "s3://lab/pumps/", answer);
        assert_eq!(error.to_string(), "cannot list s3://lab/pumps: ExpiredToken");
    }

    #[test]
    fn a_full_disk_is_not_blamed_on_the_bucket() {
        let error = request_failure("fetch", "s3://lab/a", io::Error::from_raw_os_error(libc::ENOSPC));
        assert!(error.fact::<FileError>().is_some());
    }
}
