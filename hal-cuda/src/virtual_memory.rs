//! Sharing memory of CUDA's virtual-memory API, such as PyTorch's expandable segments.
//!
//! Such memory is a row of *chunks*, each of which is shared as an fd. Only a Unix socket carries
//! an fd, so each export has a thread that waits on one for the importer. The export's key has the
//! socket's name and a secret.

use crate::{Cuda, check, sys::*};
use kvferry_core::address::{LocalAddr, Span, word};
use kvferry_hal::{Context, DeviceMemory, Export, Fault, FaultKind};
use kvferry_os::{
    access::random,
    panic::{Unpoisoned, spawn},
    rights,
};
use nix::{
    sys::socket::{Shutdown, getsockopt, shutdown, sockopt::PeerCredentials},
    unistd::geteuid,
};
use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    ptr,
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::Duration,
};

/// A key starts with the socket's name, which starts with this. The secret is the rest.
const NAME_PREFIX: &str = "kvferry-cuda-1-";
const NAME_LEN: usize = NAME_PREFIX.len() + 16;
const TIMEOUT: Duration = Duration::from_secs(2);

type Key = [u8; 64];

/// A listener, and the thread that waits on it.
type Offer = (Arc<UnixListener>, JoinHandle<()>);

/// The exports that are open.
static OFFERS: Mutex<BTreeMap<Key, Offer>> = Mutex::new(BTreeMap::new());

/// Whether `export` was made here, and is no handle of CUDA's own IPC.
pub(crate) fn has_made(export: &Export) -> bool {
    export.key.starts_with(NAME_PREFIX.as_bytes())
}

/// Needs the context of `device`. The memory must stay mapped until [`close_export`].
pub(crate) fn export(cuda: &'static Cuda, device: u32, span: Span) -> Result<Export, Fault> {
    let (mut chunks, mut end) = (Vec::new(), span.start);
    while end - span.start < span.len {
        let chunk = cuda.mapping_at(end)?;
        end = chunk.start + chunk.len;
        chunks.push(chunk);
    }
    let first = *chunks.first().ok_or(unsupported("the region is empty"))?;
    // The sleep modes of vLLM and SGLang give each allocation a reservation of its own, and later
    // map other memory there. An importer would keep the old memory alive, and go on using it.
    if cuda.allocation_at(span.start).len <= first.len {
        return Err(unsupported("the memory may be mapped anew, as in a server's sleep mode"));
    }
    drop(file_of(cuda, first)?);

    let mut key = [0; 64];
    for bytes in key.as_chunks_mut().0 {
        *bytes = random().or(Err(unsupported("there are no random numbers")))?.to_le_bytes();
    }
    let name = format!("{NAME_PREFIX}{:016x}", u64::from_le_bytes(key.as_chunks().0[0]));
    key[..NAME_LEN].copy_from_slice(name.as_bytes());
    let listener = address_of(&key).and_then(|it| UnixListener::bind_addr(&it)).map_err(failed)?;
    let (listener, allocation) = (Arc::new(listener), Span::new(first.start, end - first.start));
    let waiting = listener.clone();
    let thread = spawn("kvferry-export", move || {
        if let Ok(binding) = cuda.bind(Context { device, handle: 0 }) {
            let mut streams = waiting.incoming().map_while(Result::ok);
            if let Some(stream) = streams.find(|it| is_importer(it, &key).unwrap_or(false)) {
                let _ = chunks
                    .iter()
                    .try_for_each(|&chunk| send(&stream, chunk.len, &file_of(cuda, chunk)?));
            }
            cuda.unbind(binding);
        }
        // After a failure the importer finds the socket closed, and stages the memory.
        let _ = shutdown(waiting.as_raw_fd(), Shutdown::Both);
    });
    OFFERS.lock().unpoisoned().insert(key, (listener, thread.map_err(failed)?));
    Ok(Export { key: key.into(), allocation })
}

pub(crate) fn close_export(export: &Export) {
    let offer = OFFERS.lock().unpoisoned().remove(&export.key[..]);
    if let Some((listener, thread)) = offer {
        // This ends the thread's wait for a connection.
        let _ = shutdown(listener.as_raw_fd(), Shutdown::Both);
        let _ = thread.join();
    }
}

pub(crate) fn import(cuda: &Cuda, device: u32, key: &Key, len: u64) -> Result<LocalAddr, Fault> {
    let connect = || -> io::Result<_> {
        let mut stream = UnixStream::connect_addr(&address_of(key)?)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(key).map(|()| stream)
    };
    let (stream, mut start) = (connect().map_err(failed)?, 0);
    // SAFETY: the call writes only `start`.
    let code = unsafe { (cuda.0.cuMemAddressReserve)(&mut start, word(len), 0, 0, 0) };
    check(code, "cuMemAddressReserve failed")?;
    let mut mapped_len = 0;
    let mut map_all = || {
        while mapped_len < len {
            let (chunk_len, file) = receive(&stream)?;
            if !(1..=len - mapped_len).contains(&chunk_len) {
                return Err(Fault::new(FaultKind::Protocol, "the peer's chunks do not add up"));
            }
            map(cuda, Span::new(start + mapped_len, chunk_len), &file)?;
            mapped_len += chunk_len;
        }
        let location =
            CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: device.cast_signed() };
        let access = CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        // SAFETY: the call reads one `access`, and the range is the one that was just mapped.
        check(
            unsafe { (cuda.0.cuMemSetAccess)(start, word(len), &access, 1) },
            "cuMemSetAccess failed",
        )
    };
    let result = map_all();
    // SAFETY: nobody has been given the range.
    result.inspect_err(|_| unsafe { free(cuda, Span::new(start, len), mapped_len) })?;
    Ok(LocalAddr(start))
}

/// # Safety
/// `reserved` must be an import's range, of which `mapped_len` bytes are mapped and none is in use.
pub(crate) unsafe fn free(Cuda(driver): &Cuda, reserved: Span, mapped_len: u64) {
    // SAFETY: the caller gives up the range.
    unsafe {
        if mapped_len > 0 {
            (driver.cuMemUnmap)(reserved.start, word(mapped_len));
        }
        (driver.cuMemAddressFree)(reserved.start, word(reserved.len));
    }
}

fn file_of(Cuda(driver): &Cuda, chunk: Span) -> Result<OwnedFd, Fault> {
    let (mut handle, mut file) = (0, -1);
    let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    // SAFETY: each call writes only the variable that it is given, and the new fd is ours.
    unsafe {
        let code = (driver.cuMemRetainAllocationHandle)(
            &mut handle,
            ptr::without_provenance_mut(word(chunk.start)),
        );
        check(code, "CUDA cannot share that kind of memory")?;
        let code = (driver.cuMemExportToShareableHandle)((&raw mut file).cast(), handle, kind, 0);
        (driver.cuMemRelease)(handle);
        check(code, "the memory was not made to be shared").map(|()| OwnedFd::from_raw_fd(file))
    }
}

fn map(Cuda(driver): &Cuda, at: Span, file: &OwnedFd) -> Result<(), Fault> {
    let (mut handle, kind) = (0, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    // The driver takes the fd in the place of a pointer.
    let file = ptr::without_provenance_mut(file.as_raw_fd().cast_unsigned() as usize);
    // SAFETY: the import writes only `handle`, and `at` is a free part of our own reservation.
    unsafe {
        let code = (driver.cuMemImportFromShareableHandle)(&mut handle, file, kind);
        check(code, "cuMemImportFromShareableHandle failed")?;
        let code = (driver.cuMemMap)(at.start, word(at.len), 0, handle, 0);
        // The mapping keeps the memory.
        (driver.cuMemRelease)(handle);
        check(code, "cuMemMap failed")
    }
}

/// Any process can connect. Another user's is turned away before it can make us wait.
fn is_importer(mut stream: &UnixStream, key: &Key) -> io::Result<bool> {
    if ![0, geteuid().as_raw()].contains(&getsockopt(stream, PeerCredentials)?.uid()) {
        return Ok(false);
    }
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let mut shown = [0; 64];
    stream.read_exact(&mut shown).map(|()| shown == *key)
}

fn send(stream: &UnixStream, len: u64, file: &OwnedFd) -> Result<(), Fault> {
    rights::send(stream.as_fd(), &len.to_le_bytes(), Some(file.as_fd())).map_err(failed)
}

/// The length of a chunk, and its fd.
fn receive(stream: &UnixStream) -> Result<(u64, OwnedFd), Fault> {
    let mut bytes = [0; 8];
    let (_, file) = rights::receive(stream.as_fd(), &mut bytes).map_err(failed)?;
    let file = file.ok_or(unsupported("the peer cannot share all of the memory"))?;
    Ok((u64::from_le_bytes(bytes), file))
}

fn address_of(key: &Key) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(&key[..NAME_LEN])
}

const fn unsupported(cause: &'static str) -> Fault {
    Fault::new(FaultKind::Unsupported, cause)
}

fn failed(error: impl Into<io::Error>) -> Fault {
    unsupported("the socket that passes GPU memory has failed")
        .with_os_code(error.into().raw_os_error())
}
