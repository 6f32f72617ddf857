//! The process that holds the cache.

use super::{
    Transport,
    cache::{PAGE_LEN, REGION_LEN, reference_page},
};
use anyhow::{Context, Result};
use kvferry::{Config, Engine, LocalAddr, Protocol, Span};
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    process::{self, Command, Stdio},
};

#[derive(Serialize, Deserialize)]
struct Announcement {
    name: String,
}

pub(super) fn serve(config: Config, json: bool, until_eof: bool) -> Result<()> {
    let flag = if config.protocol == Protocol::RDMA { " --protocol rdma" } else { "" };
    let engine = Engine::start(config)?;
    let (mut managed, own) = (engine.allocate(REGION_LEN + 8)?, vec![0; REGION_LEN].leak());
    for offset in (0..REGION_LEN).step_by(PAGE_LEN) {
        let page = reference_page(offset);
        managed.copy_in(offset, &page)?;
        own[offset..][..PAGE_LEN].copy_from_slice(&page);
    }
    let own = Span::new(LocalAddr::of(own.as_mut_ptr()).0, REGION_LEN as u64);
    // SAFETY: the memory is leaked, and no reference to it is left.
    unsafe { engine.register(&[own]) }?;
    managed.copy_in(REGION_LEN, &own.start.to_le_bytes())?;
    let name = engine.name().to_owned();
    let announcement = match json {
        true => serde_json::to_string(&Announcement { name })?,
        false => {
            format!("Serving until Ctrl-C. On the other host: kvferry bench --connect {name}{flag}")
        }
    };
    writeln!(io::stdout(), "{announcement}")?;
    if until_eof {
        io::copy(&mut io::stdin(), &mut io::sink())?;
        return Ok(());
    }
    loop {
        std::thread::park();
    }
}

/// A server on this host, which ends when this is dropped.
pub(super) struct Child {
    process: process::Child,
    pub(super) name: String,
}

impl Child {
    pub(super) fn start(launcher: &[OsString], transport: &Transport) -> Result<Self> {
        let (program, arguments) = launcher.split_first().context("no command to start")?;
        let process = Command::new(program)
            .args(arguments)
            .args(["bench", "--serve", "127.0.0.1", "--json", "--until-eof"])
            .args([
                format!("--protocol={}", transport.protocol),
                format!("--devices={}", transport.devices),
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {program:?}"))?;
        let mut child = Self { process, name: String::new() };
        let line = child.process.stdout.take().and_then(|out| BufReader::new(out).lines().next());
        let line = line.context("the second process ended before it was ready")??;
        child.name = serde_json::from_str::<Announcement>(&line)?.name;
        Ok(child)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Killing and waiting fail only if the process has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
