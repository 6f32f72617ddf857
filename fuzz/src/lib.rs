//! One function for each target. It panics on an input that shows a fault.

mod client;
mod disk;
mod master;
mod models;
mod ports;
mod text;

pub use client::replies;
pub use disk::disk_index;
pub use kvferry_hal_rdma::fuzz as descriptors;
pub use kvferry_hal_shm::fuzz as ring;
pub use master::{records, requests};
pub use models::{allocators, batch};
pub use ports::{control_frames, data_frames};
pub use text::{names, sizes};

/// Cuts `input` into messages, each after a byte of its own and a byte for its length.
fn messages(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[tag, len], rest) = input.split_first_chunk()?;
        let message;
        (message, input) = rest.split_at(rest.len().min(len.into()));
        Some((tag, message))
    })
}

#[cfg(test)]
mod tests {
    use std::{fs, panic, process};

    /// Where the fuzzer starts, and every input that once showed a fault.
    fn replay(name: &str, target: fn(&[u8])) {
        // The engine's threads would survive a panic.
        panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            process::abort()
        }));
        let files = fs::read_dir(format!("inputs/{name}")).unwrap();
        let replay = |file: fs::DirEntry| target(&fs::read(file.path()).unwrap());
        assert!(files.map(Result::unwrap).map(replay).count() > 0);
    }

    macro_rules! replay {
        ($($target:ident)*) => {$(
            #[test]
            fn $target() {
                replay(stringify!($target), crate::$target);
            }
        )*};
    }

    replay!(allocators batch control_frames data_frames descriptors disk_index names records replies requests ring sizes);
}
