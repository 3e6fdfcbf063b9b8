//! A real ledger in a temporary folder, and the means to tamper with it, for unit tests.

use std::{
    fs::{self, File},
    io::Write as _,
    ops::Range,
    path::{Path, PathBuf},
};

use ledger_schema::{
    Chain, Draft, Entry, ObjectRef, ObjectType, PrivateKey,
    body::{Cpu, Environment, KeyAdded, KeyRevoked, Os, Role, SpoolAdopted},
    merkle::{LeafHash, Tree, TreeHead},
};
use tempfile::TempDir;

use super::{Ledger, SignedCheckpoint, Writer, checkpoint};
use crate::{
    base::os,
    store::{keys, keys::Key, objects::Objects},
};

pub struct TestLedger {
    pub ledger: Ledger,
    pub founder: PrivateKey,
    scratch: TempDir,
}

/// Returns the same key for the same `seed`.
pub fn key(seed: u8) -> PrivateKey {
    PrivateKey::from_seed([seed; 32])
}

/// Returns drafts that any operator or auditor may sign.
pub fn drafts(number: u64) -> Vec<Draft> {
    (0..number).map(|number| Draft::asserted("x.counted", &number.to_string()).unwrap()).collect()
}

/// Changes what a line of [`drafts`] says. It is still well-formed, and only its signature shows the change.
pub fn tampered_line(line: &str) -> String {
    assert!(line.contains("x.counted"));
    line.replace("x.counted", "x.changed")
}

pub fn tampered(entry: &Entry) -> Entry {
    Entry::parse(tampered_line(entry.line()).as_bytes()).unwrap()
}

pub fn tree_of(lines: &[String]) -> Tree {
    let mut tree = Tree::default();
    for line in lines {
        tree.push(LeafHash::of(line.as_bytes()));
    }
    tree
}

impl TestLedger {
    /// Makes a ledger of `size` events: the founding, and then [`drafts`] in one chain.
    pub fn with_events(size: u64) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("ledger");
        let key_path = scratch.path().join("key");
        Ledger::create(&folder, &key_path, None).unwrap();
        let founder = keys::require(&key_path).unwrap().private;
        let test = Self { ledger: Ledger::open(&folder).unwrap(), founder, scratch };
        if size > 1 {
            test.append(drafts(size - 1));
        }
        test
    }

    /// Returns a folder for the test's own files.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn founder_key(&self) -> Key {
        Key { private: self.founder.clone(), path: self.scratch().join("key") }
    }

    pub fn writer(&self) -> Writer<'_> {
        Writer::new(&self.ledger, self.founder_key(), Vec::new(), Role::ALL).unwrap()
    }

    /// Appends as the founder, in a new chain.
    pub fn append(&self, drafts: Vec<Draft>) -> Range<u64> {
        self.writer().append(drafts).unwrap()
    }

    /// Admits the [`key`] of `seed`, and returns it.
    pub fn add_key(&self, seed: u8, roles: &[Role]) -> PrivateKey {
        let key = key(seed);
        let added = KeyAdded::builder()
            .key(key.public())
            .name(format!("member {seed}"))
            .roles(roles.iter().copied().collect())
            .previous(self.last_key_event())
            .build();
        self.append(vec![Draft::witnessed(&added.into())]);
        key
    }

    pub fn revoke_key(&self, key: &PrivateKey) {
        let revoked = KeyRevoked::builder().keyid(key.public().id()).previous(self.last_key_event()).build();
        self.append(vec![Draft::witnessed(&revoked.into())]);
    }

    fn last_key_event(&self) -> u64 {
        ledger_schema::Checkpoint::claimed_key_event(&self.checkpoint().note)
    }

    /// Stores an object as another process would, so that this one holds nothing against `gc`.
    pub fn store(&self, bytes: &[u8]) -> ObjectRef {
        let object = ObjectRef::of(ObjectType::File, bytes);
        self.overwrite_object(&object, bytes);
        object
    }

    pub fn overwrite_object(&self, object: &ObjectRef, bytes: &[u8]) {
        let path = Objects::of(self.ledger.folder()).path(&object.digest);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Appends an event that needs `object` for good.
    pub fn refer_to(&self, object: ObjectRef) {
        let adopted = SpoolAdopted::builder()
            .entries(object)
            .events(0)
            .signers(Vec::new())
            .refusal("none".to_owned())
            .objects(Vec::new())
            .build();
        self.append(vec![Draft::witnessed(&adopted.into())]);
    }

    /// Signs drafts in a new chain that has seen the current checkpoint, and appends nothing.
    pub fn sign(&self, key: &PrivateKey, drafts: Vec<Draft>) -> Vec<Entry> {
        self.sign_after(self.checkpoint().head, key, drafts)
    }

    pub fn sign_after(&self, seen: TreeHead, key: &PrivateKey, drafts: Vec<Draft>) -> Vec<Entry> {
        let id = self.ledger.rules().unwrap().ledger();
        let mut chain = Chain::new(id, os::random().into(), os::random().into(), key.public().id());
        drafts.into_iter().map(|draft| chain.link(draft, os::now(), || seen).unwrap().sign(key)).collect()
    }

    pub fn checkpoint(&self) -> SignedCheckpoint {
        SignedCheckpoint::read(self.ledger.folder()).unwrap()
    }

    /// Signs a checkpoint with this ledger's origin, whether or not it is true, and writes nothing.
    pub fn sign_checkpoint(&self, head: TreeHead, last_key_event: u64, key: &PrivateKey) -> SignedCheckpoint {
        let rules = self.ledger.rules().unwrap();
        let note = checkpoint::sign(rules.founder().name(), head, last_key_event, [key]).unwrap();
        SignedCheckpoint { note, head }
    }

    pub fn replace_checkpoint(&self, checkpoint: &SignedCheckpoint) {
        fs::write(self.ledger.folder().join(checkpoint::FILE), checkpoint.note.to_string()).unwrap();
    }

    fn segment(&self) -> PathBuf {
        self.ledger.journal().folder().join("0000000000000000.jsonl")
    }

    /// Returns the lines of the journal.
    pub fn lines(&self) -> Vec<String> {
        fs::read_to_string(self.segment()).unwrap().lines().map(str::to_owned).collect()
    }

    /// Adds text to the journal as a writer does that dies before the checkpoint.
    pub fn add_to_journal(&self, text: &str) {
        File::options().append(true).open(self.segment()).unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Replaces the journal, as anyone can who has access to the folder.
    pub fn rewrite(&self, lines: &[String]) {
        fs::write(self.segment(), lines.iter().flat_map(|line| [line, "\n"]).collect::<String>()).unwrap();
    }

    /// Replaces the journal and signs a checkpoint of it, as the holder of the log key can.
    pub fn rewrite_and_sign(&self, lines: &[String]) {
        let checkpoint = self.sign_checkpoint(tree_of(lines).head(), self.last_key_event(), &self.founder);
        self.rewrite(lines);
        self.replace_checkpoint(&checkpoint);
    }
}

/// Returns the environment of a made-up host.
pub fn environment() -> Environment {
    Environment::builder()
        .stagelog("0")
        .host("host")
        .os(Os::builder().name("os").kernel("kernel").build())
        .cpu(Cpu::builder().architecture("cpu").model("model").features(Vec::new()).build())
        .threads(1)
        .umask(0)
        .project("/project")
        .build()
}
