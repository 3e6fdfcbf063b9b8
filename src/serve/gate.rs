//! What every request must pass: the rate of its address, and the token.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse as _, Response},
};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::Digest;

use super::{Denial, Server};

pub struct Gate {
    /// Its digest, so that the time of a comparison tells nothing.
    token: Option<Digest>,
    most_a_second: u32,
    /// When this second began, and each address's requests in it.
    second: Mutex<(Instant, HashMap<IpAddr, u32>)>,
}

impl Gate {
    pub fn new(token: Option<&str>, most_a_second: u32) -> Self {
        Self {
            token: token.map(Digest::of),
            most_a_second,
            second: Mutex::new((Instant::now(), HashMap::new())),
        }
    }

    fn check_rate(&self, address: IpAddr) -> Result<(), Denial> {
        let mut second = self.second.lock().unwrap();
        if second.0.elapsed() >= Duration::from_secs(1) {
            *second = (Instant::now(), HashMap::new());
        }
        let requests = second.1.entry(address).or_default();
        *requests += 1;
        let too_many = || format!("it takes {} requests a second from one address", self.most_a_second);
        (*requests <= self.most_a_second)
            .then_some(())
            .ok_or_else(|| Denial::new(StatusCode::TOO_MANY_REQUESTS, too_many()))
    }

    fn check_access(&self, headers: &HeaderMap) -> Result<(), Denial> {
        let field =
            |name| headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok()).unwrap_or_default();
        match self.token {
            Some(token) if offered(field(header::AUTHORIZATION)) == Some(token) => Ok(()),
            Some(_) => Err(Denial::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong")
                .old_hint("set STAGELOG_TOKEN to what the server's --token-file holds")),
            // A web page could point a name of its own at loopback, and so read the ledger through a browser.
            None if is_loopback(field(header::HOST)) => Ok(()),
            None => Err(Denial::new(StatusCode::FORBIDDEN, "with no token, it answers only as localhost")
                .old_hint("start it with --token-file")),
        }
    }
}

fn offered(authorization: &str) -> Option<Digest> {
    match authorization.split_once(' ')? {
        (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => Some(Digest::of(token)),
        (_, pair) => {
            Some(Digest::of(String::from_utf8(BASE64_STANDARD.decode(pair).ok()?).ok()?.split_once(':')?.1))
        }
    }
}

fn is_loopback(host: &str) -> bool {
    let is_it = |name: &str| {
        name == "localhost"
            || name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
    };
    host.parse::<Authority>().is_ok_and(|authority| is_it(authority.host()))
}

pub async fn pass(
    State(server): State<Arc<Server>>,
    Extension(address): Extension<IpAddr>,
    request: Request,
    next: Next,
) -> Response {
    let is_open = request.uri().path() == "/health";
    let passed = server
        .gate
        .check_rate(address)
        .and_then(|()| if is_open { Ok(()) } else { server.gate.check_access(request.headers()) });
    let mut response = match passed {
        Ok(()) => next.run(request).await,
        Err(denial) => denial.into_response(),
    };
    // An object is anyone's bytes, and must never be taken for a page.
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));

    let (metrics, status) = (&server.metrics, response.status());
    let is_deferred = crate::host::download::is_passing(status);
    metrics.requests.fetch_add(1, Relaxed);
    metrics.deferred.fetch_add(is_deferred.into(), Relaxed);
    metrics.refused.fetch_add(
        (status.is_client_error() && !is_deferred && status != StatusCode::NOT_FOUND).into(),
        Relaxed,
    );
    response
}
