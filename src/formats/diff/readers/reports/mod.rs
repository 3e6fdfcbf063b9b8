//! Opens the formats in which stages write plots, documents, settings and logs.

mod embedded;
pub mod event_names;
pub mod events;
pub mod image;
pub mod notebook;
pub mod pdf;
pub mod settings;
pub mod svg;
