//! Connection strings, which say where engines publish their descriptors.

use crate::host::{HostError, HostName, Port};

/// The connection string of [`Metadata::PeerToPeer`].
pub const PEER_TO_PEER: &str = "P2PHANDSHAKE";

/// A parsed connection string.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metadata<'a> {
    /// No service: engines ask each other.
    PeerToPeer,
    /// `etcd://host:port,host:port`, or the same with no scheme.
    Etcd(Endpoints<'a>),
    /// `redis://host:port`.
    Redis(HostName<'a>),
    /// An `http://` or `https://` URL, whole.
    Http(&'a str),
}

/// One or more servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoints<'a>(&'a str);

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
}

impl<'a> Metadata<'a> {
    /// Parses `text`. Space around it and the case of its scheme do not matter.
    pub fn parse(text: &'a str) -> Result<Self, MetadataError> {
        let text = text.trim();
        if text.eq_ignore_ascii_case(PEER_TO_PEER) {
            return Ok(Self::PeerToPeer);
        }
        let (scheme, rest) = match text.split_once("://") {
            Some(parts) => parts,
            None if text.contains(':') => ("etcd", text),
            None => return Err(MetadataError::Scheme),
        };
        let scheme_is = |name| scheme.eq_ignore_ascii_case(name);
        if scheme_is("etcd") {
            Endpoints::parse(rest).map(Self::Etcd)
        } else if scheme_is("redis") {
            server(rest).map(Self::Redis)
        } else if scheme_is("http") || scheme_is("https") {
            server(rest.split(['/', '?']).next().unwrap_or(rest)).map(|_| Self::Http(text))
        } else {
            Err(MetadataError::Scheme)
        }
    }
}

impl<'a> Endpoints<'a> {
    fn parse(list: &'a str) -> Result<Self, MetadataError> {
        let endpoints = Self(list);
        endpoints.items().next().ok_or(HostError::Empty)?;
        endpoints.items().try_for_each(|item| server(item).map(drop))?;
        Ok(endpoints)
    }

    /// The servers, in the order given.
    pub fn iter(self) -> impl Iterator<Item = HostName<'a>> {
        self.items().filter_map(|item| server(item).ok())
    }

    fn items(self) -> impl Iterator<Item = &'a str> {
        let items = self.0.split([',', ';']).map(str::trim).filter(|item| !item.is_empty());
        items.map(|item| item.strip_prefix("etcd://").unwrap_or(item))
    }
}

fn server(text: &str) -> Result<HostName<'_>, MetadataError> {
    let name = HostName::parse(text.trim_end_matches('/'))?;
    if name.port == Port::Malformed { Err(MetadataError::Port) } else { Ok(name) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(text: &str) -> HostName<'_> {
        HostName::parse(text).unwrap()
    }

    #[test]
    fn each_scheme_is_recognised() {
        assert_eq!(Metadata::parse(" p2pHandshake\n"), Ok(Metadata::PeerToPeer));
        assert_eq!(Metadata::parse("REDIS://h:6379/"), Ok(Metadata::Redis(host("h:6379"))));
        for url in ["http://h:8080/metadata", "https://[::1]/m?x=1"] {
            assert_eq!(Metadata::parse(url), Ok(Metadata::Http(url)));
        }
    }

    #[test]
    fn etcd_lists_split_at_commas_and_semicolons() {
        for text in ["etcd://a:1,[::1]:2", "a:1; [::1]:2;", "etcd://a:1,etcd://[::1]:2"] {
            let Ok(Metadata::Etcd(endpoints)) = Metadata::parse(text) else { panic!("{text}") };
            assert!(endpoints.iter().eq([host("a:1"), host("[::1]:2")]), "{text}");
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
            ("a:1,b:x", MetadataError::Port),
        ] {
            assert_eq!(Metadata::parse(text), Err(error), "{text:?}");
        }
    }
}
