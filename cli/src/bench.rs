//! `kvferry bench`.

mod cache;
mod client;
mod measure;
mod report;
mod server;

use anyhow::Result;
use kvferry::{Config, Protocol};
use std::{ffi::OsString, io::Write, time::Duration};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Hold a cache for one --connect at a time, under this address of this host
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with_all = ["connect", "seconds"])]
    serve: Option<String>,

    /// Measure against a --serve, instead of starting a second process here
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,

    #[command(flatten)]
    transport: Transport,

    /// How long to time each row
    #[arg(long, default_value = "0.5", value_parser = parse_seconds)]
    seconds: Duration,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Serve only until standard input closes, and so never outlive the parent process
    #[arg(long, hide = true, requires = "serve")]
    until_eof: bool,
}

#[derive(clap::Args)]
struct Transport {
    /// With rdma, which both ends need, it measures that path alone
    #[arg(long, default_value = "tcp")]
    protocol: Protocol,

    /// The NICs for RDMA, such as mlx5_0,mlx5_1; by default all
    #[arg(long, value_name = "NAMES", default_value = "", hide_default_value = true)]
    devices: String,
}

impl Transport {
    fn config(&self, name: &str) -> Result<Config> {
        let mut config = Config::new(name)?;
        config.protocol = self.protocol;
        config.devices = self.devices.clone();
        Ok(config)
    }
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.trim().parse()?)?)
}

pub(crate) fn run(launcher: &[OsString], arguments: &Arguments) -> Result<()> {
    let Arguments { transport, seconds, .. } = arguments;
    if let Some(name) = &arguments.serve {
        return server::serve(transport.config(name)?, arguments.json, arguments.until_eof);
    }
    let report = match &arguments.connect {
        Some(peer) => measure::all(transport, peer, *seconds)?,
        None => {
            measure::all(transport, &server::Child::start(launcher, transport)?.name, *seconds)?
        }
    };
    let text = if arguments.json { serde_json::to_string(&report)? } else { report.to_string() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
