//! Connection strings, which say where engines publish their descriptors.

use crate::host::{HostError, HostName, Port};

/// The connection string of [`Metadata::PeerToPeer`].
pub const PEER_TO_PEER: &str = "P2PHANDSHAKE";

/// Each scheme, and whether it asks for TLS.
const SCHEMES: [(&str, ServiceKind, bool); 6] = [
    ("etcd://", ServiceKind::Etcd, false),
    ("etcds://", ServiceKind::Etcd, true),
    ("redis://", ServiceKind::Redis, false),
    ("rediss://", ServiceKind::Redis, true),
    ("http://", ServiceKind::Http, false),
    ("https://", ServiceKind::Http, true),
];

/// A parsed connection string.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metadata<'a> {
    /// No service: engines ask each other.
    PeerToPeer,
    /// `scheme://user:password@servers/path`. With no scheme it is etcd.
    Service(Service<'a>),
}

/// Where a metadata service is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Service<'a> {
    /// What it speaks.
    pub kind: ServiceKind,
    /// Whether a scheme asks for TLS.
    pub is_tls: bool,
    /// Empty if not given. Percent escapes are left as they are.
    pub username: &'a str,
    /// Empty if not given. Percent escapes are left as they are.
    pub password: &'a str,
    /// Empty, or the path and query of an HTTP URL, or `/` and the number of a Redis database.
    pub path: &'a str,
    servers: &'a str,
}

/// What a metadata service speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServiceKind {
    /// etcd's gRPC API, version 3. It alone may have several servers.
    Etcd,
    /// Redis.
    Redis,
    /// Mooncake's HTTP API.
    Http,
}

/// Why a text is no connection string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MetadataError {
    /// Its scheme is unknown, or it has neither a scheme nor a port.
    #[error("expected {PEER_TO_PEER}, host:port, or an etcd://, redis://, http:// or https:// URL")]
    Scheme,
    /// A server's host is malformed.
    #[error(transparent)]
    Host(#[from] HostError),
    /// A server's port is malformed.
    #[error("a port must be a number below 65536")]
    Port,
    /// An etcd server has a path.
    #[error("etcd takes no path; the URL of an HTTP service starts with http://")]
    Path,
    /// It lists several servers of a kind that has only one.
    #[error("only etcd takes several servers")]
    SeveralServers,
}

impl<'a> Metadata<'a> {
    /// Parses `text`. Space around it and the case of its scheme do not matter.
    pub fn parse(text: &'a str) -> Result<Self, MetadataError> {
        match text.trim() {
            text if text.eq_ignore_ascii_case(PEER_TO_PEER) => Ok(Self::PeerToPeer),
            text => Service::parse(text).map(Self::Service),
        }
    }
}

impl<'a> Service<'a> {
    fn parse(text: &'a str) -> Result<Self, MetadataError> {
        let (kind, is_tls, rest) = match split_scheme(text) {
            Some(parts) => parts,
            None if text.contains(':') && !text.contains("://") => (ServiceKind::Etcd, false, text),
            None => return Err(MetadataError::Scheme),
        };
        // Only an HTTP path may hold an `@`, so the other passwords need no escapes.
        let (authority, path) =
            if kind == ServiceKind::Http { split_path(rest) } else { (rest, "") };
        let (login, servers) = split_login(authority);
        let (servers, path) =
            if kind == ServiceKind::Redis { split_path(servers) } else { (servers, path) };
        let (is_login_tls, login) = strip_inner_scheme(login);
        let (username, password) = login.split_once(':').unwrap_or((login, ""));
        let is_tls = is_tls || is_login_tls || items(servers).any(|(is_tls, _)| is_tls);

        items(servers).try_for_each(|(_, item)| server(item).map(drop))?;
        match items(servers).count() {
            0 => Err(HostError::Empty.into()),
            2.. if kind != ServiceKind::Etcd => Err(MetadataError::SeveralServers),
            _ => Ok(Self { kind, is_tls, username, password, path, servers }),
        }
    }

    /// At least one, in the order given.
    pub fn servers(self) -> impl Iterator<Item = HostName<'a>> {
        items(self.servers).filter_map(|(_, item)| server(item).ok())
    }
}

fn split_scheme(text: &str) -> Option<(ServiceKind, bool, &str)> {
    SCHEMES.into_iter().find_map(|(scheme, kind, is_tls)| {
        let (head, rest) = text.split_at_checked(scheme.len())?;
        head.eq_ignore_ascii_case(scheme).then_some((kind, is_tls, rest))
    })
}

/// etcd's own tools write its servers as URLs, and people paste those after `etcd://`.
fn strip_inner_scheme(text: &str) -> (bool, &str) {
    split_scheme(text).map_or((false, text), |(_, is_tls, rest)| (is_tls, rest))
}

/// The login, and the servers. Each server of a list may repeat the login.
fn split_login(text: &str) -> (&str, &str) {
    let mut logins = text.split([',', ';']).map(|item| Some(item.rsplit_once('@')?.0));
    match logins.next().flatten() {
        Some(login) if logins.all(|other| other.map(str::trim_start) == Some(login)) => {
            (login, &text[login.len() + 1..])
        }
        _ => text.rsplit_once('@').unwrap_or(("", text)),
    }
}

fn split_path(text: &str) -> (&str, &str) {
    text.split_at(text.find(['/', '?']).unwrap_or(text.len()))
}

fn items(list: &str) -> impl Iterator<Item = (bool, &str)> {
    let items = list.split([',', ';']).map(|item| item.rsplit('@').next().unwrap_or(item).trim());
    items.filter(|item| !item.is_empty()).map(strip_inner_scheme)
}

fn server(text: &str) -> Result<HostName<'_>, MetadataError> {
    let text = text.trim_end_matches('/');
    if text.contains('/') {
        return Err(MetadataError::Path);
    }
    let name = HostName::parse(text)?;
    if name.port == Port::Malformed { Err(MetadataError::Port) } else { Ok(name) }
}

#[cfg(test)]
mod tests {
    use super::{ServiceKind::*, *};

    fn host(text: &str) -> HostName<'_> {
        HostName::parse(text).unwrap()
    }

    fn service(text: &str) -> Service<'_> {
        let Ok(Metadata::Service(service)) = Metadata::parse(text) else { panic!("{text}") };
        service
    }

    #[test]
    fn each_part_is_found() {
        assert_eq!(Metadata::parse(" p2pHandshake\n"), Ok(Metadata::PeerToPeer));
        for (text, parts) in [
            ("h:1", (Etcd, false, "", "", "")),
            ("root:p@/,:@h:1", (Etcd, false, "root", "p@/,:", "")),
            ("etcds://h:1/", (Etcd, true, "", "", "")),
            ("etcd://https://h:1", (Etcd, true, "", "", "")),
            ("etcd://https://u:p@h:1", (Etcd, true, "u", "p", "")),
            ("REDIS://:p/q@h:1/3", (Redis, false, "", "p/q", "/3")),
            ("rediss://u@h:1", (Redis, true, "u", "", "")),
            ("http://h:1/metadata", (Http, false, "", "", "/metadata")),
            ("https://u:p%2F@h:1/m?x=@", (Http, true, "u", "p%2F", "/m?x=@")),
        ] {
            let s = service(text);
            assert_eq!((s.kind, s.is_tls, s.username, s.password, s.path), parts, "{text}");
            assert!(s.servers().eq([host("h:1")]), "{text}");
        }
    }

    #[test]
    fn etcd_lists_split_at_commas_and_semicolons() {
        for text in [
            "etcd://a:1,[::1]:2",
            "a:1; [::1]:2;",
            "u:p@a:1, u:p@[::1]:2",
            "etcd://a:1,etcd://[::1]:2",
            "etcd://http://a:1, http://[::1]:2/",
        ] {
            assert!(service(text).servers().eq([host("a:1"), host("[::1]:2")]), "{text}");
        }
    }

    #[test]
    fn mistakes_are_refused_with_their_cause() {
        for (text, error) in [
            ("", MetadataError::Scheme),
            ("P2PHANDSHAK", MetadataError::Scheme),
            ("zk://h:1", MetadataError::Scheme),
            ("etcd://", HostError::Empty.into()),
            ("http:///metadata", HostError::Empty.into()),
            ("h:8080/metadata", MetadataError::Path),
            ("a:1,b:x", MetadataError::Port),
            ("redis://a:1,b:2", MetadataError::SeveralServers),
        ] {
            assert_eq!(Metadata::parse(text), Err(error), "{text:?}");
        }
    }
}
