//! Builds signed histories for tests, with no disk.

use ledger_schema::{
    Artifact, Body, Chain, Digest, Draft, Entry, ObjectRef, ObjectType, PrivateKey,
    body::{
        Cause, Contract, Cpu, Environment, Evidence, LedgerCreated, Os, Output, Phase, ProtocolLocked,
        Recorded, SourceAcquired, Spec, StageFailed, StageFinished, StageReplayed, StageStarted,
    },
    canonical,
    merkle::Tree,
};

use crate::{
    Logged, MemoryStore, history,
    rules::{Rules, Violation},
};

pub(crate) struct Log {
    pub(crate) key: PrivateKey,
    pub(crate) entries: Vec<Entry>,
    chain: Chain,
}

const LEDGER: [u8; 16] = [1; 16];

impl Log {
    pub(crate) fn new() -> Self {
        let key = PrivateKey::from_seed([1; 32]);
        let created = LedgerCreated::builder().id(LEDGER.into()).origin("test").founder(key.public()).build();
        let mut log = Self { chain: chain(&key, 0), key, entries: Vec::new() };
        log.push(Draft::witnessed(&created.into()));
        log
    }

    pub(crate) fn new_chain(&mut self) -> &mut Self {
        self.chain = chain(&self.key, self.entries.len());
        self
    }

    pub(crate) fn push(&mut self, draft: Draft) -> &mut Self {
        let mut tree = Tree::default();
        for entry in &self.entries {
            tree.push(entry.leaf());
        }
        let event = self.chain.link(draft, "2026-01-02T03:04:05Z".parse().unwrap(), || tree.head());
        self.entries.push(event.unwrap().sign(&self.key));
        self
    }

    pub(crate) fn witness(&mut self, stage: &str, body: impl Into<Body>) -> &mut Self {
        self.push(Draft::witnessed(&body.into()).about(stage.parse().unwrap()))
    }

    pub(crate) fn succeed(&mut self, stage: &str, inputs: &[&str], outputs: &[(&str, &str)]) -> &mut Self {
        let paths: Vec<_> = outputs.iter().map(|(path, _)| *path).collect();
        self.witness(stage, started(inputs, &paths)).witness(stage, finished(outputs))
    }

    /// Edits the last event as its signer could. The rules leave signatures to their caller.
    pub(crate) fn rewrite_last(&mut self, edit: impl FnOnce(&mut serde_json::Value)) {
        let mut entry: serde_json::Value = serde_json::from_str(self.entries.pop().unwrap().line()).unwrap();
        edit(&mut entry["event"]);
        self.entries.push(Entry::parse(canonical::to_string(&entry).as_bytes()).unwrap());
    }

    /// Folds the log, or gives its first violation.
    pub(crate) fn check(&self) -> Result<MemoryStore, (u64, Violation)> {
        let mut store = MemoryStore::default();
        let mut tree = Tree::default();
        let mut rules = None;
        for (index, entry) in (0..).zip(&self.entries) {
            let mut fold = || {
                let logged = Logged::read(index, entry.clone(), |_| None)?;
                let rules = match &mut rules {
                    Some(rules) => rules,
                    none => none.insert(Rules::founded_by(&logged)?),
                };
                rules.check(&mut store, &logged, |head| tree.extends(head))?;
                Ok(history::fold(&mut store, &logged)?)
            };
            fold().map_err(|violation| (index, violation))?;
            tree.push(entry.leaf());
        }
        Ok(store)
    }

    pub(crate) fn lineage(&self) -> crate::lineage::Lineage {
        let mut store = MemoryStore::default();
        let mut successes = crate::lineage::Successes::default();
        for (index, entry) in (0..).zip(&self.entries) {
            let logged = Logged::read(index, entry.clone(), |_| None).unwrap();
            history::fold(&mut store, &logged).unwrap();
            successes.note(&store, &logged).unwrap();
        }
        successes.link(|_| None)
    }

    /// Reads the event at `index`, as a fold would see it.
    pub(crate) fn logged(&self, index: usize) -> Logged {
        Logged::read(index as u64, self.entries[index].clone(), |_| None).unwrap()
    }

    pub(crate) fn rules(&self) -> Rules {
        Rules::founded_by(&self.logged(0)).unwrap()
    }

    /// Says which rule the log breaks first. The text is empty if it breaks none.
    pub(crate) fn refusal(&self) -> String {
        match self.check() {
            Ok(_) => String::new(),
            Err((index, violation)) => format!("event {index} {violation}"),
        }
    }

    pub(crate) fn stages(&self) -> Vec<history::Stage> {
        history::stages(&self.check().unwrap()).unwrap()
    }
}

fn chain(key: &PrivateKey, number: usize) -> Chain {
    let id = [number as u8 + 1; 16];
    Chain::new(LEDGER.into(), id.into(), id.into(), key.public().id())
}

pub(crate) fn note() -> Draft {
    Draft::asserted("x.noted", "{}").unwrap()
}

pub(crate) fn file((path, content): &(&str, &str)) -> Artifact {
    Artifact::new(path.parse().unwrap(), ObjectRef::of(ObjectType::File, content.as_bytes()))
}

/// Each input's content is its path.
pub(crate) fn started(inputs: &[&str], outputs: &[&str]) -> StageStarted {
    let spec = Spec::builder()
        .kind("command")
        .params(Default::default())
        .inputs(inputs.iter().map(|path| path.parse().unwrap()).collect())
        .outputs(outputs.iter().map(|path| Output::builder().path(path.parse().unwrap()).build()).collect());
    let environment = Environment::builder()
        .stagelog("0")
        .host("host")
        .os(Os::builder().name("os").kernel("kernel").build())
        .cpu(Cpu::builder().architecture("cpu").model("model").features(Vec::new()).build())
        .threads(1)
        .umask(0)
        .project("/project");
    let inputs = inputs.iter().map(|path| file(&(path, path))).collect();
    StageStarted::builder().spec(spec.build()).inputs(inputs).environment(environment.build()).build()
}

pub(crate) fn finished(outputs: &[(&str, &str)]) -> StageFinished {
    let evidence = Evidence::builder().wall_ms(1).build();
    StageFinished::builder().outputs(outputs.iter().map(file).collect()).evidence(evidence).build()
}

pub(crate) fn failed() -> StageFailed {
    StageFailed::builder().cause(Cause::Failed).message("no").build()
}

/// Locks the one file `plan`, with this content.
pub(crate) fn lock(content: &str) -> ProtocolLocked {
    ProtocolLocked::builder().files([("plan".parse().unwrap(), Digest::of(content))].into()).build()
}

/// Starts a stage that downloads the file `data`, and that may require a lock.
pub(crate) fn download(lock: Option<&str>) -> StageStarted {
    let mut started = started(&[], &["data"]);
    started.spec.kind = "acquire".to_owned();
    started.spec.lock = lock.map(|name| name.parse().unwrap());
    started.spec.params.insert("url".to_owned(), "https://example.org".into());
    started
}

/// Reports the file `data`, whose content is its name, as confirming the lock in the event `lock`.
pub(crate) fn confirming(lock: u64) -> SourceAcquired {
    let source = SourceAcquired::builder().path("data").sha256(Digest::of("data")).size(4);
    source.phase(Phase::LockedConfirmation).lock(lock).build()
}

/// The verdict of a rerun that wrote one file with this content.
pub(crate) fn replayed(content: &str) -> StageReplayed {
    let output =
        crate::plan::judge(Contract::Bytes, &file(&("out", "1")), Some(&file(&("out", content))), &[]);
    let of = Recorded::builder().ledger(LEDGER.into()).run([1; 16].into()).index(0).build();
    StageReplayed::builder().of(of).verdict(output.verdict).outputs(vec![output]).build()
}
