//! Acquires a data set that has a `url`: downloads it, and decides whether it was first seen after a lock.

use std::{fs, path::Path};

use ledger_schema::{
    ObjectRef, StagePath,
    body::{Phase, SourceAcquired, SourceRejected},
};
use stagelog_replay::protocol::Standing;

use super::{Acquire, AcquireError};
use crate::{
    base::{
        error::{Doing as _, Result},
        notice,
        os::files,
    },
    host::download::{self, Download},
    kinds::parse_pin,
    stage::{Context, Input, Recording},
    store::objects::Scan,
};

/// The file, beside a partial download, that says where it is from and under which lock it began.
const ORIGIN: &str = "origin.json";

/// One run of an `acquire` stage that has a `url`.
pub struct UrlAcquisition<'a> {
    pub settings: &'a Acquire,
    pub url: &'a str,
    /// The name of the output.
    pub path: &'a StagePath,
    /// Where the output is written until it is published.
    pub place: &'a Path,
}

impl UrlAcquisition<'_> {
    pub fn record(&self, context: &mut Context<'_>, recording: &Recording<'_>) -> Result<()> {
        let partial = context.lasting_scratch(self.path.as_str());
        let began_earlier = adopt_partial(&partial, self.url, recording.download_lock()?)?;
        self.fetch(&partial, context)?;

        let scan = self.scan(context)?;
        let object = scan.artifact.object();
        let mut acquired = match self.describe(&scan) {
            Ok(acquired) => acquired,
            Err(error) => {
                // The bytes have been seen, although they are refused.
                context.emit(SourceRejected::builder().url(self.url).sha256(object.digest).build());
                return Err(error);
            }
        };

        let doubt = self.reason_to_doubt(&object, began_earlier, context, recording)?;
        context.publish()?;
        recording.report_source(object.digest, |standing| {
            let mut why = standing.to_string();
            if let Standing::Confirms(lock) = standing {
                if let Some(doubt) = doubt {
                    why = doubt.to_owned();
                } else {
                    acquired.phase = Some(Phase::LockedConfirmation);
                    acquired.lock = Some(lock);
                }
            }
            if let Some(phase) = acquired.phase {
                notice::note(format_args!("{} is {phase}: {why}", self.path));
            }
            acquired.into()
        })
    }

    pub fn replay(&self, context: &mut Context<'_>) -> Result<()> {
        let (run, objects) = context.replayed().expect("a run that is not recorded is replayed");
        if context.run_options().refetch {
            self.fetch(context.scratch()?.path(), context)?;
        } else if run.spec().no_store {
            return Err(AcquireError::NotStored.into());
        } else {
            objects
                .check_out(&run.finished.outputs[0], self.place)
                .map_err(|source| AcquireError::StoredCopyUnusable { source })?;
        }

        let mut acquired = self.describe(&self.scan(context)?)?;
        // The phase and the lock are about the log, and its rules have checked them.
        if let Some(recorded) = run.reported::<SourceAcquired>(SourceAcquired::KIND).next() {
            acquired.phase = recorded.phase;
            acquired.lock = recorded.lock;
        }
        context.emit(acquired);
        Ok(())
    }

    /// Downloads the data set to its place, by way of the folder `partial`.
    fn fetch(&self, partial: &Path, context: &Context<'_>) -> Result<()> {
        let url = download::parse_url(self.url)?;
        let pin = self.settings.sha256.as_deref().map(parse_pin).transpose()?;
        // If the download fails, `partial` stays, so that the next run can resume it.
        let downloaded = Download { url, pin, partial }.run()?;
        let moved = context.move_out(&downloaded, self.place);
        files::remove(partial);
        moved
    }

    fn scan(&self, context: &Context<'_>) -> Result<Scan> {
        let scan = context.look(self.path, self.place)?;
        Ok(scan.ok_or_else(|| AcquireError::DownloadVanished { path: self.path.clone() })?)
    }

    fn describe(&self, scan: &Scan) -> Result<SourceAcquired> {
        self.settings.describe(self.path, &Input { place: self.place.to_owned(), scan })
    }

    /// Says why the data may have been seen before the lock, for reasons that the log's own rule cannot know. The
    /// log does not list what stood at the output's place, or what folders held.
    fn reason_to_doubt(
        &self,
        data: &ObjectRef,
        began_earlier: bool,
        context: &Context<'_>,
        recording: &Recording<'_>,
    ) -> Result<Option<&'static str>> {
        let old_output = context.look(self.path, &context.locate(self.path))?;
        let stood_here = old_output.is_some_and(|old| old.artifact.object() == *data);
        if began_earlier {
            Ok(Some("a part of it arrived before the lock"))
        } else if stood_here || recording.has_had(data)? {
            Ok(Some("this project had its bytes already"))
        } else {
            Ok(None)
        }
    }
}

/// Keeps what has arrived in `partial` only if it is from `url`. Returns whether the kept part began under another
/// lock than `lock`.
fn adopt_partial(partial: &Path, url: &str, lock: Option<u64>) -> Result<bool> {
    let origin_file = partial.join(ORIGIN);
    if let Ok(text) = fs::read(&origin_file)
        && let Ok((earlier_url, earlier_lock)) = serde_json::from_slice::<(String, Option<u64>)>(&text)
        && earlier_url == url
        && download::arrived(partial) > 0
    {
        return Ok(earlier_lock != lock);
    }
    files::remove(partial);
    files::create_folder(partial)?;
    let origin = serde_json::to_string(&(url, lock)).expect("a text and a number are JSON");
    fs::write(&origin_file, origin).doing("write", &origin_file)?;
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partial_download_from_elsewhere_is_dropped() {
        let scratch = tempfile::tempdir().unwrap();
        let partial = scratch.path().join("partial");
        assert!(!adopt_partial(&partial, "first", None).unwrap());
        fs::write(partial.join("left"), "x").unwrap();

        assert!(!adopt_partial(&partial, "second", Some(7)).unwrap());
        assert!(!partial.join("left").exists());
        assert_eq!(fs::read_to_string(partial.join(ORIGIN)).unwrap(), r#"["second",7]"#);
    }
}
