//! Hints for the errors of the layer `kinds`.
