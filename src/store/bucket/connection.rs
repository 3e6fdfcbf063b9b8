//! Has `object_store` retry after every broken connection.
//!
//! By itself it gives up on one that closes just as it is taken from the pool, and on any that breaks as an upload in
//! parts begins. All our requests can be repeated: a name in a bucket only ever gets the same bytes, or a later checkpoint.

use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
        ReqwestConnector,
    },
};

#[derive(Debug)]
pub struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Connection(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Connection(HttpClient);

#[async_trait::async_trait]
impl HttpService for Connection {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.0.execute(request).await.map_err(|error| match error.kind() {
            HttpErrorKind::Unknown | HttpErrorKind::Interrupted => {
                HttpError::new(HttpErrorKind::Request, error)
            }
            _ => error,
        })
    }
}
