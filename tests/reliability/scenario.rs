//! Strikes a command at each of its file system calls, with a kill, a failure and a power cut, and checks what is left.

use std::{collections::HashSet, fs};

use crate::{
    disk::{self, Disk},
    effort,
    intercept::{self, Call, Fate},
    sandbox::{Ended, JOURNAL, Running, Sandbox, until},
};

pub struct Scenario {
    pub name: &'static str,
    /// Each trial has a copy.
    pub before: Sandbox,
    /// Runs in that copy, which is not sealed.
    pub prepare: &'static str,
    pub command: &'static str,
    /// Is in the journal once the command has succeeded.
    pub promise: &'static str,
    /// The next command, and what else must hold before and after it.
    pub next: &'static str,
    /// A command with more calls than this has a seeded sample of them struck.
    pub most_struck_calls: usize,
    /// The host of the ledger, if the command is the client of a server. Each trial has a copy of that too.
    pub host: Option<Sandbox>,
}

/// The place where a scenario's command runs once.
struct Trial {
    sandbox: Sandbox,
    server: Option<Server>,
}

struct Server {
    _process: Running,
    host: Sandbox,
}

impl Server {
    fn start(host: Sandbox) -> Self {
        host.write("../url", "");
        let process = host.start("stagelog serve --listen 127.0.0.1:0 > ../url");
        until("the server", || host.read("../url").ends_with('\n'));
        Self { _process: process, host }
    }

    fn take_client(&self, client: &mut Sandbox) {
        client.variables.push(("STAGELOG_LEDGER", self.host.read("../url").trim().to_owned()));
    }
}

const SEAL: &str = "stagelog checkpoint";
pub const APPEND: &str = "stagelog append ../next";

impl Scenario {
    pub fn new(name: &'static str, before: Sandbox, command: &'static str, promise: &'static str) -> Self {
        before.write("../next", r#"{"kind":"x.next","body":1}"#);
        Self {
            name,
            before,
            prepare: SEAL,
            command,
            promise,
            next: APPEND,
            most_struck_calls: usize::MAX,
            host: None,
        }
    }

    fn trial(&self) -> Trial {
        let mut sandbox = self.before.copy();
        let server = self.host.as_ref().map(|host| Server::start(host.copy()));
        if let Some(server) = &server {
            server.take_client(&mut sandbox);
        }
        sandbox.ok(self.prepare);
        if let Some(server) = &server {
            // The client's mirror is then behind, and must first take these events.
            server.host.ok("stagelog append events");
        }
        Trial { sandbox, server }
    }

    pub fn survives(&self) {
        let mut calls = 0;
        let count = |_: &Call| {
            calls += 1;
            Fate::Proceed
        };
        intercept::run(&self.trial().sandbox, self.command, count).exits(0);
        let mut random = effort::random();
        for (word, fate) in
            [("kills", Fate::Kill), ("EIO", Fate::Fail(libc::EIO)), ("ENOSPC", Fate::Fail(libc::ENOSPC))]
        {
            let mut struck_calls = Vec::from_iter(0..calls);
            random.shuffle(&mut struck_calls);
            struck_calls.truncate(self.most_struck_calls);
            effort::try_cases(&format!("{} of {calls} calls, {word}", self.name), struck_calls, 8, |&at| {
                self.strike(at, fate)
            });
        }
        self.cut_power();
    }

    /// Fails each look at the file or folder `name` in turn. No such error may be taken to mean that it is not there.
    pub fn survives_failed_looks_at(&self, name: &str) {
        let mut positions = 0..;
        let mut looks = Vec::new();
        let note = |call: &Call| {
            let position = positions.next();
            if call.name.contains("stat") && call.path.ends_with(name) {
                looks.extend(position);
            }
            Fate::Proceed
        };
        intercept::run(&self.trial().sandbox, self.command, note).exits(0);
        assert!(!looks.is_empty(), "{} never looks at {name}", self.name);
        for at in looks {
            self.strike(at, Fate::Fail(libc::EIO));
        }
    }

    fn strike(&self, at: usize, fate: Fate) {
        let Trial { sandbox, server } = self.trial();
        let log_keeper = server.as_ref().map_or(&sandbox, |server| &server.host);
        let mut calls = 0..;
        let mut struck = None;
        let mut witness = Witness::default();
        let decide = |call: &Call| {
            witness.look(log_keeper);
            if calls.next() == Some(at) { struck.insert((call.clone(), fate)).1 } else { Fate::Proceed }
        };
        let ended = intercept::run(&sandbox, self.command, decide);
        let story = format!("{}: call {at}, {struck:?}{ended}", self.name);
        let is_orderly = |Ended { code, stderr, .. }: &Ended| {
            *code == 0 || ([1, 2, 3, 4, 125].contains(code) && !stderr.is_empty())
        };
        assert!((fate == Fate::Kill || is_orderly(&ended)) && !ended.stderr.contains("panicked"), "{story}");
        self.check(&sandbox, server.as_ref(), witness.look(log_keeper), ended.code == 0, &story);
    }

    fn cut_power(&self) {
        let Trial { sandbox, server } = self.trial();
        let log_keeper = server.as_ref().map_or(&sandbox, |server| &server.host);
        let mut random = effort::random();
        let mut witness = Witness::default();
        let mut disk = Disk::new(sandbox.root());
        let mut cuts = HashSet::new();
        let mut cut = |disk: &mut Disk, is_acknowledged: bool| {
            disk.observe();
            let images = [disk.image(None), disk.image(Some(&mut random))];
            cuts.extend(images.map(|image| (image, witness.look(log_keeper).clone(), is_acknowledged)));
        };
        let mut last_changed = true;
        let decide = |call: &Call| {
            let may_change = !["stat", "read", "access", "seek", "getdents", "lock"]
                .iter()
                .any(|verb| call.name.contains(verb));
            // Between two calls that only look, the disk stands still.
            if std::mem::replace(&mut last_changed, may_change) || may_change {
                cut(&mut disk, false);
                disk.hear(call);
            }
            Fate::Proceed
        };
        intercept::run(&sandbox, self.command, decide).exits(0);
        for _ in 0..20 {
            cut(&mut disk, true);
        }

        let (after, during): (Vec<_>, Vec<_>) = cuts.into_iter().partition(|cut| cut.2);
        for (when, mut cuts) in [("during", during), ("after", after)] {
            cuts.sort();
            effort::try_cases(
                &format!("{}, power cuts {when} it", self.name),
                cuts,
                8,
                |(image, witness, is_acknowledged)| {
                    let mut restored = Sandbox::new();
                    disk::restore(image, restored.root());
                    if let Some(server) = &server {
                        server.take_client(&mut restored);
                    }
                    self.check(
                        &restored,
                        server.as_ref(),
                        witness,
                        *is_acknowledged,
                        &format!("{}: a power cut {when} it", self.name),
                    );
                },
            );
        }
    }

    #[track_caller]
    fn check(
        &self,
        sandbox: &Sandbox,
        server: Option<&Server>,
        witness: &Witness,
        is_acknowledged: bool,
        story: &str,
    ) {
        let holds = |script: &str| {
            let ended = sandbox.run(script);
            assert_eq!(ended.code, 0, "{story}\nthen:{ended}");
            ended.stdout
        };
        holds(self.next);
        // Founding a ledger is not acknowledged by its checkpoint, but by its journal.
        match &witness.0 {
            Some(checkpoint) if is_acknowledged || self.before.has(JOURNAL) => {
                sandbox.write("../seen", checkpoint);
                holds("stagelog verify --objects --since ../seen");
            }
            _ => {
                holds("stagelog verify --objects");
            }
        }

        let journal = match server {
            Some(Server { host, .. }) => {
                // The client's own copy of an object must not hide that the server lacks it.
                let audit = host.run("stagelog verify --objects");
                assert_eq!(audit.code, 0, "{story}\nthen, on the server's host:{audit}");
                host.read(JOURNAL)
            }
            None => sandbox.read(JOURNAL),
        };
        assert!(!is_acknowledged || journal.contains(self.promise), "{story}\nan acknowledged event is lost");
        let last = journal.lines().rfind(|line| line.contains(r#""kind":"stage."#));
        if last.is_some_and(|line| line.contains(r#""kind":"stage.started""#)) {
            assert!(holds("stagelog status").contains("interrupted"), "{story}");
        }
    }
}

/// The last checkpoint that anyone could have copied. All that it covers must be there for ever.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Witness(Option<Vec<u8>>);

impl Witness {
    fn look(&mut self, sandbox: &Sandbox) -> &Self {
        self.0 = fs::read(sandbox.path(".stagelog/checkpoint")).ok().or(self.0.take());
        self
    }
}
