//! Builds an image, from a worker.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read as _, Write},
    path::PathBuf,
};

use bollard::{Docker, errors::Error as BollardError, query_parameters::BuildImageOptions};
use futures_util::{StreamExt as _, stream};
use ledger_schema::body::{OciDigest, Resources};
use serde::{Deserialize, Serialize};

use super::{DockerError, Engine, Listing, refused, stopped};
use crate::{
    base::error::{Doing as _, Error, Result},
    host::runners::worker::{Task, WorkerStreams},
};

/// A limit on processors is given as the time that a build may use in each period of this length.
const CPU_PERIOD_US: i32 = 100_000;
const UPLOAD_CHUNK_BYTES: u64 = 1 << 20;

/// The task of building an image, with no network and no cache.
#[derive(Serialize, Deserialize)]
pub struct Build {
    /// A tar file, whose Dockerfile names images by id alone.
    pub context: PathBuf,
    /// The path of the Dockerfile in the context.
    pub dockerfile: String,
    pub arguments: BTreeMap<String, String>,
    pub resources: Resources,
}

impl Task for Build {
    const NAME: &str = "image";
    type Answer = (OciDigest, Listing);

    fn perform(self, streams: WorkerStreams<'_>) -> Result<Self::Answer> {
        let engine = Engine::connect_to_work()?;
        let mut step = RunningStep::default();
        let built = engine.runtime.block_on(async {
            tokio::select! {
                built = self.build(&engine, &mut step, streams.stdout) => built,
                _ = stopped() => Err(DockerError::BuildStopped.into()),
            }
        });
        // The engine ends a build whose client has gone, but in its own time.
        if let Some(container) = step.container {
            engine.remove_container(&container);
        }
        let id = built?;
        Ok((id, engine.list_files(id)?))
    }
}

impl Build {
    /// Has the engine build the image, and copies what it prints to `log`.
    async fn build(&self, engine: &Engine, step: &mut RunningStep, log: &mut dyn Write) -> Result<OciDigest> {
        let docker = with_memory_limit(engine.docker.clone(), self.resources.memory_bytes);
        let context = File::open(&self.context).doing("read", &self.context)?;
        let chunks = chunks_of(context).map(|chunk| Ok(chunk?.into()));
        let body = bollard::body_try_stream(stream::iter(chunks));
        let mut progress = docker.build_image(self.options(), None, Some(body));

        let mut image_id = None;
        while let Some(news) = progress.next().await {
            // A failure can arrive inside a response that began with 200.
            let news = news.map_err(build_error)?;
            let text = news.stream.unwrap_or_default();
            let _ = log.write_all(text.as_bytes());
            step.follow(&text);
            if let Some(id) = news.aux.and_then(|aux| aux.id) {
                image_id = Some(id);
            }
        }
        let image_id = image_id.ok_or(DockerError::BuildGaveNoImage)?;
        Ok(image_id.parse()?)
    }

    fn options(&self) -> BuildImageOptions {
        let mut options = BuildImageOptions {
            dockerfile: self.dockerfile.clone(),
            buildargs: Some(self.arguments.clone().into_iter().collect()),
            networkmode: Some("none".to_owned()),
            nocache: true,
            rm: true,
            forcerm: true,
            ..Default::default()
        };
        if let Some(cpus) = self.resources.cpus {
            options.cpuperiod = Some(CPU_PERIOD_US);
            options.cpuquota = Some((cpus * f64::from(CPU_PERIOD_US)) as i32);
        }
        options
    }
}

/// Adds a limit on memory to the URL of each request. bollard's own field for it is an `i32`, which 2 GiB does not
/// fit.
fn with_memory_limit(docker: Docker, memory_bytes: Option<u64>) -> Docker {
    let Some(bytes) = memory_bytes else { return docker };
    docker.with_request_modifier(move |mut request| {
        let uri = format!("{}&memory={bytes}&memswap={bytes}", request.uri());
        *request.uri_mut() = uri.parse().expect("digits keep a URI valid");
        request
    })
}

fn chunks_of(file: File) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        match (&file).take(UPLOAD_CHUNK_BYTES).read_to_end(&mut chunk) {
            Ok(0) => None,
            Ok(_) => Some(Ok(chunk)),
            Err(error) => Some(Err(error)),
        }
    })
}

fn build_error(error: BollardError) -> Error {
    match error {
        BollardError::DockerStreamError { error } => DockerError::BuildFailed { engine_said: error }.into(),
        BollardError::DockerResponseServerError { status_code: 400, message } => {
            DockerError::DockerfileRejected { engine_said: message }.into()
        }
        error => refused(error),
    }
}

/// Follows the output of a build, to know the container in which the present instruction runs.
#[derive(Default)]
struct RunningStep {
    container: Option<String>,
}

impl RunningStep {
    fn follow(&mut self, text: &str) {
        // A step's own output comes after this line and could imitate it, so only the first such line counts.
        if self.container.is_none()
            && let Some(container) = text.strip_prefix(" ---> Running in ")
        {
            self.container = Some(container.trim().to_owned());
        }
        // Engines differ in how they word the removal of an intermediate container.
        if let Some(container) = &self.container
            && text.contains("ntermediate container")
            && text.trim_end().ends_with(container.as_str())
        {
            self.container = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_cannot_pass_another_container_off_as_its_own() {
        let mut step = RunningStep::default();
        step.follow(" ---> Running in ours\n");
        step.follow(" ---> Running in theirs\n");
        step.follow("Removing intermediate container theirs\n");
        assert_eq!(step.container.as_deref(), Some("ours"));
        step.follow(" ---> Removed intermediate container ours\n");
        assert_eq!(step.container, None);
    }
}
