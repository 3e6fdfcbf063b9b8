//! A client whose mirror keeps only the recent events.

use crate::{
    sandbox::{Sandbox, until},
    serve::{ANY_PORT, host, operator, serve},
};

const MIRROR: &str = "$(echo $HOME/.local/state/stagelog/*)";

/// Returns a host whose first segment is full. That segment has a run of the stage `old`.
fn host_with_a_full_segment() -> Sandbox {
    let host = host();
    host.ok("stagelog record old --out made -- sh -c 'echo 1 > made'");
    let long_event = format!("{{\"kind\":\"x.long\",\"body\":\"{}\"}}\n", "x".repeat(58_000));
    host.write("long", long_event.repeat(1200));
    host.ok("stagelog append long; stagelog record later -- true; test $(ls .stagelog/journal | wc -l) = 2");
    host
}

#[test]
fn it_drops_full_segments_and_fetches_what_a_command_needs_of_them() {
    let host = host_with_a_full_segment();
    let (_server, url) = serve(&host, ANY_PORT);
    let mut client = operator(&host, "client");
    client.variables.push(("STAGELOG_LEDGER", url));
    let has_dropped = format!("test $(du -sm {MIRROR} | cut -f1) -lt 20");

    // A mirror is whole unless the user says otherwise, and shrinks when they do.
    let whole_log = client.ok("stagelog log --json --stage old");
    client.ok(&format!("test $(du -sm {MIRROR} | cut -f1) -gt 64"));
    client.expect("STAGELOG_MIRROR=thin stagelog status", 2, "set it to `whole` or `recent`");
    client.ok(&format!("cp -a {MIRROR}/journal/0000000000000000.jsonl ../first"));
    client.variables.push(("STAGELOG_MIRROR", "recent".to_owned()));
    client.ok(&format!("stagelog record new -- true; {has_dropped}"));
    assert_eq!(client.ok("stagelog log --json --stage old"), whole_log);
    client.expect("stagelog restore old; stagelog why made", 0, "old");

    // A kill can leave a segment beside its note, or come before the new seal.
    for crash in [format!("cp ../first {MIRROR}/journal/0000000000000000.jsonl"), format!("rm {MIRROR}/seal")]
    {
        assert_eq!(client.ok(&format!("{crash}; stagelog log --json --stage old")), whole_log);
        client.ok(&has_dropped);
    }

    // A new mirror makes its index from what it has dropped, and an audit reads all of that.
    client.ok(&format!("rm -r {MIRROR}; stagelog verify --trust {}", host.path("founder.key").display()));
    client.ok(&has_dropped);
    client.expect("stagelog status --spool ../spool", 3, "has only the recent events");
    client.expect(&format!("stagelog --ledger {MIRROR} log --stage old"), 3, "has only the recent events");
}

#[test]
fn it_refuses_other_events_than_those_that_it_dropped() {
    let host = host_with_a_full_segment();
    let (server, url) = serve(&host, ANY_PORT);
    let mut client = Sandbox::new();
    client.variables.extend([("STAGELOG_LEDGER", url.clone()), ("STAGELOG_MIRROR", "recent".to_owned())]);
    client.ok("stagelog status");
    drop(server);

    // This server has the true checkpoint, and tells another story of the stage `old`.
    host.write("liar.py", LIAR);
    let _liar = host.start(&format!(
        "python3 liar.py {} > ../listening",
        url.rsplit(':').next().unwrap().trim_matches('/')
    ));
    until("the other server", || host.has("../listening") && host.read("../listening").ends_with('\n'));
    for command in ["stagelog log --stage old", "stagelog verify"] {
        client.expect(command, 4, "are not those that this host had from it");
    }
}

const LIAR: &str = r#"
import glob, http.server, sys, urllib.parse
lines = [line for path in sorted(glob.glob(".stagelog/journal/*")) for line in open(path, "rb")]

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        if url.path.endswith("checkpoint"):
            body = open(".stagelog/checkpoint", "rb").read()
        else:
            query = {key: int(value) for key, value in urllib.parse.parse_qsl(url.query)}
            body = b"".join(lines[query["from"]:][:query["count"]]).replace(b"echo 1", b"echo 2")
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("listening", flush=True)
server.serve_forever()
"#;
