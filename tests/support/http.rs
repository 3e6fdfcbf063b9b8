//! A web server on loopback that misbehaves as a test tells it to.

use std::{
    collections::VecDeque,
    io::{self, BufRead as _, BufReader, Write as _},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

/// How one request is answered. Once a script is used up, all are answered well.
pub enum Answer {
    /// The connection is closed after this many bytes of the body.
    Cut(usize),
    /// It is left open, and silent.
    Stall(usize),
    /// A status line, with any fields after it, and no body.
    Head(&'static str),
}

#[derive(Default)]
pub struct State {
    pub content: Vec<u8>,
    pub etag: Option<&'static str>,
    pub ignores_range: bool,
    pub ignores_if_range: bool,
    pub script: VecDeque<Answer>,
    /// Where each request asked to start.
    pub starts: Vec<usize>,
    stalled: Vec<TcpStream>,
}

pub struct Server {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn serving(content: impl Into<Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/data.bin", listener.local_addr().unwrap());
        let state =
            Arc::new(Mutex::new(State { content: content.into(), etag: Some("\"1\""), ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A client that hangs up is no failure of the server.
                let _ = shared.lock().unwrap().answer(stream);
            }
        });
        Self { url, state }
    }

    pub fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.state.lock().unwrap())
    }

    /// Where the requests since the last call asked to start.
    pub fn starts(&self) -> Vec<usize> {
        self.with(|state| std::mem::take(&mut state.starts))
    }
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) -> io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let field = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let asked = field("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.starts.push(asked);
        let is_same = self.ignores_if_range || field("if-range: ").is_none_or(|tag| Some(tag) == self.etag);
        let start = if is_same && !self.ignores_range { asked } else { 0 };
        let length = self.content.len();

        let status = match (self.script.front(), start) {
            (Some(Answer::Head(head)), _) => head.to_string(),
            (_, 0) => "200 OK".to_owned(),
            _ => format!("206 Partial Content\r\nContent-Range: bytes {start}-{}/{length}", length - 1),
        };
        let (promised, sent) = match self.script.pop_front() {
            Some(Answer::Head(_)) => (0, 0),
            Some(Answer::Cut(sent)) => (length - start, sent),
            Some(Answer::Stall(sent)) => {
                self.stalled.push(stream.try_clone()?);
                (length - start, sent)
            }
            None => (length - start, length - start),
        };
        let etag = self.etag.map(|tag| format!("ETag: {tag}\r\n")).unwrap_or_default();
        write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n{etag}Content-Length: {promised}\r\n\r\n")?;
        stream.write_all(&self.content[start..][..sent])
    }
}
