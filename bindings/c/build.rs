//! How the shared library is linked.

fn main() {
    // Signal, fork and exit handlers outlive every handle, so `dlclose` must leave their code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libkvferry_c.so");
}
