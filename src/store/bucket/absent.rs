//! A bucket in a build without the feature `s3`. It can be named, and it refuses every request.
//!
//! So the events of a ledger whose objects live in S3 can still be verified, and only its objects are out of reach.

use std::{fmt, io::Write, path::Path};

use super::BucketError;
use crate::base::error::Result;

pub struct AbsentBucket {
    url: String,
}

impl AbsentBucket {
    pub fn at(url: &str) -> Result<Self> {
        Ok(Self { url: url.to_owned() })
    }

    pub fn length(&self, _name: &str) -> Result<Option<u64>> {
        Err(BucketError::NotInThisBuild.into())
    }

    pub fn read(&self, _name: &str, _most_bytes: u64, _to: &mut impl Write) -> Result<Option<u64>> {
        Err(BucketError::NotInThisBuild.into())
    }

    pub fn read_text(&self, _name: &str) -> Result<Option<String>> {
        Err(BucketError::NotInThisBuild.into())
    }

    pub fn write(&self, _name: &str, _bytes: Vec<u8>) -> Result<()> {
        Err(BucketError::NotInThisBuild.into())
    }

    pub fn upload<'a>(&self, _files: impl IntoIterator<Item = (String, &'a Path)>) -> Result<()> {
        Err(BucketError::NotInThisBuild.into())
    }

    pub fn list(&self, _folder: &str, _most: usize) -> Result<Vec<(String, u64)>> {
        Err(BucketError::NotInThisBuild.into())
    }

    pub fn remove(&self, _names: impl IntoIterator<Item = String>) -> Result<()> {
        Err(BucketError::NotInThisBuild.into())
    }
}

impl fmt::Display for AbsentBucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}
