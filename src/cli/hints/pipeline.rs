//! Hints for the errors of the layer `pipeline`.
