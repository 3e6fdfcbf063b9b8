//! Checks the addresses of servers as users type them.

use std::path::Path;

use reqwest::Url;

use super::HttpError;
use crate::base::error::Result;

pub fn is_url(text: &str) -> bool {
    text.starts_with("http://") || text.starts_with("https://")
}

/// Refuses `HOST:PORT…` as the name of a folder that is not there. The user has most likely left out `https://`.
pub fn check_has_scheme(place: &str) -> Result<()> {
    if starts_with_host_and_port(place) && !Path::new(place).exists() {
        return Err(HttpError::NoScheme { place: place.to_owned() }.into());
    }
    Ok(())
}

fn starts_with_host_and_port(place: &str) -> bool {
    let address = place.split('/').next().unwrap_or(place);
    let Some((host, port)) = address.rsplit_once(':') else { return false };
    let is_host = host == "localhost" || host.contains('.') || host.starts_with('[');
    is_host && port.parse::<u16>().is_ok()
}

/// Parses a URL to which paths will be joined. The result ends with a slash, so that joining keeps all of it.
pub fn parse_prefix(text: &str) -> Result<Url> {
    if !is_url(text) {
        return Err(HttpError::BadPrefix.into());
    }
    let with_slash = format!("{}/", text.trim_end_matches('/'));
    let url = Url::parse(&with_slash).map_err(|_| HttpError::BadPrefix)?;
    if url.query().is_some() || url.fragment().is_some() || url.password().is_some() {
        return Err(HttpError::BadPrefix.into());
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_ends_with_exactly_one_slash() {
        for text in ["https://lab.example/a", "https://lab.example/a//"] {
            assert_eq!(parse_prefix(text).unwrap().as_str(), "https://lab.example/a/");
        }
    }

    #[test]
    fn a_prefix_is_http_and_has_no_query_fragment_or_password() {
        for text in ["ftp://h", "h/a", "http://", "http://h?a=1", "http://h#a", "http://user:word@h"] {
            let error = parse_prefix(text).unwrap_err();
            assert!(matches!(error.fact(), Some(HttpError::BadPrefix)), "{text}");
        }
    }

    #[test]
    fn an_address_without_a_scheme_is_not_taken_for_a_folder() {
        for place in ["localhost:8080", "lab.example:443/ledger", "[::1]:80"] {
            assert!(check_has_scheme(place).is_err(), "{place}");
        }
        for place in ["ledger", "run:1", "./lab.example:443", "lab.example:99999"] {
            assert!(check_has_scheme(place).is_ok(), "{place}");
        }
    }
}
