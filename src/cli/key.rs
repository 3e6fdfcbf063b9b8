use std::path::Path;

use ledger_schema::{
    Body, Draft, KeyId, PublicKey, VerifierKey,
    body::{KeyAdded, KeyRevoked, KeyRotated, Role},
};
use serde_json::json;
use stagelog_replay::{history::State, rules::Member};

use super::{CommonOptions, terminal};
use crate::{
    base::{
        error::{Error, Exit, Result},
        notice,
        os::files,
        text,
    },
    store::{
        keys,
        ledger::{Ledger, Locked, Writer},
    },
    views::tone::Tone,
};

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

impl KeyArgs {
    pub fn execute(self, common: &CommonOptions) -> Result<Exit> {
        match self {
            Self::Show { pem } => show(&keys::require(&common.key_path()?)?, pem, common),
            Self::New => show(&keys::load_or_create(&common.key_path()?)?, false, common),
            Self::List => list(common),
            Self::Add { public, name, role } => {
                let (key, ledger) = (keys::verifier(&public, "`key add`")?.key(), common.open()?);
                let name = name.unwrap_or_else(|| format!("{:.8}", key.id()));
                if !role.contains(&Role::Log) && role.contains(&Role::Operator) {
                    notice::note(
                        "without the role log, it can append only through a server, or beside a --log-key",
                    );
                }
                change(&common.writer_as(&ledger, &[Role::Admin])?, common, |locked, previous| {
                    check_is_new(locked, key)?;
                    let is_taken =
                        locked.members()?.iter().any(|member| member.ended.is_none() && member.name == name);
                    if is_taken || !(1..=200).contains(&name.len()) {
                        let fault = if is_taken { "is taken" } else { "must have 1 to 200 bytes" };
                        return Err(Error::bad_input(format!("the name {name:?} {fault}"))
                            .old_hint("choose another with --name"));
                    }
                    Ok(KeyAdded::builder()
                        .key(key)
                        .name(name)
                        .roles(role.into_iter().collect())
                        .previous(previous)
                        .build()
                        .into())
                })
            }
            Self::Rotate { new, of } => rotate(&new, of.as_deref(), common),
            Self::Revoke { member, reason } => {
                let ledger = common.open()?;
                change(&common.writer_as(&ledger, &[Role::Admin])?, common, |locked, previous| {
                    let (members, gone) = (locked.members()?, find(locked, &member)?);
                    let is_last = |role: &&Role| {
                        gone.is(**role) && members.iter().filter(|member| member.is(**role)).count() == 1
                    };
                    if let Some(role) = [Role::Admin, Role::Log].iter().find(is_last) {
                        return Err(Error::bad_input(format!("it is the last key with the role {role}"))
                            .old_hint("add another first, or rotate it"));
                    }
                    Ok(KeyRevoked::builder()
                        .keyid(gone.key.id())
                        .maybe_reason(reason)
                        .previous(previous)
                        .build()
                        .into())
                })
            }
        }
        .map(|()| Exit::Success)
    }
}

fn show(key: &keys::Key, pem: bool, common: &CommonOptions) -> Result<()> {
    // Keys are handed out before a server runs.
    let is_away = |error: &Error| common.server().is_some() && error.exit == Exit::Unavailable;
    let ledger =
        common.open_if_present().or_else(|error| if is_away(&error) { Ok(None) } else { Err(error) })?;
    let public = key.private.public();
    let rules = ledger.as_ref().map(Ledger::rules).transpose()?;
    // Named after the ledger's origin, it verifies checkpoints in any signed-note library.
    let named = VerifierKey::new(rules.as_ref().map_or("stagelog", |rules| rules.founder().name()), public)?;
    if common.json {
        let member = ledger.map(|ledger| ledger.locked(|locked| locked.member(public.id()))).transpose()?;
        let admitted = member.map(|member| member.is_some_and(|member| member.ended.is_none()));
        let path = key.path.to_string_lossy();
        terminal::json(
            &json!({ "key": named.to_string(), "keyid": public.id(), "path": path, "admitted": admitted, "pem": public.to_pem() }),
        );
    } else if pem {
        terminal::raw(public.to_pem().as_bytes());
    } else {
        terminal::line(named);
    }
    Ok(())
}

fn list(common: &CommonOptions) -> Result<()> {
    let (members, origin) = common
        .open()?
        .locked(|locked| Ok((locked.members()?, locked.rules().founder().name().to_owned())))?;
    let mut listed = Vec::new();
    for Member { key, name, roles, admitted, ended, successor, .. } in members {
        let (tone, state) = match (ended, successor) {
            (None, _) => (Tone::Good, "active"),
            (_, Some(_)) => (Tone::Neutral, "rotated"),
            (_, None) => (Tone::Bad, "revoked"),
        };
        listed.push(json!({
            "keyid": key.id(), "key": VerifierKey::new(&origin, key)?.to_string(), "name": name, "roles": roles,
            "state": state, "admitted": admitted, "ended": ended, "successor": successor,
        }));
        let (roles, until) =
            (text::some_of(&Vec::from_iter(roles), 10), ended.map(|ended| format!(" to {ended}")));
        let text =
            format!("{:.16}  {name}: {roles}; from event {admitted}{}", key.id(), until.unwrap_or_default());
        (!common.json).then(|| terminal::verdict(tone, state, 7, text));
    }
    common.json.then(|| terminal::json(&json!({ "keys": listed })));
    Ok(())
}

fn rotate(new: &str, of: Option<&str>, common: &CommonOptions) -> Result<()> {
    let (ledger, mut log_keys) = (common.open()?, common.log_keys()?);
    let own = keys::require(&common.key_path()?)?;
    let own_id = own.private.public().id();
    let (to, consent) = match of {
        Some(_) => (keys::verifier(new, "`key rotate --of`")?.key(), None),
        None => {
            // Before a key is made for nothing.
            common.writer_as(&ledger, Role::ALL)?;
            crate::store::ledger::check_key_place(ledger.folder(), Path::new(new))?;
            if Path::new(new).is_file() && keys::verifier(new, "").is_ok() {
                return Err(Error::bad_input(format!("{new} is a public key")).old_hint(
                    "say whose key it replaces with --of, or name a file for your new private key",
                ));
            }
            let project = files::parent(ledger.folder());
            if std::path::absolute(new).is_ok_and(|path| !new.starts_with("..") && path.starts_with(project))
            {
                notice::warn(format_args!(
                    "{new} lies in the project, where a stage or git could pick it up; move it elsewhere"
                ));
            }
            let key = keys::load_or_create(Path::new(new))?;
            log_keys.push(key.clone());
            (key.private.public(), Some(KeyRotated::consent(own_id, &key.private)))
        }
    };
    let writer = Writer::new(&ledger, own, log_keys, if of.is_some() { &[Role::Admin] } else { Role::ALL })?;
    // An earlier try may lie in an interrupted append.
    writer.append(Vec::new())?;
    if ledger.locked(|locked| locked.member(own_id))?.is_none_or(|own| own.successor != Some(to.id())) {
        change(&writer, common, |locked, previous| {
            check_is_new(locked, to)?;
            let from = of.map_or(Ok(own_id), |of| find(locked, of).map(|member| member.key.id()))?;
            check_is_idle(&ledger, locked, from)?;
            Ok(KeyRotated::builder()
                .from(from)
                .to(to)
                .maybe_consent(consent)
                .previous(previous)
                .build()
                .into())
        })?;
    }
    if of.is_none() {
        notice::note(format_args!(
            "from now on, sign with --key {new}; auditors go on trusting the founder's public key"
        ));
    }
    Ok(())
}

/// A key that has ended cannot finish what it started.
fn check_is_idle(ledger: &Ledger, locked: &Locked<'_>, key: KeyId) -> Result<()> {
    for stage in locked.stages()? {
        let is_running = stage.attempt.state == State::Started && ledger.is_alive(stage.attempt.run);
        if is_running && locked.event(stage.attempt.index)?.event().keyid == key {
            return Err(Error::unavailable(format!("the stage {} is running under that key", stage.name))
                .old_hint("wait for it; `key revoke` does not"));
        }
    }
    Ok(())
}

/// `body` is told the index of the last key event.
fn change(
    writer: &Writer<'_>,
    common: &CommonOptions,
    body: impl FnOnce(&Locked<'_>, u64) -> Result<Body>,
) -> Result<()> {
    let derive = |locked: &Locked<'_>| {
        Ok(vec![Draft::witnessed(&body(locked, locked.key_events()?.pop().unwrap_or(0))?)])
    };
    let index = writer.append_derived(derive)?.start;
    let (logged, members) = writer.ledger().locked(|locked| Ok((locked.event(index)?, locked.members()?)))?;
    let is_changed = |member: &Member| member.admitted == index || member.ended == Some(index);
    if members.iter().any(|member| is_changed(member) && member.roles.contains(&Role::Log)) {
        notice::note("if witnesses cosign this ledger, they need its present log keys, and no others");
    }
    if common.json {
        terminal::json(&super::log::Listed::from(&logged));
    } else {
        terminal::line(format_args!(
            "{} (event {index}): {}",
            logged.event().kind,
            super::log::summary(&logged)
        ));
    }
    Ok(())
}

fn check_is_new(locked: &Locked<'_>, key: PublicKey) -> Result<()> {
    locked.member(key.id())?.map_or(Ok(()), |member| {
        Err(Error::bad_input(format!(
            "event {} admitted that key already, as {}",
            member.admitted, member.name
        ))
        .old_hint("a key is admitted once; to change its roles, revoke it and add a new one"))
    })
}

/// The one key that counts, and that the user means.
fn find(locked: &Locked<'_>, typed: &str) -> Result<Member> {
    let (mut members, given) = (locked.members()?, keys::verifier(typed, "").ok().map(|key| key.key()));
    let is_meant = |member: &&Member| {
        member.name == typed
            || Some(member.key) == given
            || (typed.len() >= 6 && member.key.id().to_string().starts_with(typed))
    };
    let ended = members.iter().filter(is_meant).filter_map(|member| member.ended).max();
    members.retain(|member| member.ended.is_none());
    match members.iter().filter(is_meant).collect::<Vec<_>>()[..] {
        [member] => Ok(member.clone()),
        [] if ended.is_some() => Err(Error::bad_input("that key was rotated or revoked already")
            .old_hint("`stagelog key list` says when")),
        [] => Err(Error::bad_input("no key that still counts is known by that")
            .suggest(typed, members.iter().map(|member| &member.name))),
        _ => Err(Error::bad_input("several keys are known by that")
            .old_hint("give more of its id, from `stagelog key list`")),
    }
}
