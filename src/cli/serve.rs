use std::{
    net::{TcpListener, ToSocketAddrs as _},
    num::NonZeroU32,
    path::PathBuf,
};

use ledger_schema::body::Role;
use serde_json::json;

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Doing as _, Error, Exit, Result},
        os::files,
        quantity,
    },
    serve,
    serve::{Gate, Server},
    store::keys,
};

const SHORTEST_TOKEN: usize = 16;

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

impl ServeArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let (token, tls) = (self.token()?, self.tls_cert.as_ref().zip(self.tls_key.as_ref()));
        let tls = tls.map(|(chain, key)| serve::tls(chain, key)).transpose()?;
        let addresses = self
            .listen
            .to_socket_addrs()
            .map_err(|_| Error::bad_input(format!("{} is not an address with a port", self.listen)))?;
        let addresses: Vec<_> = addresses.collect();
        if !addresses.iter().all(|address| address.ip().is_loopback()) {
            let lack = |what| Error::bad_input(format!("beyond loopback, it needs {what}"));
            token.as_ref().ok_or_else(|| {
                lack("a token").old_hint("run `openssl rand -hex 32 > token`, and pass --token-file token")
            })?;
            (tls.is_some() || self.no_tls).then_some(()).ok_or_else(|| {
                lack("TLS").old_hint("pass --tls-cert and --tls-key, or --no-tls behind a proxy")
            })?;
        }

        let ledger = common.open()?;
        ledger.check_local()?;
        common.writer_as(&ledger, Role::ALL)?.append(Vec::new())?;
        let _sole = ledger.claim_whole()?;
        // With a bucket out of reach, every client would wait.
        ledger.owns_its_objects()?;
        let keys = [keys::require(&common.key_path()?)?]
            .into_iter()
            .chain(common.log_keys()?)
            .map(|key| key.private)
            .collect();
        let listener = TcpListener::bind(&addresses[..])
            .doing("listen on", &self.listen)
            .map_err(|error| error.old_hint("choose another --listen"))?;
        let url = format!(
            "http{}://{}",
            if tls.is_some() { "s" } else { "" },
            listener.local_addr().doing("listen on", &self.listen)?
        );
        let server = Server::new(
            ledger,
            keys,
            Gate::new(token.as_deref(), self.rate.get()),
            self.largest_object,
            super::log::summary,
        );
        server.stop_in_order()?;
        if common.json {
            terminal::json(&json!({ "url": url }))
        } else {
            terminal::line(url)
        }
        server.serve(listener, tls).map_err(Error::unavailable).map(|()| Exit::Success)
    }

    fn token(&self) -> Result<Option<String>> {
        let Some(file) = &self.token_file else { return Ok(None) };
        let token = files::read_text(file)?.trim().to_owned();
        if token.len() < SHORTEST_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::bad_input(format!(
                "{} must hold one word of at least {SHORTEST_TOKEN} ASCII characters",
                file.display()
            ))
            .old_hint("`openssl rand -hex 32` makes one"));
        }
        Ok(Some(token))
    }
}
