//! Opens the formats in which stages write plots, documents, settings and logs.

mod embedded;
pub mod events;
pub mod image;
pub mod notebook;
pub mod pdf;
mod pdf_filters;
pub mod settings;
pub mod svg;
