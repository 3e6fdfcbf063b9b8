//! `stagelog key`: shows the user's key, and lists and changes the keys that a ledger admits.

use ledger_schema::{KeyId, body::Role};
use schemars::JsonSchema;
use serde::Serialize;
use stagelog_replay::Logged;

use super::{CommonOptions, exit::Exit, log, terminal};
use crate::{
    base::{
        error::{ErrorKind, Result},
        notice, text,
    },
    store::{keys, keys::Key, ledger::Writer, membership, membership::NamedMember},
    views::{summary, tone::Tone},
};

/// The width of the longest word for a key's state.
const STATE_WIDTH: usize = 7;

/// Make, show, admit, rotate and revoke signing keys
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  stagelog key show > founder.key
  stagelog key add noor.key --name noor --role operator,log")]
pub enum KeyArgs {
    /// Print your public key, as a signed-note verifier key for `verify --trust` and `key add`
    #[command(after_help = "Example:\n  stagelog key show > founder.key")]
    Show {
        /// Print it in PEM instead, for cosign and OpenSSL
        #[arg(long)]
        pem: bool,
    },
    /// Make your key if you have none, and print its public key for an admin to add
    #[command(after_help = "Example:\n  stagelog key new > noor.key")]
    New,
    /// List the keys that the ledger has admitted
    #[command(after_help = "Example:\n  stagelog key list --json")]
    List,
    /// Admit someone's key
    #[command(after_help = "Example:\n  stagelog key add noor.key --name noor --role operator,log")]
    Add {
        /// What their `key show` prints, or a file that holds it
        #[arg(value_name = "KEY")]
        public: String,
        /// Whose it is [default: the start of its id]
        #[arg(long)]
        name: Option<String>,
        /// admin changes keys, log signs checkpoints, operator records stages, and auditor signs verdicts
        #[arg(long, value_name = "ROLE", value_delimiter = ',', default_value = "operator", value_parser = parse_role)]
        role: Vec<Role>,
    },
    /// Replace your key by a new one with the same name and roles
    #[command(after_help = "Example:\n  stagelog key rotate ~/new.pem")]
    Rotate {
        /// The new private key's file, which is made if it is not there; with --of, the new public key
        #[arg(value_name = "NEW")]
        new: String,
        /// As an admin, replace someone else's: by its name, the start of its id, or the public key
        #[arg(long, value_name = "KEY")]
        of: Option<String>,
    },
    /// End a key; what it has signed so far stays valid
    #[command(after_help = "Example:\n  stagelog key revoke noor --reason 'laptop lost'")]
    Revoke {
        /// Its name, the start of its id, or the public key
        #[arg(value_name = "KEY")]
        member: String,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
}

fn parse_role(text: &str) -> Result<Role, String> {
    serde_json::from_value(text.trim().into())
        .map_err(|_| format!("choose from {}", text::some_of(Role::ALL, 10)))
}

/// What `stagelog key show --json` and `stagelog key new --json` print.
#[derive(Serialize, JsonSchema)]
pub struct KeyShowOutput {
    /// Whether the ledger has admitted the key, and has not ended it. It is null if there is no ledger.
    admitted: Option<bool>,
    /// The public key, as a signed-note verifier key.
    key: String,
    /// The id of the key.
    keyid: KeyId,
    /// The file that holds the private key.
    path: String,
    /// The public key in PEM.
    pem: String,
}

/// What `stagelog key list --json` prints.
#[derive(Serialize, JsonSchema)]
pub struct KeyListOutput {
    /// Every key that the ledger has ever admitted.
    keys: Vec<ListedKey>,
}

/// A key that a ledger has admitted.
#[derive(Serialize, JsonSchema)]
struct ListedKey {
    /// The index of the event that admitted the key.
    admitted: u64,
    /// The index of the event that rotated or revoked the key, if one did.
    ended: Option<u64>,
    /// The public key, as a signed-note verifier key.
    key: String,
    /// The id of the key.
    keyid: KeyId,
    /// Whose key it is, by the word of the admin who added it.
    name: String,
    /// What the key may do.
    roles: Vec<Role>,
    /// Whether the key still counts.
    state: ListedKeyState,
    /// The id of the key that this one was rotated to, if it was.
    successor: Option<KeyId>,
}

/// Whether a key still counts, or how it ended.
#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ListedKeyState {
    Active,
    Rotated,
    Revoked,
}

impl KeyArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Show { pem } => show(&keys::require(&common.key_path()?)?, pem, common)?,
            Self::New => show(&keys::load_or_create(&common.key_path()?)?, false, common)?,
            Self::List => list(common)?,
            Self::Add { public, name, role } => add(&public, name, &role, common)?,
            Self::Rotate { new, of: None } => rotate_own(&new, common)?,
            Self::Rotate { new, of: Some(member) } => rotate_other(&member, &new, common)?,
            Self::Revoke { member, reason } => revoke(&member, reason, common)?,
        }
        Ok(Exit::Success)
    }
}

fn show(key: &Key, as_pem: bool, common: &CommonOptions) -> Result<()> {
    let ledger = match common.open_if_present() {
        Ok(ledger) => ledger,
        // Keys are handed out before a server runs, so one that is out of reach for any reason is no obstacle.
        Err(error) if common.server().is_some() && error.kind() == ErrorKind::Unavailable => None,
        Err(error) => return Err(error),
    };
    let public = key.private.public();
    let verifier_key = membership::verifier_key(ledger.as_ref(), public)?;
    if common.json {
        let admitted = match &ledger {
            Some(ledger) => Some(membership::is_active(ledger, public.id())?),
            None => None,
        };
        terminal::json(&KeyShowOutput {
            admitted,
            key: verifier_key.to_string(),
            keyid: public.id(),
            path: key.path.to_string_lossy().into_owned(),
            pem: public.to_pem(),
        });
    } else if as_pem {
        terminal::raw(public.to_pem().as_bytes());
    } else {
        terminal::line(verifier_key);
    }
    Ok(())
}

fn list(common: &CommonOptions) -> Result<()> {
    let members = membership::list(&common.open()?)?;
    let output = KeyListOutput { keys: members.into_iter().map(ListedKey::of).collect() };
    if common.json {
        terminal::json(&output);
    } else {
        for key in &output.keys {
            key.print();
        }
    }
    Ok(())
}

impl ListedKey {
    fn of(NamedMember { member, verifier_key }: NamedMember) -> Self {
        let state = if member.ended.is_none() {
            ListedKeyState::Active
        } else if member.successor.is_some() {
            ListedKeyState::Rotated
        } else {
            ListedKeyState::Revoked
        };
        Self {
            admitted: member.admitted,
            ended: member.ended,
            key: verifier_key.to_string(),
            keyid: member.key.id(),
            name: member.name,
            roles: member.roles.into_iter().collect(),
            state,
            successor: member.successor,
        }
    }

    fn print(&self) {
        let roles = text::some_of(&self.roles, 10);
        let until = self.ended.map(|ended| format!(" to {ended}")).unwrap_or_default();
        let line = format!("{:.16}  {}: {roles}; from event {}{until}", self.keyid, self.name, self.admitted);
        match self.state {
            ListedKeyState::Active => terminal::verdict(Tone::Good, "active", STATE_WIDTH, line),
            ListedKeyState::Rotated => terminal::verdict(Tone::Neutral, "rotated", STATE_WIDTH, line),
            ListedKeyState::Revoked => terminal::verdict(Tone::Bad, "revoked", STATE_WIDTH, line),
        }
    }
}

fn add(public: &str, name: Option<String>, roles: &[Role], common: &CommonOptions) -> Result<()> {
    let key = keys::verifier(public, "`key add`")?.key();
    let ledger = common.open()?;
    if roles.contains(&Role::Operator) && !roles.contains(&Role::Log) {
        notice::note("without the role log, it can append only through a server, or beside a --log-key");
    }
    let admin = common.writer_as(&ledger, &[Role::Admin])?;
    print_event(&membership::add(&admin, key, name, roles)?, common);
    Ok(())
}

fn revoke(member: &str, reason: Option<String>, common: &CommonOptions) -> Result<()> {
    let ledger = common.open()?;
    let admin = common.writer_as(&ledger, &[Role::Admin])?;
    print_event(&membership::revoke(&admin, member, reason)?, common);
    Ok(())
}

fn rotate_own(new_file: &str, common: &CommonOptions) -> Result<()> {
    let ledger = common.open()?;
    let log_keys = common.log_keys()?;
    let own = keys::require(&common.key_path()?)?;
    // A user who may not write is refused before a key is made for nothing.
    common.writer_as(&ledger, Role::ALL)?;
    print_event(&membership::rotate_own(&ledger, own, log_keys, new_file)?, common);
    notice::note(format_args!(
        "from now on, sign with --key {new_file}; auditors go on trusting the founder's public key"
    ));
    Ok(())
}

fn rotate_other(member: &str, new_public: &str, common: &CommonOptions) -> Result<()> {
    let ledger = common.open()?;
    let log_keys = common.log_keys()?;
    let own = keys::require(&common.key_path()?)?;
    let new = keys::verifier(new_public, "`key rotate --of`")?.key();
    let admin = Writer::new(&ledger, own, log_keys, &[Role::Admin])?;
    print_event(&membership::rotate_other(&admin, member, new)?, common);
    Ok(())
}

/// Prints the event that changed the keys. In JSON, it looks as `stagelog log` shows it.
fn print_event(logged: &Logged, common: &CommonOptions) {
    if common.json {
        terminal::json(&log::LogOutput::from(logged));
    } else {
        terminal::line(format_args!(
            "{} (event {}): {}",
            logged.event().kind,
            logged.index(),
            summary::summary(logged)
        ));
    }
}
