//! A real engine's two ports, on loopback. An input's first byte says whether the rest is sent as it
//! is, or with a sound beginning.

use kvferry::{Config, Engine, Span};
use kvferry_core::frame::{
    control::{FRAME_LEN_MAX_DEFAULT, Kind, Prefix},
    mooncake,
    native::{self, Hello},
};
use serde_json::Value;
use std::{
    io::{ErrorKind, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpStream},
    ops::Range,
    os::fd::AsRawFd,
    ptr, slice,
    sync::LazyLock,
    time::Duration,
};

/// At a fixed address, so that inputs can name it.
const MAPPING: Span = Span::new(0x1000_0000, 0x1_0000);
const REGIONS: [Span; 2] = [Span::new(0x1000_4000, 0x100), Span::new(0x1000_4100, 0x100)];
/// Fills the rest of the mapping, and is in no input.
const CANARY: u8 = 0xa5;
const DATA_LEN_MAX: usize = 2048;

struct Target {
    engine: Engine,
    data_port: u16,
    hello: Hello,
}

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let mut config = Config::new("127.0.0.1").unwrap();
    config.token = None;
    // A write that is past its expiry waits this long for an extension.
    config.timeout = Duration::from_millis(200);
    let engine = Engine::start(config).unwrap();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    let (start, len) = (pointer(MAPPING), MAPPING.len as usize);
    // SAFETY: the mapping replaces nothing, is checked before it is written, and stays for good.
    unsafe {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        assert_eq!(libc::mmap(start.cast(), len, access, flags, -1, 0), start.cast());
        start.write_bytes(CANARY, len);
        REGIONS.iter().for_each(|&region| pointer(region).write_bytes(0, region.len as usize));
        engine.register(&REGIONS).unwrap();
    }
    let request = [&3u64.to_le_bytes()[..], &[Kind::Metadata as u8], b"{}"].concat();
    let descriptor = ask(engine.port(), &request).unwrap();
    let data_port = descriptor["tcp_data_port"].as_u64().unwrap().try_into().unwrap();
    let instance = descriptor["kvferry"]["instance"].as_u64().unwrap();
    Target { engine, data_port, hello: Hello { version: native::VERSION, instance } }
});

fn pointer(span: Span) -> *mut u8 {
    ptr::with_exposed_provenance_mut(span.start as usize)
}

/// All that the engine says before it hangs up, which it must.
fn exchange(port: u16, request: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    // Closed connections would otherwise use up the ports.
    let reset = libc::linger { l_onoff: 1, l_linger: 0 };
    let (value, len) = (ptr::from_ref(&reset).cast(), size_of_val(&reset) as u32);
    // SAFETY: the value has the option's type.
    unsafe { libc::setsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_LINGER, value, len) };
    stream.set_read_timeout(Some(Duration::from_secs(4))).unwrap();
    let _ = stream.write_all(request).and_then(|()| stream.shutdown(Shutdown::Write));
    let mut reply = Vec::new();
    let ending = stream.read_to_end(&mut reply).map_err(|error| error.kind());
    assert!(matches!(ending, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ending:?}");
    reply
}

/// A reply must be one whole frame of the request's kind.
fn ask(port: u16, request: &[u8]) -> Option<Value> {
    let reply = exchange(port, request);
    let (head, body) = reply.split_first_chunk()?;
    let prefix = Prefix::decode(head, FRAME_LEN_MAX_DEFAULT).unwrap();
    assert_eq!((prefix.kind as u8, prefix.body_len), (request[8], body.len() as u64));
    Some(serde_json::from_slice(body).unwrap())
}

pub fn control_frames(input: &[u8]) {
    let Some((manner, rest)) = input.split_first() else { return };
    let len = (rest.len() as u64).to_le_bytes();
    let request = [if manner % 2 == 0 { &len[..] } else { &[] }, rest].concat();
    ask(TARGET.engine.port(), &request);
    assert!(TARGET.engine.notifications().unwrap().len() <= 1);
}

pub fn data_frames(input: &[u8]) {
    let Some((manner, rest)) = input.split_first() else { return };
    rest.first_chunk().into_iter().for_each(check_status);
    let hello = TARGET.hello.encode().into_iter().filter(|_| manner % 2 == 0);
    let rest = rest.iter().take(DATA_LEN_MAX).map(|&byte| if byte == CANARY { 0 } else { byte });
    let mut reply = exchange(TARGET.data_port, &hello.chain(rest).collect::<Vec<_>>());
    blank_numbers(&mut reply, manner % 2 == 0);
    assert!(!reply.contains(&CANARY), "a peer read outside the regions");
    let end = REGIONS[1].end().unwrap();
    for outside in [Span::new(REGIONS[0].start - 1024, 1024), Span::new(end, 1024)] {
        // SAFETY: it is mapped, and nothing writes it, unless this finds a fault.
        let bytes = unsafe { slice::from_raw_parts(pointer(outside), outside.len as usize) };
        assert!(bytes == [CANARY; 1024], "a peer wrote outside the regions");
    }
}

/// The welcome and the status of an expiring write have the target's own numbers, in which any byte
/// may be the canary.
fn blank_numbers(reply: &mut [u8], has_welcome: bool) {
    const WELCOME: Range<usize> = 8..24;
    const EXPIRING: [u8; 3] = [7, 0, 0];
    if let Some(welcome) = reply.get_mut(WELCOME).filter(|_| has_welcome) {
        welcome.fill(0);
    }
    for at in 0..reply.len().saturating_sub(7) {
        if reply[at..].starts_with(&EXPIRING) {
            reply[at..][..8].fill(0);
        }
    }
}

/// The initiator's side.
fn check_status(bytes: &[u8; 8]) {
    assert!(native::Status::decode(bytes).iter().all(|status| status.encode() == *bytes));
    assert!(mooncake::Status::decode(bytes).iter().all(|status| status.encode() == *bytes));
}
