//! Connects the shipped driver to mock peers.

use crate::{
    transfer::{Connection, Connector},
    transports::Transports,
};
use kvferry_hal::{BoxFuture, Result, Transport};
use kvferry_verification::mock_transport::peer;
use std::sync::Arc;

struct MockConnector(Arc<Transports>);

/// `ranked` has the best transport first.
pub(crate) fn connector(ranked: Vec<Arc<dyn Transport>>) -> Box<dyn Connector> {
    Box::new(MockConnector(Transports::new(ranked, None).into()))
}

impl Connector for MockConnector {
    fn connect<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Box<Connection>>> {
        Box::pin(Connection::open(self.0.clone(), peer(name), false))
    }

    fn notify(&self, _: &str, _: &str, _: &str) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}
