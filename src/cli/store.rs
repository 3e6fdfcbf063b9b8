//! `stagelog store`: says where the ledger's objects are, or moves them to a bucket.

use indicatif::HumanBytes;
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, notice, notice::Activity, quantity, text},
    store::{bucket::Bucket, ledger::Ledger, objects::Home},
};

const DEFAULT_CACHE_BYTES: u64 = 100 << 30;

/// Say where the ledger's objects are, or move them to S3
///
/// The ledger's folder then holds a cache of them. AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and
/// AWS_SECRET_ACCESS_KEY say how to reach the bucket.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog store s3://lab/pumps --cache 500GiB")]
pub struct StoreArgs {
    /// A bucket, and a prefix that only this ledger uses
    #[arg(value_name = "s3://BUCKET/PREFIX")]
    url: Option<String>,
    /// How much of them to keep on this disk [default: as before, or 100GiB]
    #[arg(long, value_name = "SIZE", requires = "url", value_parser = quantity::parse_size)]
    cache: Option<u64>,
    /// Let gc run in this copy of the ledger, and no longer in the one that the bucket belonged to
    #[arg(long, requires = "url")]
    take_over: bool,
}

/// What `stagelog store --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct StoreOutput {
    /// How much of the objects is kept on this disk. It is null if they are not in a bucket.
    cache_bytes: Option<u64>,
    /// The folder or the `s3://` URL at which the objects live.
    place: String,
    /// The number of objects that this command uploaded.
    uploaded: usize,
}

impl StoreArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let mut ledger = common.open()?;
        ledger.check_local()?;
        let mut uploaded = 0;
        if let Some(url) = &self.url {
            uploaded = self.move_objects(&ledger, url)?;
            notice::note(format_args!("uploaded {}", text::count(uploaded, "object")));
            // A ledger learns where its objects are when it is opened.
            ledger = common.open()?;
        }

        let output = StoreOutput::of(&ledger, uploaded);
        if common.json {
            terminal::json(&output);
        } else if let Some(cache_bytes) = output.cache_bytes {
            terminal::line(format_args!("{}, with a cache of {}", output.place, HumanBytes(cache_bytes)));
        } else {
            terminal::line(output.place);
        }
        Ok(Exit::Success)
    }

    /// Returns the number of objects that had to be uploaded.
    fn move_objects(&self, ledger: &Ledger, url: &str) -> Result<usize> {
        let present_cache_bytes = ledger.objects().home().map(|home| home.cache_bytes);
        let cache_bytes = self.cache.or(present_cache_bytes).unwrap_or(DEFAULT_CACHE_BYTES);
        let _activity = Activity::start("uploading");
        ledger.move_objects(Home { bucket: Bucket::at(url)?, cache_bytes }, self.take_over)
    }
}

impl StoreOutput {
    fn of(ledger: &Ledger, uploaded: usize) -> Self {
        match ledger.objects().home() {
            Some(home) => {
                Self { cache_bytes: Some(home.cache_bytes), place: home.bucket.to_string(), uploaded }
            }
            None => Self {
                cache_bytes: None,
                place: ledger.folder().join("objects").display().to_string(),
                uploaded,
            },
        }
    }
}
