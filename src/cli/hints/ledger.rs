//! Hints for the errors of the ledger and its keys.
