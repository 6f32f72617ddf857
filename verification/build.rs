//! Leaves out the unit tests of the shipped files that the loom models and the simulation
//! of transfers compile.

fn main() {
    println!("cargo::rustc-cfg=loom");
}
