//! The host's NVIDIA cards, and which of them `cuda:N` means.

mod error;
mod smi;

use std::{fmt, str::FromStr, sync::LazyLock};

use ledger_schema::body::{Gpu, Gpus};

pub use self::error::{GpuError, SmiError};
use self::smi::MigInstance;
#[cfg(any(test, feature = "fuzz"))]
pub use self::smi::parse_cards;
use crate::base::error::Result;

/// A request for more cards than this is cut short. No host has so many, so it fails all the same.
const MOST_CARDS: u32 = 1024;
/// A card with no process may have some memory in use, as for its MIG instances. One process takes hundreds of MiB.
const MOST_IDLE_MEBIBYTES: u64 = 128;

/// Where the user asked built-in and exact stages to compute.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Cpu,
    Cuda(u32),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(number) = text.strip_prefix("cuda:")
            && let Ok(number) = number.parse()
        {
            return Ok(Self::Cuda(number));
        }
        match text {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => Err("use cpu or cuda:N"),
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
    /// How CUDA and Docker name the card, or its MIG instance.
    pub id: String,
    pub card: &'static Gpu,
    /// The part of the card that CUDA uses, if the card is split.
    instance: Option<String>,
}

impl Visible {
    /// Returns a name for the card that means the same to every process. An index may not: the Docker engine may
    /// count cards otherwise than a job that sees only some of them.
    pub fn lasting_id(&self) -> String {
        self.mig_instance().or(self.card.uuid.as_deref()).unwrap_or(&self.id).to_owned()
    }

    /// Returns the id of the MIG instance, if this is only a part of a card.
    pub fn mig_instance(&self) -> Option<&str> {
        self.instance.as_deref()
    }
}

impl fmt::Display for Visible {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.number, self.card.name)
    }
}

/// Returns every card of this host. `nvidia-smi` is slow, so it is asked only once.
pub fn cards() -> Result<&'static [Gpu], &'static SmiError> {
    static CARDS: LazyLock<Result<Vec<Gpu>, SmiError>> = LazyLock::new(smi::query_cards);
    CARDS.as_deref()
}

/// Returns the cards in the order of `CUDA_VISIBLE_DEVICES`, or else all in that of `nvidia-smi`.
pub fn visible() -> Vec<Visible> {
    let cards = cards().unwrap_or_default();
    let ids = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(listed) => listed.split(',').map(|id| id.trim().to_owned()).collect(),
        Err(_) => cards.iter().map(|card| card.index.to_string()).collect(),
    };
    select(cards, mig_instances(), ids)
}

/// Returns the MIG instances of all cards. If they cannot be listed, no id of one names a card.
fn mig_instances() -> &'static [MigInstance] {
    static INSTANCES: LazyLock<Vec<MigInstance>> = LazyLock::new(|| {
        let has_split_card = cards().unwrap_or_default().iter().any(|card| card.mig == Some(true));
        if has_split_card { smi::query_instances().unwrap_or_default() } else { Vec::new() }
    });
    &INSTANCES
}

fn select(cards: &'static [Gpu], instances: &[MigInstance], ids: Vec<String>) -> Vec<Visible> {
    let mut visible = Vec::new();
    for (number, id) in (0..).zip(ids) {
        // CUDA too stops at the first entry that names no card.
        let Some(card) = cards.iter().find(|card| is_named(card, instances, &id)) else { break };
        let instance = if id.starts_with("MIG-") {
            Some(id.clone())
        } else {
            // A split card cannot be used whole. CUDA takes its first instance.
            instances
                .iter()
                .find(|instance| instance.card == card.index)
                .map(|instance| instance.uuid.clone())
        };
        visible.push(Visible { number, id, card, instance });
    }
    visible
}

/// Says whether an entry of `CUDA_VISIBLE_DEVICES` means this card, or a part of it.
fn is_named(card: &Gpu, instances: &[MigInstance], id: &str) -> bool {
    if let Some(rest) = id.strip_prefix("MIG-") {
        // The older form of the id is `MIG-CARD/N/M`, with the card's own UUID.
        let holds_cards_uuid = card.uuid.is_some() && rest.split('/').next() == card.uuid.as_deref();
        holds_cards_uuid
            || instances.iter().any(|instance| instance.card == card.index && instance.uuid.starts_with(id))
    } else if id.starts_with("GPU-") {
        card.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(id))
    } else {
        id.parse() == Ok(card.index)
    }
}

/// Returns the device numbers that a request means. A count of cards starts at the `device` that the user chose.
pub fn numbers(request: &Gpus, device: Option<Device>) -> Vec<u32> {
    let first = match device {
        Some(Device::Cuda(number)) => number,
        Some(Device::Cpu) | None => 0,
    };
    match request {
        Gpus::Count(count) => (first..=u32::MAX).take(MOST_CARDS.min(*count) as usize).collect(),
        Gpus::Numbers(numbers) => numbers.clone(),
        // A request for all cards needs at least one, so that it fails on a host with none.
        _ => (0..visible().len().max(1) as u32).collect(),
    }
}

/// Returns the card that `cuda:N` is. A card that is asked for is never replaced by the CPU.
pub fn find(number: u32) -> Result<Visible> {
    let cards = cards().map_err(|cause| GpuError::NoDriver { number, cause })?;
    let mut visible = visible();
    if number as usize >= visible.len() {
        return Err(GpuError::NotVisible { number, visible: visible.len(), cards: cards.len() }.into());
    }
    Ok(visible.swap_remove(number as usize))
}

/// Describes the compute processes on a card, or says why they cannot be listed. Either goes into the ledger.
pub fn processes(card: &Gpu) -> Result<Vec<String>, SmiError> {
    let listed = smi::query_processes(card)?;
    if !listed.is_empty() || sees_all_processes() {
        return Ok(listed);
    }
    // In a container, only its own processes are listed. Those of others show only by the memory that they hold.
    match smi::query_used_mebibytes(card)? {
        Some(used) if used <= MOST_IDLE_MEBIBYTES => Ok(Vec::new()),
        Some(used) => Ok(vec![format!("processes outside this container, which hold {used} MiB")]),
        None => Err(SmiError::HidesUse),
    }
}

/// Says whether this process is in the host's own namespace of process ids, to which Linux gives a fixed number.
fn sees_all_processes() -> bool {
    std::fs::read_link("/proc/self/ns/pid").is_ok_and(|name| name.as_os_str() == "pid:[4026531836]")
}

/// Describes cards for people, and counts neighbours that are alike.
pub fn summary(cards: &[Gpu]) -> String {
    if cards.is_empty() {
        return "none".to_owned();
    }
    let described: Vec<_> = cards.iter().map(describe).collect();
    let counted: Vec<_> =
        described.chunk_by(PartialEq::eq).map(|alike| format!("{} × {}", alike.len(), alike[0])).collect();
    counted.join("; ")
}

fn describe(card: &Gpu) -> String {
    let mut facts = vec![card.name.clone()];
    if let Some(capability) = &card.compute_capability {
        facts.push(format!("compute capability {capability}"));
    }
    if card.mig == Some(true) {
        facts.push("MIG".to_owned());
    }
    if let Some(driver) = &card.driver {
        facts.push(format!("driver {driver}"));
    }
    facts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_cards() -> &'static [Gpu] {
        let table = "index, uuid, name, mig.mode.current\n\
                     0, GPU-aa, L4, Disabled\n1, GPU-bb, L4, Disabled\n2, GPU-cc, H100, Enabled\n";
        parse_cards(table).leak()
    }

    #[test]
    fn visible_cards_end_at_the_first_entry_that_names_none() {
        let ids = ["GPU-b", "MIG-x", "0", "7", "1"].map(str::to_owned).into();
        let instances = [MigInstance { card: 2, uuid: "MIG-x".to_owned() }];
        let lasting_ids: Vec<_> =
            select(three_cards(), &instances, ids).iter().map(Visible::lasting_id).collect();
        assert_eq!(lasting_ids, ["GPU-bb", "MIG-x", "GPU-aa"]);
    }

    #[test]
    fn a_count_starts_at_the_chosen_device() {
        assert_eq!(numbers(&Gpus::Count(2), Some(Device::Cuda(3))), [3, 4]);
        assert_eq!(numbers(&Gpus::Count(2), Some(Device::Cuda(u32::MAX))), [u32::MAX]);
    }

    #[test]
    fn cards_that_are_alike_are_counted() {
        assert_eq!(summary(three_cards()), "2 × L4; 1 × H100, MIG");
        assert_eq!(summary(&[]), "none");
    }

    #[test]
    fn a_device_is_the_cpu_or_a_numbered_card() {
        let parse = |text: &str| text.parse::<Device>().map(|device| device.to_string());
        assert_eq!(parse("cuda").unwrap(), "cuda:0");
        assert_eq!(parse("cuda:3").unwrap(), "cuda:3");
        assert!(parse("cuda:-1").is_err() && parse("gpu").is_err());
    }
}
