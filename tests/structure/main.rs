//! Tests of how the repository is arranged. They read its source and its manual, and run nothing.

mod layers;
mod links;
mod names;
mod source;
