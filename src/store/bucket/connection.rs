//! Sets up the S3 client from the environment.

use std::time::Duration;

use object_store::{
    ClientConfigKey, ClientOptions, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
        ReqwestConnector,
    },
};

use super::BucketError;
use crate::{
    base::{error::Result, os},
    host::http,
};

/// Says whether the variables give the client a whole way to its credentials. With only a part of one, or none, it
/// would try a metadata address that only EC2 has.
fn has_credentials(variable: impl Fn(&str) -> Option<String>) -> bool {
    const SOURCES: [&[&str]; 5] = [
        // The client itself refuses a key that lacks its secret.
        &["AWS_ACCESS_KEY_ID"],
        &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
        &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
        &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
        &["AWS_METADATA_ENDPOINT"],
    ];
    let skip_signature = variable("AWS_SKIP_SIGNATURE").unwrap_or_default().to_lowercase();
    let needs_none = ["1", "true", "on", "yes", "y"].contains(&skip_signature.as_str());
    needs_none || SOURCES.iter().any(|names| names.iter().all(|name| variable(name).is_some()))
}

/// Makes a client for the named bucket. No request is sent yet.
pub(super) fn connect(bucket: &str) -> Result<AmazonS3> {
    if !has_credentials(os::variable) {
        return Err(BucketError::NoCredentials.into());
    }
    let builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_http_connector(RetryingConnector)
        // Only an endpoint that the user wrote can start with http.
        .with_allow_http(true)
        // A transfer may take hours, but must not stand still.
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "30days")
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), "10min")
        .with_retry(RetryConfig { retry_timeout: Duration::MAX, ..RetryConfig::default() });
    for key in [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint] {
        if let Some(endpoint) = builder.get_config_value(&key) {
            http::parse_prefix(&endpoint).map_err(|error| error.at("AWS_ENDPOINT_URL"))?;
        }
    }
    builder.build().map_err(|error| BucketError::BadSettings { source: error.into() }.into())
}

/// Makes `object_store` retry after every broken connection.
///
/// By itself it gives up on one that closes just as it is taken from the pool, and on any that breaks as an upload in
/// parts begins. All our requests can be repeated: a name in a bucket only ever gets the same bytes, or a later
/// checkpoint.
#[derive(Debug)]
struct RetryingConnector;

impl HttpConnector for RetryingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(RetryingConnection(client)))
    }
}

#[derive(Debug)]
struct RetryingConnection(HttpClient);

#[async_trait::async_trait]
impl HttpService for RetryingConnection {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.0.execute(request).await.map_err(|error| match error.kind() {
            // `object_store` always retries an error of the kind `Request`.
            HttpErrorKind::Unknown | HttpErrorKind::Interrupted => {
                HttpError::new(HttpErrorKind::Request, error)
            }
            _ => error,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No client is made here, so that a fault cannot send a request to a metadata address.
    fn is_enough(set: &[&str], value: &str) -> bool {
        has_credentials(|name| set.contains(&name).then(|| value.to_owned()))
    }

    #[test]
    fn half_a_source_of_credentials_is_none() {
        assert!(!is_enough(&[], "x"));
        assert!(!is_enough(&["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"], "x"));
        assert!(is_enough(&["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"], "x"));
        assert!(!is_enough(&["AWS_SKIP_SIGNATURE"], "false"));
        assert!(is_enough(&["AWS_SKIP_SIGNATURE"], "True"));
    }
}
