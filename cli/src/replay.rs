//! `kvferry replay`.

mod player;
mod reference;
mod report;

use anyhow::{Context, Result, ensure};
use kvferry::{ByteSize, Config, Engine};
use kvferry_store::{
    DiskConfig, Master, MasterConfig, Store, StoreConfig,
    internal::{SegmentSummary, address_towards},
};
use player::Player;
use reference::Reference;
use report::Row;
use serde::Deserialize;
use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};
use tempfile::TempDir;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A file with a request on each line: a JSON object whose "hash_ids" number its prefix blocks
    trace: PathBuf,

    /// The size of each pool to start and to play against, such as 1GB,4GB
    #[arg(long, value_name = "SIZES", value_delimiter = ',', default_value = "1GB")]
    pool_size: Vec<ByteSize>,

    /// Give each of those pools a disk in this folder
    #[arg(long, value_name = "FOLDER", requires = "disk_size", conflicts_with = "master")]
    disk: Option<PathBuf>,

    /// The size of that disk
    #[arg(long, value_name = "SIZE", requires = "disk")]
    disk_size: Option<ByteSize>,

    /// The bytes of one block
    #[arg(long, value_name = "SIZE", default_value = "64KB")]
    block_size: ByteSize,

    /// Play against the running pool of this master instead; its objects may be evicted
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "pool_size")]
    master: Option<String>,

    /// Where that pool's engines find each other
    #[arg(long, value_name = "URL", requires = "master")]
    metadata_server: Option<String>,

    /// Print JSON, one line for each pool
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Request {
    hash_ids: Vec<u64>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let path = &arguments.trace;
    let trace = read_trace(path).with_context(|| format!("cannot use the trace {path:?}"))?;
    let mut player = Player::new(&trace, arguments.block_size)?;
    let mut play = |master: &str, pool_size| -> Result<Row> {
        let store = join(StoreConfig::new(master), arguments.metadata_server.as_deref())?;
        let before = store.summary()?;
        // A disk also has what its holder has in memory.
        let len_of =
            |it: &SegmentSummary| it.capacity_bytes.max(it.disk.map_or(0, |it| it.capacity_bytes));
        let room = before.segments.iter().map(|it| len_of(it) / arguments.block_size.0).sum();
        let tally = player.play(&store)?;
        let loaded_count =
            store.summary()?.disks.loaded_objects.saturating_sub(before.disks.loaded_objects);
        Ok(Row::new(pool_size, tally, loaded_count, Reference::of(&trace, room)))
    };
    let mut rows = Vec::new();
    match &arguments.master {
        Some(master) => rows.push(play(master, None)?),
        None => {
            for &size in &arguments.pool_size {
                ensure!(size >= arguments.block_size, "a pool of {size} holds no block");
                let master = Master::start(MasterConfig::new((Ipv4Addr::LOCALHOST, 0).into())?)?;
                let scratch = arguments.disk.as_deref().map(scratch_folder).transpose()?;
                let mut holder = StoreConfig::new(master.address().to_string());
                holder.segment_len = size.0;
                holder.disk = scratch.as_ref().map(|folder| {
                    let mut disk = DiskConfig::new(folder.path());
                    disk.len = arguments.disk_size.map(|size| size.0);
                    disk
                });
                let _holder = join(holder, None)?;
                rows.push(play(&master.address().to_string(), Some(size))?);
            }
        }
    }
    report::print(&rows, arguments.json)
}

fn read_trace(path: &Path) -> Result<Vec<Request>> {
    let text = fs::read_to_string(path)?;
    let requests = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let requests: Vec<Request> = requests.into_iter().collect::<Result<_, _>>()?;
    ensure!(requests.iter().any(|request| !request.hash_ids.is_empty()), "it has no block");
    Ok(requests)
}

/// A new folder in `parent`, which is deleted when the result is dropped.
fn scratch_folder(parent: &Path) -> Result<TempDir> {
    let created =
        fs::create_dir_all(parent).and_then(|()| TempDir::with_prefix_in("replay-", parent));
    created.with_context(|| format!("cannot keep objects in {parent:?}"))
}

fn join(config: StoreConfig, metadata: Option<&str>) -> Result<Store> {
    // With a metadata service, the number keeps the name from being another engine's.
    let name = SocketAddr::new(address_towards(&config.master)?, fastrand::u16(1..));
    let mut engine = Config::new(name.to_string())?;
    engine.ignore_named_port = true;
    engine.metadata = metadata.map_or(engine.metadata, str::to_owned);
    Ok(Store::connect(Engine::start(engine)?, config)?)
}
