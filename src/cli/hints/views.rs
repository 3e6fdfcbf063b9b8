//! Hints for the errors of the layer `views`.
