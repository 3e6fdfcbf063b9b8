//! Runs `nvidia-smi`, and reads its tables.

use std::{
    collections::BTreeMap,
    io,
    process::{Command, Stdio},
    sync::mpsc,
    time::Duration,
};

use ledger_schema::body::Gpu;

use super::SmiError;
use crate::{base::os, host::environment::programs};

/// With a card in a bad state, `nvidia-smi` may never answer.
const PATIENCE: Duration = Duration::from_secs(60);

/// The cells of one row that have a value, by column.
type SmiRow = BTreeMap<String, String>;

/// Asks for every card of this host.
pub fn query_cards() -> Result<Vec<Gpu>, SmiError> {
    const BASIC_FIELDS: &str = "--query-gpu=index,uuid,name,driver_version,memory.total";
    let table = match query(&format!("{BASIC_FIELDS},mig.mode.current,compute_cap")) {
        Ok(table) => table,
        // Older drivers refuse the whole query for a field that they lack.
        Err(_) => query(BASIC_FIELDS)?,
    };
    Ok(parse_cards(&table))
}

/// Describes the compute processes on a card, for people.
pub fn query_processes(card: &Gpu) -> Result<Vec<String>, SmiError> {
    let table = query("--query-compute-apps=gpu_uuid,pid,process_name")?;
    Ok(parse_processes(&table, card))
}

/// Returns how much of a card's memory is in use, unless that is kept from us.
pub fn query_used_mebibytes(card: &Gpu) -> Result<Option<u64>, SmiError> {
    let rows = rows(&query("--query-gpu=index,memory.used")?);
    let row = rows.iter().find(|row| row.get("index") == Some(&card.index.to_string()));
    Ok(row.and_then(|row| mebibytes(row, "memory.used")))
}

/// A part of a card.
pub struct MigInstance {
    /// The index of its card.
    pub card: u32,
    pub uuid: String,
}

/// Lists the MIG instances of all cards. No table has them.
pub fn query_instances() -> Result<Vec<MigInstance>, SmiError> {
    Ok(parse_instances(&output_of(&["-L"])?))
}

/// Reads lines such as `GPU 0: NAME (UUID: GPU-…)`. Below each, its parts have `MIG 1g.5gb Device 0: (UUID: MIG-…)`.
fn parse_instances(listing: &str) -> Vec<MigInstance> {
    let mut instances = Vec::new();
    let mut card = None;
    for line in listing.lines().map(str::trim) {
        if let Some(rest) = line.strip_prefix("GPU ") {
            card = rest.split(':').next().and_then(|index| index.parse().ok());
        } else if line.starts_with("MIG ")
            && let Some(card) = card
            && let Some((_, uuid)) = line.split_once("(UUID: ")
        {
            instances.push(MigInstance { card, uuid: uuid.trim_end_matches(')').to_owned() });
        }
    }
    instances
}

/// Returns the CSV table that `nvidia-smi` prints for an option.
fn query(option: &str) -> Result<String, SmiError> {
    output_of(&[option, "--format=csv"])
}

fn output_of(options: &[&str]) -> Result<String, SmiError> {
    // Most hosts have none. To look for it is ten times as quick as to fail to start it, and every recording asks.
    let search_path = os::variable("PATH");
    let program = programs::resolve("nvidia-smi", ".".as_ref(), search_path.as_deref());
    let mut command = Command::new(program.ok_or(SmiError::NotInstalled)?);
    command.args(options).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let child = match command.spawn() {
        Ok(child) => child,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(SmiError::NotInstalled),
        Err(error) => return Err(SmiError::CannotRun(error)),
    };
    // Another thread does the waiting, so that this one can give up.
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(child.wait_with_output()).ok());
    let Ok(Ok(output)) = receiver.recv_timeout(PATIENCE) else { return Err(SmiError::NoAnswer) };

    let text = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        return Err(SmiError::Failed { first_line: text.trim().lines().next().map(str::to_owned) });
    }
    Ok(text.into_owned())
}

fn rows(table: &str) -> Vec<SmiRow> {
    let mut lines = table.lines().filter(|line| !line.trim().is_empty());
    let header = lines.next().unwrap_or_default();
    let columns: Vec<_> = header.split(", ").map(without_unit).collect();

    let mut rows = Vec::new();
    for line in lines {
        // The last cell may hold commas of its own.
        let cells = line.splitn(columns.len(), ", ").map(str::trim);
        let mut row = SmiRow::new();
        for (&column, cell) in columns.iter().zip(cells) {
            if has_value(cell) {
                row.insert(column.to_owned(), cell.to_owned());
            }
        }
        rows.push(row);
    }
    rows
}

/// Returns the name in a heading such as `memory.total [MiB]`.
fn without_unit(heading: &str) -> &str {
    heading.split(" [").next().unwrap_or(heading).trim()
}

fn has_value(cell: &str) -> bool {
    // In brackets stand `[N/A]`, `[Not Supported]`, `[Insufficient Permissions]` and their like.
    !cell.starts_with('[') && !matches!(cell, "" | "N/A")
}

/// Reads a table of cards. A row with no index is skipped.
pub fn parse_cards(table: &str) -> Vec<Gpu> {
    rows(table).into_iter().filter_map(parse_card).collect()
}

fn parse_card(mut row: SmiRow) -> Option<Gpu> {
    let card = Gpu::builder()
        .index(row.get("index")?.parse().ok()?)
        .name(row.remove("name").unwrap_or_else(|| "unknown".to_owned()))
        .maybe_uuid(row.remove("uuid"))
        .maybe_compute_capability(row.remove("compute_cap"))
        .maybe_mig(row.get("mig.mode.current").map(|mode| mode == "Enabled"))
        .maybe_memory_bytes(memory_bytes(&row))
        .maybe_driver(row.remove("driver_version"));
    Some(card.build())
}

fn memory_bytes(row: &SmiRow) -> Option<u64> {
    Some(mebibytes(row, "memory.total")?.saturating_mul(1 << 20))
}

fn mebibytes(row: &SmiRow, column: &str) -> Option<u64> {
    row.get(column)?.strip_suffix(" MiB")?.parse().ok()
}

fn parse_processes(table: &str, card: &Gpu) -> Vec<String> {
    let mut processes = Vec::new();
    for row in rows(table) {
        // A process is left out only if it is known to be on another card.
        if let Some(its_card) = row.get("gpu_uuid")
            && let Some(this_card) = &card.uuid
            && its_card != this_card
        {
            continue;
        }
        let program = row.get("process_name").map_or("a hidden process", |command| program_name(command));
        let pid = row.get("pid").map_or("hidden", String::as_str);
        processes.push(format!("{program} (pid {pid})"));
    }
    processes
}

/// Cuts the options and the folders off a command line. They may be private, and the result goes into the ledger.
fn program_name(command: &str) -> &str {
    let path = command.split(" -").next().unwrap_or(command);
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARDS: &str = "index, uuid, name, memory.total [MiB], mig.mode.current\n\
                         0, GPU-a, H100, 2 MiB, [N/A]\n\
                         N/A, GPU-b, H100, 2 MiB, Enabled\n";

    #[test]
    fn a_cell_with_no_value_is_unknown_and_a_card_needs_an_index() {
        let [card] = &parse_cards(CARDS)[..] else { panic!("one card has an index") };
        assert_eq!(card.memory_bytes, Some(2 << 20));
        assert_eq!(card.mig, None);
    }

    #[test]
    fn a_process_is_named_without_its_folder_or_options() {
        let table = "gpu_uuid, pid, process_name\n\
                     GPU-a, 7, /home/me/python --key a, b\n\
                     GPU-b, 8, other\n\
                     [N/A], [N/A], [Insufficient Permissions]\n";
        let processes = parse_processes(table, &parse_cards(CARDS)[0]);
        assert_eq!(processes, ["python (pid 7)", "a hidden process (pid hidden)"]);
    }
}
