//! Verifies a ledger, and lists what its stages last wrote: `cargo run --example outputs PLACE KEY_FILE`.

use stagelog::Auditor;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, place, key_file] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: outputs PLACE KEY_FILE".into());
    };
    let founder = std::fs::read_to_string(key_file)?.trim().parse()?;
    let ledger = Auditor::trusting(&founder).verify(place)?;

    println!("{} events", ledger.events());
    for run in ledger.stages().iter().filter_map(|stage| stage.success.as_ref()) {
        for output in &run.finished.outputs {
            println!("{:.12} {:?}, by {:?}", output.digest, output.path.as_str(), run.name.as_str());
        }
    }
    Ok(())
}
