//! A lone master's state, as files in a folder of its own.

use crate::{Error, ErrorKind, Result, host::Storage};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use std::{
    env,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

/// No other file in the folder is ever touched.
const SUFFIX: &str = "kvstate";

pub(crate) struct Folder {
    path: PathBuf,
    /// The open folder, which is locked.
    handle: File,
}

impl Folder {
    /// Where the master on `port` keeps its state unless it is told otherwise.
    pub(crate) fn default_path(port: u16) -> Result<PathBuf> {
        let base = env::var_os("XDG_STATE_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
        let base = base.or_else(|| Some(env::home_dir()?.join(".local/state")));
        let base = base.ok_or_else(|| unusable("the master's state needs a home folder".into()))?;
        Ok(base.join(format!("kvferry/master-{port}")))
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let handle = created.and_then(|()| File::open(path)).map_err(|it| failed(path, &it))?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), handle }),
            Err(TryLockError::WouldBlock) => Err(failed(path, &"another master uses it")),
            Err(error) => Err(failed(path, &error)),
        }
    }

    /// Whether the folder is on an overlay, as the root of a container is.
    pub(crate) fn is_in_container_layer(&self) -> bool {
        fstatfs(&self.handle).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
    }

    fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.{SUFFIX}"))
    }

    fn replace(&self, name: &str, blob: &[u8]) -> io::Result<()> {
        let draft = self.path_of("draft");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(blob)?;
        file.sync_data()?;
        fs::rename(draft, self.path_of(name))?;
        self.handle.sync_all()
    }
}

impl Storage for Folder {
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        unless_missing(fs::read(self.path_of(name))).map_err(|error| failed(&self.path, &error))
    }

    fn write(&self, name: &str, blob: Option<&[u8]>) -> Result<()> {
        match blob {
            Some(blob) => self.replace(name, blob),
            None => unless_missing(fs::remove_file(self.path_of(name))).map(drop),
        }
        .map_err(|error| failed(&self.path, &error))
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn failed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    unusable(format!("cannot keep the master's state in {path:?}: {cause}"))
}

fn unusable(message: String) -> Error {
    Error::new(ErrorKind::Engine(kvferry::ErrorKind::Service), message)
}
