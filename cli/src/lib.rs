//! The `kvferry` program, as a library so that the Python wheel can install it too. Its items are
//! for the bindings, and change in any release.

mod bench;
mod counted;
mod daemon;
mod doctor;
mod drain;
mod exporter;
mod gflags;
mod http;
mod logger;
mod master;
mod metadata_server;
mod node;
mod replay;
mod settings_file;
mod status;
mod store_service;
#[doc(hidden)]
pub mod store_settings;
mod text;
mod unused;
mod waiting;

#[doc(hidden)]
pub use exporter::{export_metrics, metrics_text};
#[doc(hidden)]
pub use logger::log_to_stderr;
#[doc(hidden)]
pub use waiting::Waiting;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use std::ffi::OsString;

/// Moves KV cache between the processes of an LLM serving cluster.
#[derive(Parser)]
#[command(
    name = "kvferry",
    bin_name = "kvferry",
    version,
    propagate_version = true,
    no_binary_name = true
)]
#[allow(clippy::large_enum_variant, reason = "a process has one")]
enum Command {
    /// Move a paged KV cache of Llama-3-8B's shape between two processes, and time it
    Bench(bench::Arguments),
    /// Check this machine, and a peer, a master or a config file, and name what to change
    Doctor(doctor::Arguments),
    /// Move the objects of a store's segments to its other holders
    Drain(drain::Arguments),
    /// Keep a store's map of keys, and place its objects
    Master(master::Arguments),
    /// Serve the HTTP metadata service through which engines find each other
    MetadataServer(metadata_server::Arguments),
    /// Lend memory to a store, so that its cache outlives the servers that use it
    Node(node::Arguments),
    /// `kvferry node`, with Mooncake's default for the metadata server
    #[command(hide = true, name = "mooncake-client", bin_name = "mooncake_client")]
    MooncakeClient(node::MooncakeArguments),
    /// A node that takes Mooncake's settings, and serves its REST API
    #[command(hide = true, bin_name = "mc_store_rest_server")]
    StoreService(store_service::Arguments),
    /// Play a trace of requests against a store, and report the hit ratio
    Replay(replay::Arguments),
    /// Show a store's holders, fill, hit ratio and losses, and what more room would give
    Status(status::Arguments),
}

/// Runs the program and returns its exit status. `launcher` is the command that starts it again.
#[doc(hidden)]
pub fn run(launcher: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    match try_run(launcher, arguments.into_iter().collect()).map_err(anyhow::Error::downcast) {
        Ok(()) => 0,
        Err(Ok::<clap::Error, _>(message)) => {
            let _ = message.print();
            if message.use_stderr() { 2 } else { 0 }
        }
        Err(Err(error)) => {
            eprintln!("kvferry: {error:#}");
            1
        }
    }
}

fn try_run(launcher: &[OsString], mut arguments: Vec<OsString>) -> Result<()> {
    log_to_stderr()?;
    let name = arguments
        .first()
        .filter(|&name| name == "master" || name == "node" || name == "mooncake-client");
    if let Some(command) = name.and_then(|name| Command::command().find_subcommand(name).cloned()) {
        let flags = gflags::translate(&command, &arguments.split_off(1))?;
        arguments.extend(flags.into_iter().map(OsString::from));
    }
    match Command::try_parse_from(arguments)? {
        Command::Bench(arguments) => bench::run(launcher, &arguments),
        Command::Doctor(arguments) => doctor::run(launcher, arguments),
        Command::Drain(arguments) => drain::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Master(arguments) => master::run(&arguments),
        Command::MetadataServer(arguments) => metadata_server::run(&arguments),
        Command::Node(arguments) => node::run(&arguments, node::METADATA_DEFAULT),
        Command::MooncakeClient(arguments) => {
            node::run(&arguments.node, node::MOONCAKES_METADATA_DEFAULT)
        }
        Command::StoreService(arguments) => store_service::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
    }
}
