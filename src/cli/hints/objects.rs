//! Hints for the errors of the object store and its bucket.
