//! Hints for the errors of the layer `base`.
