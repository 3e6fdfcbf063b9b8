//! `stagelog serve`: runs the server of a shared ledger.

use std::{num::NonZeroU32, path::PathBuf};

use ledger_schema::{PrivateKey, body::Role};
use schemars::JsonSchema;
use serde::Serialize;

use super::{CommonOptions, exit::Exit, terminal};
use crate::{
    base::{error::Result, quantity},
    serve,
    serve::{EndpointOptions, Gate, Server, ServerEndpoint, TlsFiles},
    store::keys,
    views::summary,
};

/// Be the one writer of a ledger that many hosts share
///
/// Operators sign on their own hosts, and name this server as their --ledger. Your key signs the checkpoints, and
/// needs only the role log.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  stagelog serve
  stagelog serve --listen 0.0.0.0:7379 --token-file token --tls-cert chain.pem --tls-key tls.pem")]
pub struct ServeArgs {
    /// Where to listen. Beyond loopback, it needs a token, and TLS or --no-tls
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7379")]
    listen: String,
    /// A file with the secret that clients must have in STAGELOG_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The chain of certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Speak plain HTTP beyond loopback, where anyone on the way can read the token and the ledger
    #[arg(long, conflicts_with = "tls_cert")]
    no_tls: bool,
    /// How many requests a second it takes from one address
    #[arg(long, value_name = "N", default_value = "50000")]
    rate: NonZeroU32,
    /// The largest file that it stores
    #[arg(long, value_name = "SIZE", default_value = "1024GiB", value_parser = quantity::parse_size)]
    largest_object: u64,
}

/// What `stagelog serve --json` prints once it listens.
#[derive(Serialize, JsonSchema)]
pub struct ServeOutput {
    /// The URL that clients name as their `--ledger`.
    url: String,
}

impl ServeArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let endpoint = ServerEndpoint::new(&self.endpoint_options())?;
        let ledger = common.open()?;
        ledger.check_local()?;
        let _sole_server = serve::reserve(&common.writer_as(&ledger, Role::ALL)?)?;
        let keys = checkpoint_keys(common)?;
        let port = endpoint.bind()?;
        let gate = Gate::new(endpoint.token(), self.rate.get());
        let server = Server::new(ledger, keys, gate, self.largest_object, summary::summary);
        server.stop_in_order()?;

        if common.json {
            terminal::json(&ServeOutput { url: port.url.clone() });
        } else {
            terminal::line(&port.url);
        }
        server.serve(port)?;
        Ok(Exit::Success)
    }

    fn endpoint_options(&self) -> EndpointOptions<'_> {
        // clap makes sure that --tls-cert and --tls-key come together.
        let tls = match (&self.tls_cert, &self.tls_key) {
            (Some(certificate_chain), Some(private_key)) => Some(TlsFiles { certificate_chain, private_key }),
            _ => None,
        };
        EndpointOptions {
            listen: &self.listen,
            token_file: self.token_file.as_deref(),
            tls,
            allows_plain_http: self.no_tls,
        }
    }
}

/// Reads the user's key and each --log-key. Those that have the role log sign the checkpoints.
fn checkpoint_keys(common: &CommonOptions) -> Result<Vec<PrivateKey>> {
    let mut private_keys = vec![keys::require(&common.key_path()?)?.private];
    private_keys.extend(common.log_keys()?.into_iter().map(|key| key.private));
    Ok(private_keys)
}
