//! Many clients of one server. Each has a connection and a chain, and sends one event at a time.

use std::time::{Duration, Instant, SystemTime};

use ledger_schema::{Chain, Checkpoint, Draft, Entry, PrivateKey};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader},
    net::TcpStream,
    task::JoinSet,
};

use crate::Result;

pub fn run(address: &str, key: &str, clients: usize, events: usize) -> Result<Value> {
    let key = PrivateKey::from_pem(&std::fs::read_to_string(key)?).ok_or("that is no private key")?;
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let mut first = Client::connect(address).await?;
        let founding = first.ask(&request("GET /v1/events?count=1", "")).await?;
        let ledger = Entry::parse(founding.trim_end().as_bytes())?.event().ledger;
        let seen = Checkpoint::claimed(&first.ask(&request("GET /checkpoint", "")).await?.parse()?)?.head;

        // Operators sign on their own hosts, so that is done before the clock starts.
        let mut work = Vec::new();
        for _ in 0..clients {
            let mut chain = Chain::new(ledger, random()?.into(), random()?.into(), key.public().id());
            let sign = |number| {
                let draft = Draft::asserted("x.measured", &format!(r#"{{"step":{number},"note":"{:.<100}"}}"#, ""))?;
                let entry = chain.link(draft, SystemTime::now().try_into()?, || seen)?.sign(&key);
                Ok(request("POST /v1/events", entry.line()))
            };
            work.push((0..events).map(sign).collect::<Result<Vec<_>>>()?);
        }
        let mut tasks = JoinSet::new();
let start = Instant::now();
        for requests in work {
            tasks.spawn(Client::connect(address).await?.send_all(requests));
        }
        let mut waits = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let rate = waits.len() as f64 / start.elapsed().as_secs_f64();
        waits.sort();
        let percentile = |share: usize| waits[(waits.len() - 1) * share / 100].as_secs_f64();
        Ok(json!({ "events": waits.len(), "rate": rate, "p50_seconds": percentile(50), "p99_seconds": percentile(99) }))
    })
}

pub fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|error| error.to_string().into())
}

fn request(start: &str, body: &str) -> String {
    format!("{start} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

struct Client(BufReader<TcpStream>);

impl Client {
    async fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    /// How long each took to be acknowledged.
    async fn send_all(mut self, requests: Vec<String>) -> Result<Vec<Duration>> {
        let mut waits = Vec::new();
        for request in &requests {
            let start = Instant::now();
            let answer = self.ask(request).await?;
            waits.push(answer.contains(r#""appended":1"#).then(|| start.elapsed()).ok_or(answer)?);
        }
        Ok(waits)
    }

    /// Gives the answer's body.
    async fn ask(&mut self, request: &str) -> Result<String> {
        self.0.write_all(request.as_bytes()).await?;
        let mut head = String::new();
        while self.0.read_line(&mut head).await? > 2 {}
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")).ok_or("it hung up")?;
        let mut body = vec![0; length.parse()?];
        self.0.read_exact(&mut body).await?;
        Ok(String::from_utf8(body)?)
    }
}
