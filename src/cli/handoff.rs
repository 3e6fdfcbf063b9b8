use std::path::{Path, PathBuf};

use ledger_schema::{
    Draft,
    body::{HandoffReceived, Rebuild},
};
use serde_json::json;

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Doing as _, Error, Exit, Result},
        notice::Activity,
        os::{files, signals},
        project::{Project, working_folder},
        text::count,
    },
    host::{environment, runners::Launch},
    kinds::handoff::{Receipt, Receiver, SIGNATURE_SUFFIX, Signed, manifest::Manifest},
    store::keys,
    views::tone::Tone,
};

const WIDTH: usize = 8;

/// Take over a training run that a handoff stage froze
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  stagelog handoff receive handoff --trust sender.key")]
pub enum HandoffArgs {
    Receive(Receive),
}

/// Check a hand-off, unpack its code, and hold the data here against its manifest
///
/// It lists all that is missing, extra or changed, and appends the result to this host's ledger.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stagelog handoff receive handoff --trust sender.key --allow-commands")]
pub struct Receive {
    /// The folder that holds manifest.json
    #[arg(default_value = "handoff")]
    folder: PathBuf,
    /// The key that must have signed it, or a file that holds that [default: your own]
    #[arg(long, value_name = "KEY")]
    trust: Option<String>,
    /// Its signature [default: FOLDER.sig]
    #[arg(long, value_name = "FILE")]
    signature: Option<PathBuf>,
    /// Where the payload is, and the code goes
    #[arg(long, value_name = "DIR", default_value = ".")]
    into: PathBuf,
    /// Run a rebuild command that someone else's key signed, with your rights
    #[arg(long)]
    allow_commands: bool,
    /// List extra files, but do not fail for them
    #[arg(long)]
    allow_extra: bool,
    /// Move files out of the way that differ from the code
    #[arg(long)]
    set_aside: bool,
}

impl HandoffArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let Self::Receive(receive) = self;
        receive.execute(common)
    }
}

impl Receive {
    fn execute(self, common: &CommonOptions) -> Result<Exit> {
        let signature = self.signature.clone().map_or_else(|| beside(&self.folder), Ok)?;
        let own_key = keys::load(&common.key_path()?)?.map(|key| key.private.public());
        let trusted = self.trust.as_deref().map(keys::trusted).transpose()?.or(own_key);
        let signed = Signed::open(&self.folder, &signature, trusted)?;

        let ledger = common.open_or_create(&common.ledger_folder(None)?)?;
        let (writer, project) =
            (common.writer(&ledger)?, Project::around(&working_folder()?, ledger.folder())?);
        files::create_folder(&self.into)?;
        signals::watch()?;
        let activity = Activity::start("receiving");
        let receiver = Receiver {
            signed: &signed,
            folder: &self.folder,
            signature: &signature,
            into: &self.into,
            ledger: &ledger,
            allow_commands: self.allow_commands || trusted == own_key,
            allow_extra: self.allow_extra,
            set_aside: self.set_aside,
        };
        let receipt = receiver.receive()?;
        drop(activity);

        let failure = self.judge(&receipt, &signed.manifest);
        let received = HandoffReceived::builder()
            .manifest(signed.frozen.manifest)
            .sender_ledger(signed.event.ledger)
            .sender_key(signed.event.keyid)
            .into(project.name_of(&self.into)?)
            .passed(failure.is_none())
            .missing(Vec::from_iter(receipt.missing))
            .extra(Vec::from_iter(receipt.extra))
            .changed(Vec::from_iter(receipt.changed))
            .maybe_rebuild(receipt.rebuild)
            .maybe_evidence(receipt.evidence)
            .environment(environment::capture(project.root(), Launch::default().allowed_variables()))
            .build();
        let draft = Draft::witnessed(&received.clone().into());
        writer.append(vec![signed.event.stage.iter().cloned().fold(draft, Draft::about)])?;

        report(&received, &signed, common.json);
        failure.map_or(Ok(Exit::Success), Err)
    }

    fn judge(&self, receipt: &Receipt, manifest: &Manifest) -> Option<Error> {
        let has_extra = !receipt.extra.is_empty() && !self.allow_extra;
        let faults = || receipt.missing.iter().chain(&receipt.changed);
        let is_map = |path: &String| manifest.rebuild_maps.iter().any(|file| file.path == *path);
        let differs = Error::failed("the files here are not those that were handed off");
        Some(match receipt.rebuild {
            Some(Rebuild::Failed) => Error::failed("the rebuild command failed")
                .old_hint("give this host what it needs, and receive again"),
            _ if receipt.is_whole() && !has_extra => return None,
            Some(Rebuild::NotAllowed) => {
                let argv = json!(manifest.rebuild_command);
                Error::unavailable(format!(
                    "files must be rebuilt by {argv}, which someone else's key signed"
                ))
                .old_hint(
                    "read the code that was unpacked, and pass --allow-commands to rebuild with your rights",
                )
            }
            _ if faults()
                .any(|path| manifest.parts().any(|part| self.folder.join(&part.name) == Path::new(path))) =>
            {
                differs.old_hint(format!("copy {} from the sender again", self.folder.display()))
            }
            _ if has_extra && faults().all(is_map) => {
                differs.old_hint("remove the extra files, or pass --allow-extra")
            }
            _ if receipt.changed.iter().any(|path| manifest.code_files.contains_key(path)) => {
                differs.old_hint("--set-aside unpacks the code over files that differ, and keeps those")
            }
            rebuild if faults().all(is_map) => differs.old_hint(match rebuild {
                Some(_) => {
                    "the rebuild command does not give the sender's bytes here; copy those files instead"
                }
                None => "the hand-off has no rebuild command; make or copy those files",
            }),
            _ => differs.old_hint("copy those files from the sender, to the same paths below --into"),
        })
    }
}

/// Where the signature of the hand-off in `folder` is.
fn beside(folder: &Path) -> Result<PathBuf> {
    let named = if folder.file_name().is_some() {
        folder.components().collect()
    } else {
        folder.canonicalize().doing("find", folder)?
    };
    let mut path = named.into_os_string();
    path.push(SIGNATURE_SUFFIX);
    Ok(path.into())
}

fn report(received: &HandoffReceived, signed: &Signed, json: bool) {
    let HandoffReceived { passed, manifest, missing, extra, changed, rebuild, .. } = received;
    if json {
        return terminal::json(&json!({
            "ok": passed, "manifest": manifest, "missing": missing, "extra": extra, "changed": changed, "rebuild": rebuild,
        }));
    }
    for (word, paths) in [("missing", missing), ("extra", extra), ("changed", changed)] {
        paths.iter().for_each(|path| {
            terminal::verdict(if *passed { Tone::Doubtful } else { Tone::Bad }, word, WIDTH, path)
        });
    }
    if *passed {
        let frozen = &signed.frozen;
        let [code, payload, rebuilt] = [
            (frozen.code_files, "code file"),
            (frozen.payload_files, "payload file"),
            (frozen.rebuild_maps, "rebuilt file"),
        ]
        .map(|(number, noun)| count(number, noun));
        terminal::verdict(
            Tone::Good,
            "ok",
            WIDTH,
            format_args!("{code}, {payload} and {rebuilt} are as manifest {manifest:.12} has them"),
        );
    }
}
