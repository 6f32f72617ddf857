//! The `kvferry` program.

use std::process::ExitCode;

fn main() -> std::io::Result<ExitCode> {
    let launcher = [std::env::current_exe()?.into()];
    Ok(kvferry_cli::run(&launcher, std::env::args_os().skip(1)).into())
}
