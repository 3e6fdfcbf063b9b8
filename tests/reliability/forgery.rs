//! Seeded mutations of a ledger, by someone who has every key but the founder's.

use std::fs;

use fastrand::Rng;
use ledger_schema::PrivateKey;

use crate::{effort, forge, sandbox::Sandbox};

const ORIGIN: &str = "lab.example/pumps";
const HISTORY: &str = r#"for stage in a b c; do
    stagelog record $stage --out $stage -- sh -c "echo $stage > $stage"
    printf '{"kind":"x.approved","body":{"by":"%s"}}\n' $stage $stage | stagelog append
done; fails 1 stagelog record bad -- false"#;

#[derive(Clone, Copy, Debug)]
enum Mutation {
    Edit,
    Drop,
    Insert,
    Swap,
    Duplicate,
    Splice,
    Resign,
}

struct Forger {
    lines: Vec<String>,
    checkpoint: String,
    /// The lines and checkpoints of a fork of the ledger, and of another under the same key and origin.
    others: [(Vec<String>, String); 2],
    key: PrivateKey,
    /// The whole ledger, as founded and signed by the forger's key.
    retold: Vec<String>,
}

impl Forger {
    fn journal(&self, mutation: Mutation, random: &mut Rng) -> Vec<Vec<u8>> {
        let bytes = |lines: &[String]| lines.iter().map(|line| line.clone().into_bytes()).collect::<Vec<_>>();
        let mut lines = bytes(&self.lines);
        let [at, other] = [(); 2].map(|()| random.usize(..lines.len()));
        let span = at..lines.len().min(at + random.usize(1..4));
        match mutation {
            Mutation::Edit => {
                let position = random.usize(..lines[at].len());
                match random.u8(..4) {
                    0 => lines[at][position] ^= 1 << random.u8(..8),
                    1 => lines[at][position] = random.alphanumeric() as u8,
                    2 => lines[at].insert(position, random.choice(*b" \t\r0a,\"").unwrap()),
                    _ => drop(lines[at].remove(position)),
                }
            }
            Mutation::Drop if random.bool() => lines.truncate(at),
            Mutation::Drop => drop(lines.drain(span)),
            Mutation::Insert => lines.insert(at + 1, self.retold[other].clone().into()),
            Mutation::Swap => lines.swap(at, other),
            Mutation::Duplicate => lines.insert(other + 1, lines[at].clone()),
            Mutation::Splice => {
                let theirs = bytes(&self.others[random.usize(..2)].0);
                match random.u8(..3) {
                    0 => lines.insert(at, theirs[other].clone()),
                    1 => drop(lines.splice(span.clone(), theirs[span].to_vec())),
                    _ => drop(lines.splice(at.., theirs[at..].to_vec())),
                }
            }
            Mutation::Resign => {
                let span = if random.bool() { span } else { random.usize(..=at)..lines.len() };
                lines.splice(span.clone(), bytes(&self.retold[span]));
            }
        }
        lines
    }

    /// The old checkpoint, one of the forger's, one with the old signature, or the founder's of another log.
    fn checkpoint(&self, lines: &[Vec<u8>], random: &mut Rng) -> String {
        let own = forge::checkpoint(ORIGIN, lines, &self.key);
        let text = own.split_once("\n\n").unwrap().0;
        let signature = self.checkpoint.split_once("\n\n").unwrap().1;
        let choices = [
            self.checkpoint.clone(),
            format!("{text}\n\n{signature}"),
            own.clone(),
            self.others[random.usize(..2)].1.clone(),
        ];
        random.choice(choices).unwrap()
    }
}

#[test]
fn no_mutation_passes() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("stagelog init --origin {ORIGIN} > founder; stagelog record shared -- true"));
    sandbox.ok("stagelog verify --keep seen");
    let fork = sandbox.copy();
    let other = sandbox.copy();
    other.ok(&format!("rm -rf .stagelog; stagelog init --origin {ORIGIN}; stagelog record shared -- true"));
    let [(lines, checkpoint), others @ ..] = [&sandbox, &fork, &other].map(|ledger| {
        ledger.ok(HISTORY);
        (ledger.lines(), ledger.read(".stagelog/checkpoint"))
    });
    let key = PrivateKey::from_seed([7; 32]);
    let founded =
        |line: &String| line.replace(&sandbox.key().public().to_string(), &key.public().to_string());
    let forger =
        Forger { retold: forge::resigned(lines.iter().map(founded), &key), lines, checkpoint, others, key };

    let verify = |name: &str, journal: &[u8], checkpoint: &str| {
        sandbox.write(&format!("../{name}/journal/0000000000000000.jsonl"), journal);
        sandbox.write(&format!("../{name}/checkpoint"), checkpoint);
        let ended = sandbox.run(&format!("exec stagelog verify ../{name} --trust founder"));
        // An audit from the kept state does not read the old events. It may pass a log in which only those were
        // changed, and then only under the checkpoint that the founder signed of the genuine ones.
        let since = sandbox.run(&format!("exec stagelog verify ../{name} --trust founder --since seen"));
        let new_lines = |journal: &[u8]| {
            journal.split_inclusive(|&byte| byte == b'\n').skip(3).flatten().copied().collect::<Vec<_>>()
        };
        let has_genuine_end =
            [(&forger.lines, &forger.checkpoint), (&forger.others[0].0, &forger.others[0].1)].iter().any(
                |(lines, signed)| {
                    journal.ends_with(&new_lines(lines.concat().as_bytes())) && *signed == checkpoint
                },
            );
        assert!(
            since.code == ended.code || since.code == 4 || (since.code == 0 && has_genuine_end),
            "{name}{since}"
        );
        fs::remove_dir_all(sandbox.root().join(name)).unwrap();
        ended
    };
    verify("sound", forger.lines.concat().as_bytes(), &forger.checkpoint).exits(0);

    use Mutation::{Drop, Duplicate, Edit, Insert, Resign, Splice, Swap};
    let mutations = [Edit, Drop, Insert, Swap, Duplicate, Splice, Resign].into_iter().cycle();
    let mut random = effort::random();
    let cases = mutations.take(10_000).map(|mutation| (mutation, random.u64(..))).collect();
    effort::try_cases("forgeries", cases, 200, |&(mutation, seed)| {
        let mut random = Rng::with_seed(seed);
        // What the founder did sign whole is no forgery. Only `--since` tells a fork from the log.
        let is_genuine = |journal: &[u8]| {
            [&forger.lines, &forger.others[0].0, &forger.others[1].0]
                .iter()
                .any(|lines| lines.concat().as_bytes() == journal)
        };
        let mut attempts = std::iter::repeat_with(|| forger.journal(mutation, &mut random));
        let lines = attempts.find(|lines| !is_genuine(&lines.concat())).unwrap();
        let ended = verify(&seed.to_string(), &lines.concat(), &forger.checkpoint(&lines, &mut random));
        // An edit of event 0's version asks for a later release.
        let is_refused = ended.code == 4 || (ended.code == 3 && ended.stderr.contains("format version"));
        assert!(is_refused, "{mutation:?} from {seed}{ended}");
    });
}
