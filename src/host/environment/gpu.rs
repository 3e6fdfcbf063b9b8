//! The host's NVIDIA cards, as `nvidia-smi` reports them.

use std::{
    collections::BTreeMap,
    fmt, io,
    process::{Command, Stdio},
    str::FromStr,
    sync::{LazyLock, mpsc},
    time::Duration,
};

use ledger_schema::body::{Gpu, Gpus};

use crate::base::error::{Error, Result};

/// How the error for a missing GPU starts.
pub const ABSENT: &str = "there is no GPU";

/// With a card in a bad state, `nvidia-smi` may never answer.
const PATIENCE: Duration = Duration::from_secs(60);

/// Where the user asked built-in stages to compute.
#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Cpu,
    Cuda(u32),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|n| n.parse().ok())
                .map(Self::Cuda)
                .ok_or("use cpu or cuda:N"),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
        }
    }
}

/// A card that CUDA programs can see.
pub struct Visible {
    /// The N of `cuda:N`.
    pub number: u32,
    /// How CUDA and Docker name it, or its MIG instance.
    pub id: String,
    pub card: &'static Gpu,
}

impl Visible {
    /// The Docker engine may count cards otherwise than a job that sees only some of them.
    pub fn lasting_id(&self) -> String {
        self.mig_instance().or(self.card.uuid.as_deref()).unwrap_or(&self.id).to_owned()
    }

    pub fn mig_instance(&self) -> Option<&str> {
        self.id.starts_with("MIG-").then_some(&self.id)
    }
}

impl fmt::Display for Visible {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.number, self.card.name)
    }
}

static CARDS: LazyLock<Result<Vec<Gpu>, String>> = LazyLock::new(|| {
    const FIELDS: &str = "--query-gpu=index,uuid,name,driver_version,memory.total";
    // Older drivers refuse the whole query for a field that they lack.
    let rows = query(&format!("{FIELDS},mig.mode.current,compute_cap")).or_else(|_| query(FIELDS))?;
    Ok(rows.into_iter().filter_map(card).collect())
});

/// Every card, or why there is none.
pub fn cards() -> Result<&'static [Gpu], &'static str> {
    CARDS.as_deref().map_err(String::as_str)
}

/// The cards in the order of `CUDA_VISIBLE_DEVICES`, or else all in that of `nvidia-smi`.
pub fn visible() -> Vec<Visible> {
    let cards = cards().unwrap_or_default();
    let all = || cards.iter().map(|card| card.index.to_string()).collect::<Vec<_>>().join(",");
    let listed = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_else(|_| all());
    let find = |(number, id): (u32, &str)| {
        let is_meant = |card: &&Gpu| match id.split_once('-') {
            Some(("MIG", _)) => card.mig == Some(true),
            Some(("GPU", _)) => card.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(id)),
            _ => id.parse() == Ok(card.index),
        };
        Some(Visible { number, id: id.to_owned(), card: cards.iter().find(is_meant)? })
    };
    // Like CUDA, it stops at the first entry that names no card.
    (0..).zip(listed.split(',').map(str::trim)).map_while(find).collect()
}

/// The device numbers that a request means.
pub fn numbers(request: &Gpus, device: Option<Device>) -> Vec<u32> {
    let first = if let Some(Device::Cuda(number)) = device { number } else { 0 };
    match request {
        Gpus::Count(count) => (first..=u32::MAX).take((*count).min(1024) as usize).collect(),
        Gpus::Numbers(numbers) => numbers.clone(),
        _ => (0..visible().len().max(1) as u32).collect(),
    }
}

/// The card that `cuda:N` is. One that is asked for is never replaced by the CPU.
pub fn find(number: u32) -> Result<Visible> {
    let mut visible = visible();
    if (number as usize) < visible.len() {
        return Ok(visible.swap_remove(number as usize));
    }
    let why = match cards() {
        Err(why) => why.to_owned(),
        Ok(cards) => format!(
            "{} of this host's {} are visible",
            visible.len(),
            crate::base::text::count(cards.len(), "card")
        ),
    };
    Err(Error::unavailable(format!("{ABSENT} cuda:{number}: {why}"))
        .old_hint("run this on a GPU host, or ask for the CPU; `stagelog doctor` lists the cards"))
}

/// The compute processes on a card, for people.
pub fn processes(card: &Gpu) -> Result<Vec<String>, String> {
    let rows = query("--query-compute-apps=gpu_uuid,pid,process_name")?;
    let is_on_card =
        |row: &&Row| row.get("gpu_uuid").zip(card.uuid.as_ref()).is_none_or(|(on, uuid)| on == uuid);
    let describe = |row: &Row| {
        // Arguments and folders may be private, and this goes into the ledger.
        let program =
            row.get("process_name").and_then(|name| name.split(" -").next()?.rsplit(['/', '\\']).next());
        format!(
            "{} (pid {})",
            program.unwrap_or("a hidden process"),
            row.get("pid").map_or("hidden", String::as_str)
        )
    };
    Ok(rows.iter().filter(is_on_card).map(describe).collect())
}

/// The cells that have a value, by column.
type Row = BTreeMap<String, String>;

fn query(what: &str) -> Result<Vec<Row>, String> {
    let mut command = Command::new("nvidia-smi");
    command.args([what, "--format=csv"]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let child = command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => "nvidia-smi is not installed".to_owned(),
        _ => format!("cannot run nvidia-smi: {error}"),
    })?;
    let (done, answer) = mpsc::channel();
    std::thread::spawn(move || done.send(child.wait_with_output()).ok());
    let output =
        answer.recv_timeout(PATIENCE).ok().and_then(Result::ok).ok_or("nvidia-smi does not answer")?;
    let text = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        return Err(format!(
            "nvidia-smi failed: {}",
            text.trim().lines().next().unwrap_or("it gave no reason")
        ));
    }
    Ok(rows(&text))
}

fn rows(csv: &str) -> Vec<Row> {
    let mut lines = csv.lines().filter(|line| !line.trim().is_empty());
    let header = lines.next().unwrap_or_default().split(", ");
    let names: Vec<_> = header.map(|name| name.split(" [").next().unwrap_or(name).trim()).collect();
    // `[N/A]`, `[Not Supported]`, `[Insufficient Permissions]` and their like.
    let has_value = |(_, cell): &(&&str, &str)| !(cell.starts_with('[') || matches!(*cell, "" | "N/A"));
    let row = |line: &str| {
        let cells = names.iter().zip(line.splitn(names.len(), ", ").map(str::trim)).filter(has_value);
        cells.map(|(&name, cell)| (name.to_owned(), cell.to_owned())).collect()
    };
    lines.map(row).collect()
}

#[cfg(any(test, feature = "fuzz"))]
pub fn parse_cards(csv: &str) -> Vec<Gpu> {
    rows(csv).into_iter().filter_map(card).collect()
}

fn card(mut row: Row) -> Option<Gpu> {
    let mebibytes = row.get("memory.total").and_then(|size| size.strip_suffix(" MiB")?.parse::<u64>().ok());
    let card = Gpu::builder()
        .index(row.get("index")?.parse().ok()?)
        .name(row.remove("name").unwrap_or_else(|| "unknown".to_owned()))
        .maybe_uuid(row.remove("uuid"))
        .maybe_compute_capability(row.remove("compute_cap"))
        .maybe_mig(row.get("mig.mode.current").map(|mode| mode == "Enabled"))
        .maybe_memory_bytes(mebibytes.map(|size| size.saturating_mul(1 << 20)))
        .maybe_driver(row.remove("driver_version"));
    Some(card.build())
}

/// For people.
pub fn describe(card: &Gpu) -> String {
    let facts = [
        Some(card.name.clone()),
        card.compute_capability.as_ref().map(|capability| format!("compute capability {capability}")),
        card.mig.filter(|&mig| mig).map(|_| "MIG".to_owned()),
        card.driver.as_ref().map(|driver| format!("driver {driver}")),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Like [`describe`], with equal cards counted.
pub fn summary(cards: &[Gpu]) -> String {
    let described: Vec<_> = cards.iter().map(describe).collect();
    let counted: Vec<_> =
        described.chunk_by(PartialEq::eq).map(|equal| format!("{} × {}", equal.len(), equal[0])).collect();
    if counted.is_empty() { "none".to_owned() } else { counted.join("; ") }
}
