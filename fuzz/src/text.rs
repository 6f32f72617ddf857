//! What people type.

use kvferry::{Protocol, Token};
use kvferry_core::{
    host::{HostName, Port},
    metadata::Metadata,
    rdma::gid::Gid,
    size::ByteSize,
};

pub fn sizes(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let size = text.parse::<ByteSize>();
    assert_eq!(format!(" {text}\r\n").parse(), size);
    let Ok(size) = size else { return };
    assert_eq!(size.to_string().parse(), Ok(size));
    if let Ok(float) = text.trim().parse::<f64>() {
        assert!((size.0 as f64 - float).abs() <= 1.0 + float * 1e-15);
    }
}

pub fn names(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    HostName::parse(&text).into_iter().for_each(check_name);
    if let Ok(Metadata::Service(service)) = Metadata::parse(&text) {
        assert!(service.servers().inspect(|&server| check_name(server)).count() > 0);
    }
    if let Ok(gid) = text.parse::<Gid>() {
        assert_eq!(gid.to_string().parse(), Ok(gid));
    }
    if let Ok(protocol) = text.parse::<Protocol>() {
        assert_eq!(protocol.to_string().parse(), Ok(protocol));
    }
    let _ = text.parse::<Token>();
}

/// Peers must understand the name of an engine that was started with `name`.
fn check_name(name: HostName<'_>) {
    let ours = name.with_port(u16::MAX);
    assert_eq!(HostName::parse(&ours.to_string()), Ok(ours));
    if name.port != Port::Malformed {
        assert_eq!(HostName::parse(&name.to_string()), Ok(name));
    }
}
