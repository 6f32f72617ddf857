//! Writes into a second engine's memory, and tells that engine that it has arrived.
//!
//! `cargo run -p kvferry --no-default-features --example hand_over`

use kvferry::{Config, Engine, RemoteAddr};

fn main() -> kvferry::Result<()> {
    let decode = Engine::start(Config::new("127.0.0.1")?)?;
    let cache = decode.allocate(1 << 20)?;

    // This would be another process, which learns the name and the address by any means.
    let prefill = Engine::start(Config::new("127.0.0.1")?)?;
    prefill.write(decode.name(), b"keys and values", RemoteAddr(cache.address().0))?;
    prefill.notify(decode.name(), "request-1", "done")?;

    let mut arrived = [0; 15];
    cache.copy_out(0, &mut arrived)?;
    for note in decode.notifications()? {
        println!("{} is {}: {}", note.name, note.message, arrived.escape_ascii());
    }
    Ok(())
}
