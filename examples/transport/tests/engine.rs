//! The transport under real engines and a real store.

use kvferry::{Config, Engine, Extensions, Path, RemoteAddr, conformance::Rig};
use kvferry_example_transport::{Bus, PATH};
use kvferry_store::{Master, MasterConfig, Store, StoreConfig};
use std::sync::Arc;

fn start(bus: &Bus) -> Engine {
    let mut extensions = Extensions::default();
    extensions.transports.push(bus.transport());
    Engine::start_with(Config::new("127.0.0.1").unwrap(), extensions).unwrap()
}

#[test]
fn it_conforms() {
    let bus = Bus::default();
    Rig::new(&start(&bus), &start(&bus), PATH).check_all();
}

#[test]
fn it_carries_transfers_on_its_bus_and_leaves_others_to_tcp() {
    let bus = Bus::default();
    let target = start(&bus);
    for (initiator, path) in [(start(&bus), PATH), (start(&Bus::default()), Path::Tcp)] {
        let (buffer, mut arrived) = (target.allocate(5).unwrap(), [0; 5]);
        let outcome = initiator.write(target.name(), b"ferry", RemoteAddr(buffer.address().0));
        buffer.copy_out(0, &mut arrived).unwrap();
        assert_eq!((outcome, &arrived), (Ok(Some(path)), b"ferry"));
    }
}

#[test]
fn it_carries_a_put_and_a_get() {
    let master = Master::start(MasterConfig::new(([127, 0, 0, 1], 0).into()).unwrap()).unwrap();
    let (bus, config) = (Bus::default(), || StoreConfig::new(master.address().to_string()));
    let mut lending = config();
    lending.segment_len = 16 << 20;
    let _holder = Store::connect(start(&bus), lending).unwrap();

    let engine = Arc::new(start(&bus));
    let client = Store::connect(engine.clone(), config()).unwrap();
    client.put("block", b"keys and values").unwrap();
    assert_eq!(client.get("block").unwrap().as_deref(), Some(&b"keys and values"[..]));
    let moved: Vec<_> = engine.traffic().iter().map(|row| (row.path, row.byte_count)).collect();
    assert_eq!(moved, [(Some(PATH), 15); 2]);
}
