//! Why a GPU cannot be used.

use std::io;

use crate::base::{
    error::{ErrorKind, Fact},
    text,
};

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    /// A card was asked for, on a host whose cards cannot be listed.
    #[error("there is no GPU cuda:{number}: {cause}")]
    NoDriver { number: u32, cause: &'static SmiError },
    /// A card was asked for, and fewer are visible than its number needs.
    #[error("there is no GPU cuda:{number}: {visible} of this host's {} are visible", text::count(*cards, "card"))]
    NotVisible { number: u32, visible: usize, cards: usize },
    /// The list of all cards was asked for, and cannot be had.
    #[error("{cause}")]
    CannotList { cause: &'static SmiError },
    /// The list of all cards was asked for, and is empty.
    #[error("there is no card")]
    NoCards,
}

impl GpuError {
    /// Says whether some work asked for a card that this host does not offer.
    pub fn is_absent(&self) -> bool {
        match self {
            Self::NoDriver { .. } | Self::NotVisible { .. } => true,
            Self::CannotList { .. } | Self::NoCards => false,
        }
    }
}

impl Fact for GpuError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Unavailable
    }
}

/// Why `nvidia-smi` gave no table.
#[derive(Debug, thiserror::Error)]
pub enum SmiError {
    #[error("nvidia-smi is not installed")]
    NotInstalled,
    #[error("cannot run nvidia-smi: {0}")]
    CannotRun(io::Error),
    #[error("in this container, nvidia-smi shows neither others' processes nor the memory in use")]
    HidesUse,
    #[error("nvidia-smi does not answer")]
    NoAnswer,
    #[error("nvidia-smi failed: {}", first_line.as_deref().unwrap_or("it gave no reason"))]
    Failed { first_line: Option<String> },
}
