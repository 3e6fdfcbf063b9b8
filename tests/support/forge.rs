//! What someone who holds a key can make of a ledger.

use std::collections::BTreeMap;

use ledger_schema::{
    Body, Chain, Checkpoint, Draft, Entry, PrivateKey,
    merkle::{LeafHash, Tree},
};

use super::sandbox::{JOURNAL, Sandbox};

/// Links and signs the events of these lines anew, so that all chains hold.
pub fn resigned(lines: impl IntoIterator<Item = String>, key: &PrivateKey) -> Vec<String> {
    let mut chains = BTreeMap::new();
    let mut tree = Tree::default();
    let resign = |line: String| {
        let entry = Entry::parse(line.trim_end().as_bytes()).unwrap();
        let event = entry.event();
        let body = entry.event().body.get();
        let draft = if event.asserted {
            Draft::asserted(&event.kind, body).unwrap()
        } else {
            Draft::witnessed(&Body::parse(&event.kind, body).unwrap().unwrap())
        };
        let draft = event.stage.iter().cloned().fold(draft, Draft::about);
        let new_chain = || Chain::new(event.ledger, event.run, event.chain, key.public().id());
        let chain = chains.entry(event.chain).or_insert_with(new_chain);
        let entry = chain.link(draft, event.time, || tree.head()).unwrap().sign(key);
        tree.push(entry.leaf());
        format!("{}\n", entry.line())
    };
    lines.into_iter().map(resign).collect()
}

pub fn tree(lines: &[impl AsRef<[u8]>]) -> Tree {
    let mut tree = Tree::default();
    for line in lines {
        tree.push(LeafHash::of(line.as_ref().trim_ascii_end()));
    }
    tree
}

pub fn checkpoint(origin: &str, lines: &[impl AsRef<[u8]>], key: &PrivateKey) -> String {
    Checkpoint { origin: origin.to_owned(), head: tree(lines).head() }.sign(key).unwrap().to_string()
}

/// Writes `../retold`: the ledger as its founder could sign it anew, with its lines edited or dropped.
pub fn retell(sandbox: &Sandbox, edit: impl Fn(String) -> Option<String>) {
    let lines = resigned(sandbox.lines().into_iter().filter_map(edit), &sandbox.key());
    let origin = sandbox.last("ledger.created")["origin"].take();
    sandbox.write(&format!("../retold/{JOURNAL}"), lines.concat());
    sandbox.write(
        "../retold/.stagelog/checkpoint",
        checkpoint(origin.as_str().unwrap(), &lines, &sandbox.key()),
    );
}

/// Writes a ledger of under 256 events as an export, which `stagelog export` would refuse if it breaks a rule.
pub fn export(sandbox: &Sandbox, folder: &str) {
    let lines = sandbox.lines();
    let mut bundle = Vec::new();
    let mut hashes = Vec::new();
    for entry in lines.iter().map(|line| line.trim_end().as_bytes()) {
        ledger_schema::tiles::add_entry(&mut bundle, entry);
        hashes.extend(LeafHash::of(entry).as_bytes());
    }
    sandbox.write(&format!("{folder}/tile/entries/000.p/{}", lines.len()), bundle);
    sandbox.write(&format!("{folder}/tile/0/000.p/{}", lines.len()), hashes);
    sandbox.write(&format!("{folder}/checkpoint"), sandbox.read(".stagelog/checkpoint"));
}
