//! Choosing a holder's files in a folder that other holders, and other pools, may use too.
//!
//! A folder has numbered pairs of files. A holder locks one pair, and touches no other file.

use super::disk_files::{EXTENSIONS, Files};
use crate::{
    DiskConfig, Error, ErrorKind, Result, address,
    disk::{DATA_START, DISK_LEN_MIN, DiskParts, FORMAT_VERSION, Found, Header},
    host::{DiskFiles, File},
    protocol::Stamp,
};
use kvferry::ByteSize;
use kvferry_os::{executor::Callers, net::is_port_closed};
use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

const PREFIX: &str = "kvferry-";
const DISK_LEN_DEFAULT: u64 = 2 << 40;
/// How many new pairs a holder tries, which others that start with it may take first.
const NEW_PAIR_COUNT_MAX: usize = 1024;
/// A disk leaves one of this many parts of its file system free, unless it was given a size.
const FREE_PARTS: u64 = 10;
/// With a size it leaves this little, which its index may need.
const SIZED_FREE_PARTS: u64 = 200;
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// What `kvferry doctor` tells of a folder.
pub struct FolderReport {
    /// For each pair of files that has objects: its index file, its pool and about how many.
    pub pairs: Vec<(PathBuf, String, u64)>,
    /// How many bytes a new disk with no size of its own would have.
    pub available_len: u64,
    /// Whether the file system has direct I/O.
    pub has_direct_io: bool,
}

/// The files for a holder of the pool of `master`, whose members `are_members` knows. `None`, after
/// a warning, if the file system is full or failing.
pub(crate) fn open_disk(
    config: &DiskConfig,
    master: &str,
    are_members: impl FnOnce(Vec<Stamp>) -> Result<Vec<bool>>,
) -> Result<Option<DiskParts>> {
    if let Some(len) = config.len.filter(|&len| len < DISK_LEN_MIN) {
        return Err(Error::invalid(format!("a disk of {len} bytes is below 1 MiB")));
    }
    let opened = list_pairs(&config.folder).map_err(Failure::Io).and_then(|pairs| {
        let (stem, files) = lock_pair(&config.folder, &pairs, master, are_members)?;
        Ok(parts(config, &stem, files)?)
    });
    match opened {
        Ok(parts) => Ok(Some(parts)),
        Err(Failure::Store(error)) => Err(error),
        Err(Failure::Io(error)) if is_full_or_failing(&error) => {
            log::warn!("{}; objects stay in memory", unusable(&config.folder, &error));
            Ok(None)
        }
        Err(Failure::Io(error)) => Err(unusable(&config.folder, &error)),
    }
}

/// Fails if a holder would. It creates the folder if need be, and changes no file that is there.
pub fn inspect_folder(folder: &Path) -> Result<FolderReport> {
    let failed = |error| unusable(folder, &error);
    let mut pairs = Vec::new();
    for (number, found) in list_pairs(folder).map_err(failed)? {
        let stem = stem(folder, number);
        if let Found::Header(header) = check_version(found, &stem)? {
            pairs.push((stem.with_extension("index"), header.master, header.entry_count));
        }
    }
    let probe = folder.join(format!("{PREFIX}probe-{}", std::process::id()));
    let mut files = Files::open(&probe).map_err(failed)?;
    files.data.use_direct_io();
    files.free_parts = FREE_PARTS;
    let removed = EXTENSIONS.map(|it| fs::remove_file(probe.with_extension(it)));
    removed.into_iter().collect::<io::Result<()>>().map_err(failed)?;
    let available_len = files.available_len().map_err(failed)?.min(DISK_LEN_DEFAULT);
    Ok(FolderReport { pairs, available_len, has_direct_io: !files.data.is_cached_data })
}

enum Failure {
    Io(io::Error),
    Store(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

fn stem(folder: &Path, number: usize) -> PathBuf {
    folder.join(format!("{PREFIX}{number}"))
}

/// The number of each pair that has a file in the folder, and what its headers say.
fn list_pairs(folder: &Path) -> io::Result<Vec<(usize, Found)>> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut numbers = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let number =
            path.file_stem().and_then(|it| it.to_str()?.strip_prefix(PREFIX)?.parse().ok());
        numbers.extend(
            number.filter(|&number: &usize| path.with_extension("") == stem(folder, number)),
        );
    }
    let is_anothers = |error: &io::Error| {
        use io::ErrorKind::{InvalidData, NotFound, PermissionDenied};
        matches!(error.kind(), InvalidData | NotFound | PermissionDenied)
            || error.raw_os_error() == Some(nix::libc::ELOOP)
    };
    let look = |number| match Files::find_header(&stem(folder, number)) {
        Err(error) if is_anothers(&error) => Ok((number, Found::Foreign)),
        found => Ok((number, found?)),
    };
    numbers.into_iter().map(look).collect()
}

/// Locks the first free pair that the master knows, or else one that no pool can use, or a new one.
fn lock_pair(
    folder: &Path,
    pairs: &[(usize, Found)],
    master: &str,
    are_members: impl FnOnce(Vec<Stamp>) -> Result<Vec<bool>>,
) -> std::result::Result<(PathBuf, Files), Failure> {
    let ids: Vec<_> = pairs.iter().filter_map(|pair| member_of(&pair.1)).collect();
    let known: Vec<_> =
        ids.iter().zip(are_members(ids.clone())?).filter(|it| it.1).map(|it| *it.0).collect();
    let (mut ours, mut void) = (Vec::new(), Vec::new());
    for (number, found) in pairs {
        let stem = stem(folder, *number);
        match check_version(found.clone(), &stem)? {
            Found::Header(header) if known.contains(&header.member) => {
                ours.push((*number, Some(header.member)))
            }
            Found::Header(header) if header.master != master && !has_ended(&header) => log::warn!(
                "{stem:?}.* have the objects of the pool at {:?}, and are left as they are; delete \
                 them if that pool is gone",
                header.master
            ),
            Found::Foreign => log::warn!(
                "{stem:?}.* are not this user's files of kvferry, and are left as they are"
            ),
            found => void.push((*number, member_of(&found))),
        }
    }
    let new = (0..).filter(|number| pairs.iter().all(|pair| pair.0 != *number));
    let new = new.take(NEW_PAIR_COUNT_MAX).map(|number| (number, None));
    for (number, member) in ours.into_iter().chain(void).chain(new) {
        let stem = stem(folder, number);
        let files = Files::open(&stem)?;
        // Another holder may have had the pair since it was listed.
        if files.lock()? && member_of(&Found::in_files([files.index(), files.data()])?) == member {
            fs::File::open(folder)?.sync_all()?;
            return Ok((stem, files));
        }
    }
    Err(io::Error::other("other holders have locked all its files").into())
}

fn member_of(found: &Found) -> Option<Stamp> {
    if let Found::Header(header) = found { Some(header.member) } else { None }
}

fn check_version(found: Found, stem: &Path) -> Result<Found> {
    match found {
        Found::Newer(version) => Err(Error::invalid(format!(
            "{stem:?}.* have format {version}, from a later release; this one reads format \
             {FORMAT_VERSION}, so upgrade it or name another folder"
        ))),
        found => Ok(found),
    }
}

/// Whether the header's master has stopped and has left no state, so that no pool can use its
/// objects.
fn has_ended(header: &Header) -> bool {
    let is_closed = |(host, port): (String, u16)| {
        let probe = async { Ok(is_port_closed(&host, port, PROBE_TIMEOUT).await) };
        Callers::new(None).and_then(|callers| callers.block_on(probe)).unwrap_or(false)
    };
    !header.saves_state
        && address::split(&header.master, address::MASTER_PORT_DEFAULT).is_ok_and(is_closed)
}

fn parts(config: &DiskConfig, stem: &Path, mut files: Files) -> io::Result<DiskParts> {
    files.data.use_direct_io();
    [&files.data, &files.index].into_iter().try_for_each(|file| file.forget_cached())?;
    files.free_parts = if config.len.is_some() { SIZED_FREE_PARTS } else { FREE_PARTS };
    let (name, file_len) = (format!("{:?}", stem.with_extension("data")), files.data.size()?);
    let reach = file_len.saturating_add(files.available_len()?).saturating_sub(DATA_START);
    let len = reach.min(config.len.unwrap_or(DISK_LEN_DEFAULT));
    if len < DISK_LEN_MIN {
        return Err(io::ErrorKind::StorageFull.into());
    }
    if config.len.is_some_and(|wanted| len < wanted) {
        log::warn!("the file system has room for only {} in {name}", ByteSize(len));
    }
    if files.data.is_cached_data {
        log::info!("{name} goes through the page cache, since its file system has no direct I/O");
    }
    files.data_len_max = DATA_START + len;
    if files.data_len_max < file_len {
        files.data.truncate(files.data_len_max)?;
    }
    Ok(DiskParts {
        files: Arc::new(files),
        name,
        len,
        daily_write_len: config.daily_write_len.unwrap_or(u64::MAX),
        object_count: config.object_count.unwrap_or(u64::MAX),
    })
}

fn is_full_or_failing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        || error.raw_os_error() == Some(nix::libc::EIO)
}

fn unusable(folder: &Path, cause: &io::Error) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot keep objects in {folder:?}: {cause}"))
}
