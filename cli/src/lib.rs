//! The `kvferry` program, as a library so that the Python wheel can install it too.

mod bench;
mod logger;
mod metadata_server;

pub use logger::log_to_stderr;

use clap::Parser;
use std::ffi::OsString;

/// Moves KV cache between the processes of an LLM serving cluster.
#[derive(Parser)]
#[command(name = "kvferry", bin_name = "kvferry", version, no_binary_name = true)]
enum Command {
    /// Move a paged KV cache of Llama-3-8B's shape between two processes, and time it
    Bench(bench::Arguments),
    /// Serve the HTTP metadata service through which engines find each other
    MetadataServer(metadata_server::Arguments),
}

/// Runs the program and returns its exit status. `launcher` is the command that starts it again.
pub fn run(launcher: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Command::try_parse_from(arguments) {
        Ok(command) => command,
        Err(message) => {
            let _ = message.print();
            return if message.use_stderr() { 2 } else { 0 };
        }
    };
    let result = log_to_stderr().map_err(Into::into).and_then(|()| match command {
        Command::Bench(arguments) => bench::run(launcher, &arguments),
        Command::MetadataServer(arguments) => metadata_server::run(&arguments),
    });
    result.inspect_err(|error| eprintln!("kvferry: {error:#}")).map_or(1, |()| 0)
}
