//! Builds an image, from a worker.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read as _, Write as _},
    path::PathBuf,
};

use bollard::{errors::Error as DockerError, query_parameters::BuildImageOptions};
use futures_util::{StreamExt as _, stream};
use ledger_schema::body::{OciDigest, Resources};
use serde::{Deserialize, Serialize};

use super::{Container, Engine, Listing, refused, stopped};
use crate::{
    base::error::{Doing as _, Error, Result},
    host::runners::worker::Task,
};

const CPU_PERIOD_US: i32 = 100_000;

#[derive(Serialize, Deserialize)]
pub struct Build {
    /// A tar file, whose Dockerfile names images by id alone.
    pub context: PathBuf,
    pub dockerfile: String,
    pub arguments: BTreeMap<String, String>,
    pub resources: Resources,
}

impl Task for Build {
    const NAME: &str = "image";
    type Answer = (OciDigest, Listing);

    fn perform(self) -> Result<Self::Answer> {
        let engine = Engine::connect_to_work()?;
        let mut step = None;
        let built = engine.runtime.block_on(async {
            tokio::select! {
                built = self.build(&engine, &mut step) => built,
                _ = stopped() => Err(Error::failed("the build was stopped")),
            }
        });
        // The engine ends a build whose client has gone, but in its own time.
        drop(step.map(|id| Container { engine: &engine, id }));
        let id = built?;
        Ok((id, engine.list_files(id)?))
    }
}

impl Build {
    /// `step` is kept at the container of the latest instruction.
    async fn build(self, engine: &Engine, step: &mut Option<String>) -> Result<OciDigest> {
        let quota = self.resources.cpus.map(|cpus| (cpus * f64::from(CPU_PERIOD_US)) as i32);
        let options = BuildImageOptions {
            dockerfile: self.dockerfile,
            buildargs: Some(self.arguments.into_iter().collect()),
            networkmode: Some("none".to_owned()),
            nocache: true,
            rm: true,
            forcerm: true,
            cpuperiod: quota.map(|_| CPU_PERIOD_US),
            cpuquota: quota,
            ..Default::default()
        };
        // bollard's own field for memory is an `i32`, which 2 GiB does not fit.
        let limit = self
            .resources
            .memory_bytes
            .map(|bytes| format!("&memory={bytes}&memswap={bytes}"))
            .unwrap_or_default();
        let docker = engine.docker.clone().with_request_modifier(move |mut request| {
            *request.uri_mut() =
                format!("{}{limit}", request.uri()).parse().expect("digits keep a URI valid");
            request
        });
        let context = File::open(&self.context).doing("read", &self.context)?;
        let chunks = std::iter::from_fn(move || {
            let mut chunk = Vec::new();
            let read = (&context).take(1 << 20).read_to_end(&mut chunk);
            read.map(|length| (length > 0).then(|| chunk.into())).transpose()
        });

        let (mut progress, mut id) =
            (docker.build_image(options, None, Some(bollard::body_try_stream(stream::iter(chunks)))), None);
        while let Some(news) = progress.next().await {
            // A failure can arrive inside a response that began with 200.
            let news = news.map_err(|error| match error {
                DockerError::DockerStreamError { error } => {
                    Error::failed(format!("the build failed: {error}"))
                }
                DockerError::DockerResponseServerError { status_code: 400, message } => {
                    Error::bad_input(message.trim()).old_hint(
                        "the classic builder does not know BuildKit's syntax, such as `<<EOF` and `--mount`",
                    )
                }
                error => refused(error),
            })?;
            let text = news.stream.unwrap_or_default();
            let _ = io::stdout().write_all(text.as_bytes());
            // A step's own output comes after this line, and could imitate it.
            if step.is_none()
                && let Some(container) = text.strip_prefix(" ---> Running in ")
            {
                *step = Some(container.trim().to_owned());
            }
            step.take_if(|container| {
                text.contains("ntermediate container") && text.trim_end().ends_with(container.as_str())
            });
            id = news.aux.and_then(|aux| aux.id).or(id);
        }
        Ok(id.ok_or_else(|| Error::failed("the build gave no image"))?.parse()?)
    }
}
