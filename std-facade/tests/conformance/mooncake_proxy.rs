//! Makes an engine look like Mooncake, by changing its descriptor on the way to the initiator.

use kvferry::Engine;
use kvferry_core::frame::control::PREFIX_LEN;
use serde_json::Value;
use socket2::SockRef;
use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

/// The length, the address and the opcode, each in a word of its own.
const V1_HEADER_LEN: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    V2,
    V1,
    /// Old releases close a connection after its first request.
    V1WithOneRequestEach,
}

/// Gives the name under which `target` speaks only `dialect`.
pub(crate) fn start(target: &Engine, dialect: Dialect) -> String {
    let (control_port, mut data_proxy) = (target.port(), None);
    let port = serve(move |mut initiator| {
        let mut target = TcpStream::connect(("127.0.0.1", control_port))?;
        let (kind, request) = read_frame(&mut initiator)?;
        write_frame(&mut target, kind, &request)?;
        let (kind, reply) = read_frame(&mut target)?;
        let mut descriptor: Value = serde_json::from_slice(&reply)?;
        descriptor.as_object_mut().unwrap().remove("kvferry");
        descriptor["tcp_proto_version"] = if dialect == Dialect::V2 { 2 } else { 1 }.into();
        if dialect == Dialect::V1WithOneRequestEach {
            let port = descriptor["tcp_data_port"].as_u64().unwrap().try_into().unwrap();
            let proxy =
                data_proxy.get_or_insert_with(|| serve(move |it| forward_one_request(it, port)));
            descriptor["tcp_data_port"] = (*proxy).into();
        }
        write_frame(&mut initiator, kind, &serde_json::to_vec(&descriptor)?)
    });
    format!("127.0.0.1:{port}")
}

/// Serves one connection at a time, and gives the port.
fn serve(mut session: impl FnMut(TcpStream) -> io::Result<()> + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    // A session fails whenever either end hangs up, which several checks bring about.
    thread::spawn(move || listener.incoming().for_each(|it| _ = it.and_then(&mut session)));
    port
}

fn forward_one_request(mut initiator: TcpStream, data_port: u16) -> io::Result<()> {
    let (mut target, mut header) =
        (TcpStream::connect(("127.0.0.1", data_port))?, [0; V1_HEADER_LEN]);
    initiator.read_exact(&mut header)?;
    let (len, is_write) = (u64::from_le_bytes(*header.first_chunk().unwrap()), header[16] == 1);
    let mut request = header.to_vec();
    (&initiator).take(if is_write { len } else { 0 }).read_to_end(&mut request)?;
    // A reset is all that tells of a refused write, so an error below must be passed on as one.
    SockRef::from(&initiator).set_linger(Some(Duration::ZERO))?;
    target.write_all(&request)?;
    target.shutdown(Shutdown::Write)?;
    io::copy(&mut target, &mut initiator)?;
    SockRef::from(&initiator).set_linger(None)
}

fn read_frame(stream: &mut TcpStream) -> io::Result<(u8, Vec<u8>)> {
    let (mut prefix, mut body) = ([0; PREFIX_LEN], Vec::new());
    stream.read_exact(&mut prefix)?;
    let [len @ .., kind] = prefix;
    stream.take(u64::from_le_bytes(len) - 1).read_to_end(&mut body)?;
    Ok((kind, body))
}

fn write_frame(stream: &mut TcpStream, kind: u8, body: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(body.len() as u64 + 1).to_le_bytes()[..], &[kind], body].concat())
}
