//! Drops the objects that no event needs any more, once an audit has shown which those are.
