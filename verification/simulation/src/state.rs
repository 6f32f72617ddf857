//! The lone master's disk, which is slow, and sometimes fails with or without having written.

use crate::{
    tasks::sleep,
    world::{World, failure, world},
};
use kvferry_store::{Result, internal::Storage};
use std::collections::BTreeMap;

pub(crate) type Blobs = BTreeMap<String, Vec<u8>>;

pub(crate) struct Disk;

impl World {
    pub(crate) fn read_state(&mut self, name: &str) -> Option<Vec<u8>> {
        if name == "head" && std::mem::take(&mut self.loses_state) {
            self.state.clear();
        }
        self.state.get(name).cloned()
    }

    pub(crate) fn write_state(&mut self, name: &str, blob: Option<&[u8]>) {
        // An empty log's head is shorter.
        self.count("log saved", (name == "head" && blob.is_some_and(|it| it.len() > 48)).into());
        match blob {
            Some(blob) => self.state.insert(name.into(), blob.into()),
            None => self.state.remove(name),
        };
    }
}

impl Storage for Disk {
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(world(|it| it.read_state(name)))
    }

    fn write(&self, name: &str, blob: Option<&[u8]>) -> Result<()> {
        sleep(world(World::delay));
        let fails = world(|it| {
            let fails = !it.network.delay_max.is_zero() && it.rng.u8(..30) == 0;
            if !fails || it.rng.bool() {
                it.write_state(name, blob);
            }
            fails
        });
        sleep(world(World::delay));
        if fails { Err(failure(kvferry::ErrorKind::Service, "the disk fails")) } else { Ok(()) }
    }
}
