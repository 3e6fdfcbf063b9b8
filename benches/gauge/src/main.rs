//! What the benchmarks need in Rust. Each command prints one JSON object.

mod limits;
mod load;
mod year;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let figures = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["limits"] => limits::measure()?,
        ["read", ref files @ ..] => limits::read(files)?,
        ["load", address, key, clients, events] => {
            load::run(address, key, clients.parse()?, events.parse()?)?
        }
        ["year", ledger, key, names, runs, long] => {
            year::run(ledger.as_ref(), key, names.parse()?, runs.parse()?, long.parse()?)?
        }
        _ => {
            return Err("usage: gauge limits | read FILE… | load ADDRESS KEY_FILE CLIENTS EVENTS_EACH | \
                year LEDGER KEY_FILE NAMES RUNS EVENTS"
                .into());
        }
    };
    println!("{figures}");
    Ok(())
}
