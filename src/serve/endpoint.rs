//! Decides where a server listens, and with which token and certificate.
//!
//! Invariant: beyond loopback, a server has a token, and has TLS unless the user has said otherwise.

use std::{
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    path::Path,
    sync::Arc,
};

use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
    },
};

use super::ServeError;
use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

pub(super) const SHORTEST_TOKEN_BYTES: usize = 16;

/// What the user has asked of the endpoint.
pub struct EndpointOptions<'a> {
    /// A host and a port.
    pub listen: &'a str,
    pub token_file: Option<&'a Path>,
    pub tls: Option<TlsFiles<'a>>,
    /// Whether plain HTTP may be spoken beyond loopback.
    pub allows_plain_http: bool,
}

/// The files for TLS, both in PEM.
pub struct TlsFiles<'a> {
    pub certificate_chain: &'a Path,
    pub private_key: &'a Path,
}

/// An endpoint that is safe to listen on. Its port is not taken yet.
pub struct ServerEndpoint {
    /// The address as the user wrote it.
    listen: String,
    addresses: Vec<SocketAddr>,
    token: Option<String>,
    tls: Option<TlsAcceptor>,
}

/// A port that is taken, and on which clients can begin to wait.
pub struct BoundPort {
    pub url: String,
    pub(super) listener: TcpListener,
    pub(super) tls: Option<TlsAcceptor>,
}

impl ServerEndpoint {
    pub fn new(options: &EndpointOptions<'_>) -> Result<Self> {
        let token = options.token_file.map(read_token).transpose()?;
        let tls = options.tls.as_ref().map(read_tls).transpose()?;
        let listen = options.listen.to_owned();
        let Ok(addresses) = listen.to_socket_addrs() else {
            return Err(ServeError::BadAddress { address: listen }.into());
        };
        let addresses: Vec<_> = addresses.collect();

        let is_exposed = addresses.iter().any(|address| !address.ip().is_loopback());
        if is_exposed && token.is_none() {
            return Err(ServeError::ExposedWithoutToken.into());
        }
        if is_exposed && tls.is_none() && !options.allows_plain_http {
            return Err(ServeError::ExposedWithoutTls.into());
        }
        Ok(Self { listen, addresses, token, tls })
    }

    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    pub fn bind(&self) -> Result<BoundPort> {
        // The addresses that were checked are used, since the name might resolve to others by now.
        BoundPort::bind(&self.addresses[..], &self.listen, self.tls.clone())
    }
}

impl BoundPort {
    /// Takes a port for plain HTTP, with no checks. That is enough for a witness, which has nothing to hide.
    pub fn plain(listen: &str) -> Result<Self> {
        Self::bind(listen, listen, None)
    }

    fn bind(addresses: impl ToSocketAddrs, listen: &str, tls: Option<TlsAcceptor>) -> Result<Self> {
        let listener = TcpListener::bind(addresses)
            .map_err(|source| ServeError::CannotListen { address: listen.to_owned(), source })?;
        // If the user asked for port 0, only the listener knows which it got.
        let address = listener.local_addr().doing("listen on", listen)?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        Ok(Self { url: format!("{scheme}://{address}"), listener, tls })
    }
}

fn read_token(file: &Path) -> Result<String> {
    let token = files::read_text(file)?.trim().to_owned();
    if token.len() < SHORTEST_TOKEN_BYTES || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(ServeError::WeakToken { file: file.to_owned() }.into());
    }
    Ok(token)
}

fn read_tls(tls: &TlsFiles<'_>) -> Result<TlsAcceptor> {
    let chain = files::read_text(tls.certificate_chain)?;
    let chain = match CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if !chain.is_empty() => chain,
        _ => return Err(ServeError::NoCertificate { file: tls.certificate_chain.to_owned() }.into()),
    };
    let Ok(key) = PrivateKeyDer::from_pem_slice(files::read_text(tls.private_key)?.as_bytes()) else {
        return Err(ServeError::NoTlsKey { file: tls.private_key.to_owned() }.into());
    };
    let config = tls_config(chain, key).map_err(|source| ServeError::UnusableCertificate { source })?;
    Ok(TlsAcceptor::from(Arc::new(config)))
}

fn tls_config(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<ServerConfig, rustls::Error> {
    ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks an endpoint without TLS. No port is taken.
    fn refusal(listen: &str, token: Option<&str>, allows_plain_http: bool) -> Option<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, token.unwrap_or_default()).unwrap();
        let token_file = token.and(Some(file.path()));
        let checked =
            ServerEndpoint::new(&EndpointOptions { listen, token_file, tls: None, allows_plain_http });
        checked.err().map(|error| error.to_string())
    }

    #[test]
    fn beyond_loopback_a_token_is_needed_and_only_tls_can_be_waived() {
        let token = Some("0123456789abcdef\n");
        assert_eq!(refusal("127.0.0.1:0", None, false), None);
        assert_eq!(refusal("0.0.0.0:0", None, true).unwrap(), "beyond loopback, it needs a token");
        assert_eq!(refusal("0.0.0.0:0", token, false).unwrap(), "beyond loopback, it needs TLS");
        assert_eq!(refusal("0.0.0.0:0", token, true), None);
    }

    #[test]
    fn a_token_is_one_long_word() {
        for token in ["0123456789abcde", "01234567 89abcdef"] {
            assert!(refusal("127.0.0.1:0", Some(token), false).unwrap().contains("must hold one word"));
        }
    }
}
