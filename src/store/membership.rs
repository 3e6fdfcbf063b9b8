//! Changes which keys a ledger admits: adds one, rotates one, or revokes one.
//!
//! The ledger's rules decide which changes are valid. The checks here refuse earlier, with a better message, and
//! also refuse what is valid but would lock the users out.

use std::path::Path;

use ledger_schema::{
    Body, Draft, KeyId, PublicKey, StageName, VerifierKey,
    body::{KeyAdded, KeyRevoked, KeyRotated, Role},
};
use stagelog_replay::{Logged, history::State, rules::Member};

use super::{
    keys::{self, Key},
    ledger::{self, Ledger, Locked, Writer},
};
use crate::base::{
    error::{ErrorKind, Fact, Result},
    notice,
    os::files,
};

const LONGEST_NAME_BYTES: usize = 200;
/// Fewer digits of a key's id do not name it.
const FEWEST_ID_DIGITS: usize = 6;

#[derive(Debug, thiserror::Error)]
pub enum MembershipError {
    #[error("event {index} admitted that key already, as {name}")]
    AlreadyAdmitted { index: u64, name: String },
    #[error("the name {name:?} is taken")]
    NameTaken { name: String },
    #[error("the name {name:?} must have 1 to 200 bytes")]
    BadNameLength { name: String },
    #[error("it is the last key with the role {role}")]
    LastWithRole { role: Role },
    #[error("that key was rotated or revoked already")]
    AlreadyEnded,
    #[error("no key that still counts is known by that")]
    UnknownKey { typed: String, active_names: Vec<String> },
    #[error("several keys are known by that")]
    AmbiguousKey,
    /// The file that was named for a new private key holds a public one.
    #[error("{file} is a public key")]
    PublicKeyForPrivate { file: String },
    #[error("the stage {stage} is running under that key")]
    KeyInUse { stage: StageName },
}

impl Fact for MembershipError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::KeyInUse { .. } => ErrorKind::Unavailable,
            Self::AlreadyAdmitted { .. }
            | Self::NameTaken { .. }
            | Self::BadNameLength { .. }
            | Self::LastWithRole { .. }
            | Self::AlreadyEnded
            | Self::UnknownKey { .. }
            | Self::AmbiguousKey
            | Self::PublicKeyForPrivate { .. } => ErrorKind::BadInput,
        }
    }
}

/// Names a public key after the ledger's origin, so that any signed-note library verifies checkpoints with it.
pub fn verifier_key(ledger: Option<&Ledger>, key: PublicKey) -> Result<VerifierKey> {
    let named = match ledger {
        Some(ledger) => VerifierKey::new(ledger.rules()?.founder().name(), key),
        None => VerifierKey::new("stagelog", key),
    };
    Ok(named?)
}

/// Says whether the ledger has admitted a key, and has neither rotated nor revoked it.
pub fn is_active(ledger: &Ledger, key: KeyId) -> Result<bool> {
    let member = ledger.locked(|locked| locked.member(key))?;
    Ok(member.is_some_and(|member| member.ended.is_none()))
}

/// A key that a ledger has admitted, with the text by which others trust it.
pub struct NamedMember {
    pub member: Member,
    pub verifier_key: VerifierKey,
}

/// Returns every key that the ledger has ever admitted.
pub fn list(ledger: &Ledger) -> Result<Vec<NamedMember>> {
    ledger.locked(|locked| {
        let origin = locked.rules().founder().name();
        let mut named = Vec::new();
        for member in locked.members()? {
            named.push(NamedMember { verifier_key: VerifierKey::new(origin, member.key)?, member });
        }
        Ok(named)
    })
}

/// Admits a key, and returns the event that did so. With no name, it is named by the start of its id.
pub fn add(admin: &Writer<'_>, key: PublicKey, name: Option<String>, roles: &[Role]) -> Result<Logged> {
    let name = name.unwrap_or_else(|| format!("{:.8}", key.id()));
    append_key_event(admin, |locked| {
        check_is_new(locked, key)?;
        check_name(&locked.members()?, &name)?;
        let roles = roles.iter().copied().collect();
        let previous = last_key_event(locked)?;
        Ok(KeyAdded::builder().key(key).name(name).roles(roles).previous(previous).build().into())
    })
}

/// Ends the key that the user means by `typed`, and returns the event that did so.
pub fn revoke(admin: &Writer<'_>, typed: &str, reason: Option<String>) -> Result<Logged> {
    append_key_event(admin, |locked| {
        let members = locked.members()?;
        let revoked = find(&members, typed)?;
        check_is_dispensable(&members, revoked)?;
        let previous = last_key_event(locked)?;
        Ok(KeyRevoked::builder()
            .keyid(revoked.key.id())
            .maybe_reason(reason)
            .previous(previous)
            .build()
            .into())
    })
}

/// Replaces the user's own key by the private key in `new_file`, which is made if it is not there. Returns the
/// event that did so, which may be that of an earlier try.
pub fn rotate_own(ledger: &Ledger, own: Key, mut log_keys: Vec<Key>, new_file: &str) -> Result<Logged> {
    check_new_key_file(ledger, new_file)?;
    let new = keys::load_or_create(Path::new(new_file))?;
    let from = own.private.public().id();
    let to = new.private.public();
    let consent = KeyRotated::consent(from, &new.private);

    // The new key signs the checkpoint that covers the rotation, if it inherits the role log.
    log_keys.push(new);
    let writer = Writer::new(ledger, own, log_keys, Role::ALL)?;
    if let Some(earlier) = earlier_rotation(&writer, to)? {
        return Ok(earlier);
    }
    append_key_event(&writer, |locked| {
        check_is_new(locked, to)?;
        check_is_idle(ledger, locked, from)?;
        let previous = last_key_event(locked)?;
        Ok(KeyRotated::builder()
            .from(from)
            .to(to)
            .maybe_consent(Some(consent))
            .previous(previous)
            .build()
            .into())
    })
}

/// Replaces the key that an admin means by `typed` with the key `to`. Returns the event that did so, which is
/// that of an earlier try if `to` has replaced the admin's own key already.
pub fn rotate_other(admin: &Writer<'_>, typed: &str, to: PublicKey) -> Result<Logged> {
    if let Some(earlier) = earlier_rotation(admin, to)? {
        return Ok(earlier);
    }
    append_key_event(admin, |locked| {
        check_is_new(locked, to)?;
        let from = find(&locked.members()?, typed)?.key.id();
        check_is_idle(admin.ledger(), locked, from)?;
        Ok(KeyRotated::builder().from(from).to(to).previous(last_key_event(locked)?).build().into())
    })
}

/// Returns the event that has rotated the writer's own key to `to`, if there is one.
fn earlier_rotation(writer: &Writer<'_>, to: PublicKey) -> Result<Option<Logged>> {
    // An earlier try may lie in an interrupted append.
    writer.recover()?;
    let own_id = writer.key().private.public().id();
    if let Some(own) = writer.ledger().locked(|locked| locked.member(own_id))?
        && own.successor == Some(to.id())
        && let Some(index) = own.ended
    {
        notice::note("your key has been rotated to that one already, so no event was added");
        return writer.ledger().locked(|locked| locked.event(index)).map(Some);
    }
    Ok(None)
}

/// Appends the body that `make_body` derives from the log, while no one else can append.
fn append_key_event(
    writer: &Writer<'_>,
    make_body: impl FnOnce(&Locked<'_>) -> Result<Body>,
) -> Result<Logged> {
    let index = writer.append_derived(|locked| Ok(vec![Draft::witnessed(&make_body(locked)?)]))?.start;
    let (logged, members) = writer.ledger().locked(|locked| Ok((locked.event(index)?, locked.members()?)))?;
    let mut changed = members.iter().filter(|member| member.admitted == index || member.ended == Some(index));
    if changed.any(|member| member.roles.contains(&Role::Log)) {
        notice::note("if witnesses cosign this ledger, they need its present log keys, and no others");
    }
    Ok(logged)
}

/// Each key event names the one before it, so that an auditor can find them all without reading the whole log.
fn last_key_event(locked: &Locked<'_>) -> Result<u64> {
    Ok(locked.key_events()?.pop().unwrap_or(0))
}

fn check_new_key_file(ledger: &Ledger, file: &str) -> Result<()> {
    let path = Path::new(file);
    ledger::check_key_place(ledger.folder(), path)?;
    if path.is_file() && keys::verifier(file, "").is_ok() {
        return Err(MembershipError::PublicKeyForPrivate { file: file.to_owned() }.into());
    }
    // `absolute` leaves `..` as it is, so a path that starts with that would wrongly seem to lie in the project.
    let project = files::parent(ledger.folder());
    if !file.starts_with("..") && std::path::absolute(path).is_ok_and(|path| path.starts_with(project)) {
        notice::warn(format_args!(
            "{file} lies in the project, where a stage or git could pick it up; move it elsewhere"
        ));
    }
    Ok(())
}

fn check_is_new(locked: &Locked<'_>, key: PublicKey) -> Result<()> {
    if let Some(member) = locked.member(key.id())? {
        return Err(MembershipError::AlreadyAdmitted { index: member.admitted, name: member.name }.into());
    }
    Ok(())
}

/// Refuses to end a key under which a stage is running, since a key that has ended cannot finish what it started.
fn check_is_idle(ledger: &Ledger, locked: &Locked<'_>, key: KeyId) -> Result<()> {
    for stage in locked.stages()? {
        let is_running = stage.attempt.state == State::Started && ledger.is_alive(stage.attempt.run);
        if is_running && locked.event(stage.attempt.index)?.event().keyid == key {
            return Err(MembershipError::KeyInUse { stage: stage.name }.into());
        }
    }
    Ok(())
}

/// The name of a key that has ended may be used again.
fn check_name(members: &[Member], name: &str) -> Result<(), MembershipError> {
    if members.iter().any(|member| member.ended.is_none() && member.name == name) {
        return Err(MembershipError::NameTaken { name: name.to_owned() });
    }
    if !(1..=LONGEST_NAME_BYTES).contains(&name.len()) {
        return Err(MembershipError::BadNameLength { name: name.to_owned() });
    }
    Ok(())
}

/// A ledger with no admin could never admit a key again, and one with no log key could sign no checkpoint.
fn check_is_dispensable(members: &[Member], revoked: &Member) -> Result<(), MembershipError> {
    for role in [Role::Admin, Role::Log] {
        let holders = members.iter().filter(|member| member.is(role)).count();
        if revoked.is(role) && holders == 1 {
            return Err(MembershipError::LastWithRole { role });
        }
    }
    Ok(())
}

/// Returns the one active key that the user means by a name, the start of an id, or a public key.
fn find<'a>(members: &'a [Member], typed: &str) -> Result<&'a Member, MembershipError> {
    let typed_key = keys::verifier(typed, "").ok().map(|key| key.key());
    let is_meant = |member: &Member| {
        member.name == typed
            || Some(member.key) == typed_key
            || (typed.len() >= FEWEST_ID_DIGITS && member.key.id().to_string().starts_with(typed))
    };
    let active = || members.iter().filter(|member| member.ended.is_none());
    let meant: Vec<&Member> = active().filter(|member| is_meant(member)).collect();
    match meant[..] {
        [member] => Ok(member),
        [] if members.iter().any(is_meant) => Err(MembershipError::AlreadyEnded),
        [] => Err(MembershipError::UnknownKey {
            typed: typed.to_owned(),
            active_names: active().map(|member| member.name.clone()).collect(),
        }),
        _ => Err(MembershipError::AmbiguousKey),
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::PrivateKey;

    use super::*;

    #[test]
    fn keys_are_admitted_once_under_free_names_and_the_last_admin_stays() {
        let folder = tempfile::tempdir().unwrap();
        let key_file = folder.path().join("key");
        Ledger::create(&folder.path().join("ledger"), &key_file, None).unwrap();
        let ledger = Ledger::open(&folder.path().join("ledger")).unwrap();
        let founder = keys::require(&key_file).unwrap();
        let founder_id = founder.private.public().id().to_string();
        let admin = Writer::new(&ledger, founder, Vec::new(), &[Role::Admin]).unwrap();
        let key = |seed| PrivateKey::from_seed([seed; 32]).public();
        let admit = |seed, name: &str| add(&admin, key(seed), Some(name.to_owned()), &[Role::Operator]);
        let refusal = |result: Result<Logged>| result.err().unwrap().to_string();

        assert_eq!(admit(1, "noor").unwrap().index(), 1);
        assert_eq!(refusal(admit(1, "other")), "event 1 admitted that key already, as noor");
        assert_eq!(refusal(admit(2, "noor")), r#"the name "noor" is taken"#);
        assert_eq!(refusal(admit(2, "")), r#"the name "" must have 1 to 200 bytes"#);
        assert_eq!(refusal(revoke(&admin, &founder_id[..6], None)), "it is the last key with the role admin");
        assert_eq!(
            refusal(revoke(&admin, &founder_id[..5], None)),
            "no key that still counts is known by that"
        );

        revoke(&admin, "noor", None).unwrap();
        assert!(!is_active(&ledger, key(1).id()).unwrap());
        assert_eq!(refusal(revoke(&admin, "noor", None)), "that key was rotated or revoked already");
        admit(2, "noor").unwrap();
    }
}
