//! Hints for the errors of the readers of files and their comparison.
