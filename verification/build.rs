//! Leaves out the unit tests of the shipped files that the loom models compile.

fn main() {
    println!("cargo::rustc-cfg=loom");
}
