//! Counts and holds up the runs of a stage from outside. A rerun cannot do that with files, since all that it writes
//! outside its folder is thrown away.

use std::{fs, io::Write as _, net::TcpListener, thread, time::Duration};

use super::sandbox::Sandbox;

/// Returns a shell command for a stage. Each call adds a line to `$SANDBOX/NAME.began`, waits while `$SANDBOX/hold` is
/// there, and prints how many lines that file has.
pub fn turnstile(sandbox: &Sandbox, name: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let began = sandbox.root().join(format!("{name}.began"));
    let hold = sandbox.root().join("hold");
    thread::spawn(move || {
        for mut caller in listener.incoming().flatten() {
            let Ok(mut file) = fs::File::options().create(true).append(true).open(&began) else { return };
            file.write_all(b"\n").unwrap();
            let count = file.metadata().unwrap().len();
            let hold = hold.clone();
            thread::spawn(move || {
                while hold.exists() {
                    thread::sleep(Duration::from_millis(20));
                }
                // The stage may have been killed meanwhile.
                let _ = writeln!(caller, "{count}");
            });
        }
    });
    format!("bash --norc -c 'read n < /dev/tcp/127.0.0.1/{port}; echo $n'")
}
