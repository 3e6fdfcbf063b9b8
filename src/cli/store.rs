use indicatif::HumanBytes;
use serde_json::json;

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Exit, Result},
        notice,
        notice::Activity,
        quantity, text,
    },
    store::{bucket::Bucket, objects::Home},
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

impl StoreArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let (mut ledger, mut uploaded) = (common.open()?, 0);
        ledger.check_local()?;
        if let Some(url) = &self.url {
            let before = ledger.objects().home().map(|home| home.cache_bytes);
            let cache_bytes = self.cache.or(before).unwrap_or(DEFAULT_CACHE_BYTES);
            let activity = Activity::start("uploading");
            uploaded = ledger.move_objects(Home { bucket: Bucket::at(url)?, cache_bytes }, self.take_over)?;
            drop(activity);
            notice::note(format_args!("uploaded {}", text::count(uploaded, "object")));
            ledger = common.open()?;
        }
        let home = ledger.objects().home();
        let place = home
            .map_or(ledger.folder().join("objects").display().to_string(), |home| home.bucket.to_string());
        match (common.json, home.map(|home| home.cache_bytes)) {
            (true, cache) => {
                terminal::json(&json!({ "place": place, "cache_bytes": cache, "uploaded": uploaded }))
            }
            (false, Some(cache)) => {
                terminal::line(format_args!("{place}, with a cache of {}", HumanBytes(cache)))
            }
            (false, None) => terminal::line(place),
        }
        Ok(Exit::Success)
    }
}
