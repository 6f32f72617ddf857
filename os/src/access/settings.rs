//! The token and the trusted networks, parsed from their text.

use kvferry_core::{
    access::{Network, Secret},
    text::unquote,
};
use kvferry_hal::{Error, Result};
use std::{fmt, net::IpAddr, str::FromStr, sync::Arc};

/// The secret that lets engines into a cluster. Parse it from its text; it never prints.
///
/// Space and a pair of quotes around the text do not count.
#[derive(Clone, Debug)]
pub struct Token(pub(super) Secret);

/// A list of networks. Parse it from text such as `10.0.0.0/8, 192.168.1.7, fd00::/8`.
#[derive(Clone, Debug, Default)]
pub struct Networks(Arc<[Network]>);

impl Token {
    /// What proofs are made with.
    #[doc(hidden)]
    pub fn secret(&self) -> &Secret {
        &self.0
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match unquote(text) {
            "" => Err(Error::invalid("the token is empty")),
            // Bytes that were not UTF-8 have all become U+FFFD, which weakens the secret.
            text if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(Error::invalid("the token is not UTF-8 text"))
            }
            text => Ok(Self(Secret::new(text.as_bytes()))),
        }
    }
}

impl Networks {
    /// Whether `address` is in one of them.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(address))
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Networks {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let parse = |entry: &str| {
            entry
                .parse()
                .map_err(|error| Error::invalid(format!("{entry:?} is malformed: {error}")))
        };
        Network::split(list).map(parse).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for Networks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Network::to_string).collect::<Vec<_>>().join(", "))
    }
}
