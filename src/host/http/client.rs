//! Makes HTTP clients, all with the same timeouts and the same rules for redirects.

use std::time::Duration;

use reqwest::{Client, ClientBuilder, Url, blocking, redirect};

use super::HttpError;
use crate::base::error::Result;

/// How long a server may be silent.
const PATIENCE: Duration = Duration::from_secs(60);
const MOST_REDIRECTS: usize = 10;

/// Makes a client whose calls block, for the server at `url`.
pub fn blocking_client(url: &Url) -> Result<blocking::Client> {
    client(url, |builder| blocking::ClientBuilder::from(builder).timeout(PATIENCE).build())
}

/// Makes a client for the server at `url`. Its requests may take any time, as long as bytes keep arriving.
pub fn async_client(url: &Url) -> Result<Client> {
    client(url, |builder| builder.read_timeout(PATIENCE).build())
}

fn client<C>(url: &Url, build: impl Fn(ClientBuilder) -> reqwest::Result<C>) -> Result<C> {
    if let Ok(client) = build(builder()) {
        return Ok(client);
    }
    // Building fails on a host that has no root certificates. Plain HTTP can do without them.
    if url.scheme() != "http" {
        return Err(HttpError::NoCertificates.into());
    }
    let client = build(builder().tls_certs_only([])).map_err(HttpError::NoClient)?;
    Ok(client)
}

fn builder() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("stagelog/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::custom(judge_redirect))
        .referer(false)
        .connect_timeout(PATIENCE)
}

fn judge_redirect(redirect: redirect::Attempt<'_>) -> redirect::Action {
    let visited = redirect.previous();
    if visited.len() > MOST_REDIRECTS {
        return redirect.error("it redirects in a circle");
    }
    let was_secure = visited.last().is_some_and(|url| url.scheme() == "https");
    if was_secure && redirect.url().scheme() != "https" {
        return redirect.error("it redirects from https to http");
    }
    redirect.follow()
}

/// Says why a request failed. Only the innermost cause is told, because the outer ones name the URL, and the URL of
/// a redirect may hold a token.
pub fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut innermost: &dyn std::error::Error = &error;
    while let Some(source) = innermost.source() {
        innermost = source;
    }
    innermost.to_string()
}
