//! Where two engines of one host meet: an abstract Unix socket, which one network namespace shares,
//! or a socket in a folder that the settings name.

use crate::{
    fault::{because, unsupported},
    socket::Socket,
};
use kvferry_hal::{Error, Fault, Result, Wait};
use kvferry_os::{
    executor,
    fork::{Private, without_forks},
};
use nix::libc::{self, SOCK_CLOEXEC, SOCK_NONBLOCK};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Type};
use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

const BACKLOG: i32 = 4096;
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Where an engine listens. Anyone may give a socket the same name elsewhere, and would be shown
/// the ticket, so an initiator connects only where this says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SocketIdentity {
    /// The inode of the network namespace that has its abstract socket.
    pub(crate) namespace: u64,
    /// The device and the inode of its socket in the folder.
    pub(crate) file: Option<(u64, u64)>,
}

/// A folder that containers share. Its sockets are reached through its fd, since the address of a
/// socket holds only a short path.
pub(crate) struct Folder(File);

pub(crate) struct Listener {
    socket: Private<socket2::Socket>,
    /// The folder and the name of a socket that has a file.
    file: Option<(Arc<Folder>, String)>,
}

impl Folder {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let folder = fs::create_dir_all(path).and_then(|()| File::open(path));
        folder.map(Self).map_err(|error| unusable(path, &error))
    }

    fn path_of(&self, name: &str) -> PathBuf {
        path_of(&self.0).join(name)
    }

    /// A handle of the socket called `name`, which no later change to the folder affects, and its
    /// device and inode.
    fn open_socket(&self, name: &str) -> io::Result<(File, (u64, u64))> {
        let flags = libc::O_PATH | libc::O_NOFOLLOW;
        let handle = File::options().read(true).custom_flags(flags).open(self.path_of(name))?;
        match handle.metadata()? {
            it if it.file_type().is_socket() => Ok((handle, (it.dev(), it.ino()))),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Removes the sockets whose names start with `prefix`, and whose engines were killed.
    pub(crate) fn sweep(&self, prefix: &str) {
        for entry in fs::read_dir(self.path_of("")).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(prefix)
                && entry.file_type().is_ok_and(|kind| kind.is_socket())
                && connect_at(&entry.path())
                    .is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

pub(crate) fn unusable(folder: &Path, error: &io::Error) -> Error {
    Error::invalid(format!("KVFERRY_SOCKET_DIR names {folder:?}, which is unusable: {error}"))
}

impl Listener {
    pub(crate) fn in_namespace(name: &str) -> Result<Self, Fault> {
        let socket = listen_at(&abstract_path(name)).map_err(because("no Unix socket"))?;
        Ok(Self { socket, file: None })
    }

    /// Also gives the device and the inode of its socket.
    pub(crate) fn in_folder(folder: Arc<Folder>, name: &str) -> io::Result<(Self, (u64, u64))> {
        // It gets its name only once it listens, so that no sweep takes it for a dead engine's.
        let unlisted = format!(".{name}");
        let socket = listen_at(&folder.path_of(&unlisted))?;
        let (handle, identity) = folder.open_socket(&unlisted)?;
        // Any user may connect, since only a ticket admits.
        fs::set_permissions(path_of(&handle), Permissions::from_mode(0o666))?;
        fs::rename(folder.path_of(&unlisted), folder.path_of(name))?;
        Ok((Self { socket, file: Some((folder, name.into())) }, identity))
    }

    pub(crate) async fn accept(&self) -> Socket {
        loop {
            while Socket::is_closing_many() {
                executor::sleep(ACCEPT_RETRY_PAUSE).await;
            }
            let accept = || self.socket.accept4(SOCK_CLOEXEC | SOCK_NONBLOCK);
            match without_forks(|| accept().map(|(socket, _)| Private::new(socket))) {
                Ok(socket) => return Socket::new(socket),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    executor::until(Wait::readable(self.socket.as_raw_fd())).await;
                }
                Err(_) => executor::sleep(ACCEPT_RETRY_PAUSE).await,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((folder, name)) = &self.file {
            let _ = fs::remove_file(folder.path_of(name));
        }
    }
}

/// Connects to the engine whose socket has `name`. This does not wait.
pub(crate) fn connect(
    name: &str,
    identity: &SocketIdentity,
    folder: Option<&Folder>,
) -> Result<Socket, Fault> {
    let failed = because("the peer's socket takes no connection");
    if identity.namespace == network_namespace()? {
        return connect_at(&abstract_path(name)).map(Socket::new).map_err(failed);
    }
    let cause = "the peer has a network of its own; give both containers one folder, and name it in \
                 KVFERRY_SOCKET_DIR";
    let found = folder.and_then(|folder| folder.open_socket(name).ok());
    let (handle, _) = found.filter(|it| Some(it.1) == identity.file).ok_or(unsupported(cause))?;
    connect_at(&path_of(&handle)).map(Socket::new).map_err(failed)
}

/// The namespace in which this thread makes sockets.
pub(crate) fn network_namespace() -> Result<u64, Fault> {
    let metadata = fs::metadata("/proc/thread-self/ns/net");
    metadata.map(|it| it.ino()).map_err(because("/proc is not readable"))
}

fn path_of(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

fn abstract_path(name: &str) -> PathBuf {
    format!("\0{name}").into()
}

/// A child that had the socket would keep it open after our death, and so keep our hazard slot.
fn new_socket() -> io::Result<Private<socket2::Socket>> {
    let kind = Type::SEQPACKET.nonblocking();
    without_forks(|| socket2::Socket::new(Domain::UNIX, kind, None).map(Private::new))
}

fn listen_at(path: &Path) -> io::Result<Private<socket2::Socket>> {
    let socket = new_socket()?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(BACKLOG).map(|()| socket)
}

fn connect_at(path: &Path) -> io::Result<Private<socket2::Socket>> {
    let socket = new_socket()?;
    socket.connect(&SockAddr::unix(path)?).map(|()| socket)
}
