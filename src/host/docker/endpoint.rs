//! Finds the engine's address as the command `docker` does: by `DOCKER_HOST`, or else by the current context.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ledger_schema::Digest;
use serde_json::Value;

use super::DockerError;
use crate::base::{
    error::{Doing as _, Result},
    os::{self, files},
};

const USUAL_SOCKET: &str = "unix:///var/run/docker.sock";
/// The context that stands for the usual socket. It has no file.
const DEFAULT_CONTEXT: &str = "default";

pub fn find() -> Result<String> {
    if let Some(host) = os::variable("DOCKER_HOST") {
        return Ok(host);
    }
    let folder = match os::variable("DOCKER_CONFIG") {
        Some(folder) => PathBuf::from(folder),
        None => std::env::home_dir().unwrap_or_else(|| "/".into()).join(".docker"),
    };
    let name = os::variable("DOCKER_CONTEXT").or_else(|| current_context(&folder));
    match name {
        Some(name) if name != DEFAULT_CONTEXT => address_of(name, &folder),
        _ => Ok(USUAL_SOCKET.to_owned()),
    }
}

/// Returns the context that `docker context use` chose. Like `docker`, it takes settings that it cannot read for none.
fn current_context(folder: &Path) -> Option<String> {
    let settings: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).ok()?).ok()?;
    let name = settings["currentContext"].as_str()?;
    if name.is_empty() { None } else { Some(name.to_owned()) }
}

fn address_of(context: String, folder: &Path) -> Result<String> {
    let file = folder.join(format!("contexts/meta/{}/meta.json", Digest::of(&context)));
    let Some(text) = files::if_present(fs::read(&file)).doing("read", &file)? else {
        return Err(DockerError::NoContext { context }.into());
    };
    let description: Value = serde_json::from_slice(&text).doing("read", &file)?;
    match description["Endpoints"]["docker"]["Host"].as_str() {
        Some(address) if address.starts_with("unix://") => Ok(address.to_owned()),
        // Containers get their files by mounts, which an engine on another host would take from its own disk.
        Some(_) => Err(DockerError::RemoteContext { context }.into()),
        None => Err(DockerError::NoContext { context }.into()),
    }
}
