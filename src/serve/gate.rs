//! What every request must pass: the limit on the rate of its address, and the token.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse as _, Response},
};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::Digest;

use super::{Denial, Server};

pub struct Gate {
    /// Only the token's digest is compared, so that the time of a comparison tells nothing about the token.
    token_digest: Option<Digest>,
    most_per_second: u32,
    this_second: Mutex<RequestCounts>,
}

/// The number of requests that each address has sent since a moment.
struct RequestCounts {
    since: Instant,
    by_address: HashMap<IpAddr, u32>,
}

impl RequestCounts {
    fn from_now() -> Self {
        Self { since: Instant::now(), by_address: HashMap::new() }
    }
}

impl Gate {
    /// `most_per_second` is the number of requests that one address may send in a second.
    pub fn new(token: Option<&str>, most_per_second: u32) -> Self {
        Self {
            token_digest: token.map(Digest::of),
            most_per_second,
            this_second: Mutex::new(RequestCounts::from_now()),
        }
    }

    fn check(&self, address: IpAddr, path: &str, headers: &HeaderMap) -> Result<(), Denial> {
        self.check_rate(address)?;
        // Whatever watches the server needs no token to see that it is up.
        if path == "/health" {
            return Ok(());
        }
        self.check_access(headers)
    }

    fn check_rate(&self, address: IpAddr) -> Result<(), Denial> {
        let mut counts = self.this_second.lock().unwrap();
        if counts.since.elapsed() >= Duration::from_secs(1) {
            *counts = RequestCounts::from_now();
        }
        let requests = counts.by_address.entry(address).or_default();
        *requests += 1;
        if *requests > self.most_per_second {
            return Err(Denial::TooManyRequests { most_per_second: self.most_per_second });
        }
        Ok(())
    }

    fn check_access(&self, headers: &HeaderMap) -> Result<(), Denial> {
        if let Some(expected) = self.token_digest {
            let offered = offered_token(header_text(headers, header::AUTHORIZATION));
            if offered.map(Digest::of) != Some(expected) {
                return Err(Denial::BadToken);
            }
        } else if !is_loopback(header_text(headers, header::HOST)) {
            // A web page could point a name of its own at loopback, and so read the ledger through a browser.
            return Err(Denial::NotLocalhost);
        }
        Ok(())
    }
}

/// Returns a header's value, or an empty text if it is absent or not ASCII.
fn header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Returns the token in an `Authorization` header. A program sends it as a bearer token. A browser sends it as the
/// password of basic authentication, with any user name.
fn offered_token(authorization: &str) -> Option<String> {
    let (scheme, credentials) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.to_owned());
    }
    let login = String::from_utf8(BASE64_STANDARD.decode(credentials).ok()?).ok()?;
    let (_user, password) = login.split_once(':')?;
    Some(password.to_owned())
}

/// Says whether a `Host` header names this machine in a way that no DNS server can change.
fn is_loopback(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host();
    name == "localhost"
        || name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// The middleware around every route, which lets a request through the gate or refuses it.
pub async fn pass(
    State(server): State<Arc<Server>>,
    Extension(address): Extension<IpAddr>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match server.gate.check(address, request.uri().path(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(denial) => denial.into_response(),
    };
    // An object is anyone's bytes, and a browser must never take it for a page.
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    server.metrics.count_request(response.status());
    response
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    fn admits(gate: &Gate, name: HeaderName, value: &str) -> bool {
        gate.check_access(&HeaderMap::from_iter([(name, value.parse().unwrap())])).is_ok()
    }

    #[test]
    fn the_token_counts_as_a_bearer_token_or_as_a_password() {
        let gate = Gate::new(Some("secret"), 100);
        let basic = |login: &str| format!("Basic {}", BASE64_STANDARD.encode(login));
        assert!(admits(&gate, header::AUTHORIZATION, "bearer secret"));
        assert!(admits(&gate, header::AUTHORIZATION, &basic("anyone:secret")));
        for wrong in ["Bearer other", "Bearer ", "secret", &basic("secret:"), &basic("secret")] {
            assert!(!admits(&gate, header::AUTHORIZATION, wrong), "{wrong}");
        }
        assert!(!admits(&gate, header::HOST, "localhost"));
    }

    #[test]
    fn with_no_token_the_host_must_be_loopback() {
        let gate = Gate::new(None, 100);
        for host in ["localhost:7379", "127.0.0.1", "[::1]:7379"] {
            assert!(admits(&gate, header::HOST, host), "{host}");
        }
        for host in ["localhost.example", "127.0.0.1.example:7379", ""] {
            assert!(!admits(&gate, header::HOST, host), "{host}");
        }
    }

    #[test]
    fn each_address_has_a_rate_of_its_own() {
        let gate = Gate::new(None, 1);
        // The second does not end while the test runs.
        gate.this_second.lock().unwrap().since += Duration::from_secs(3600);
        assert!(gate.check_rate(Ipv4Addr::LOCALHOST.into()).is_ok());
        assert!(gate.check_rate(Ipv4Addr::LOCALHOST.into()).is_err());
        assert!(gate.check_rate(Ipv6Addr::LOCALHOST.into()).is_ok());
    }
}
