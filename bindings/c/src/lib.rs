//! Mooncake's C API: translation only. `include/kvferry.h` is made from these files, and so their
//! doc comments are written for C.
//!
//! Every function runs in `boundary::call`. Its caller's one duty is that a pointer which is not
//! null is valid for what its type and its count say.

#![allow(non_snake_case, non_camel_case_types, reason = "the names are Mooncake's")]
#![allow(dead_code, unreachable_pub, reason = "the header has what is public")]

mod boundary;
mod engine;
mod handles;
mod pointers;
mod store;
