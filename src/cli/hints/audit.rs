//! Hints for the errors of the layer `audit`.
