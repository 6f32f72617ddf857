//! The bytes of a disk's headers and index entries, in format 1.

use super::buffer::Buffer;
use crate::{
    host::File,
    protocol::{BLOCK_LEN, IndexEntry, Stamp, encoder},
};
use kvferry_core::address::word;
use minicbor::{Decode, Encode};
use std::io;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const MARK: &[u8; 7] = b"kvfdisk";
pub(crate) const FORMAT_VERSION: u8 = 1;
/// An entry starts at a multiple of this, and takes a multiple of it.
pub(super) const ENTRY_ALIGNMENT: u64 = 64;
/// No frame is longer. A key and a group's name have 1 MiB each at most.
pub(super) const FRAME_LEN_MAX: usize = 4 << 20;
/// A frame is a length, a checksum of that length, a checksum of the body, and the body.
const FRAME_HEAD_LEN: usize = 16;

/// The first block of both files, so that damage to one of them costs nothing.
#[rustfmt::skip]
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub(crate) struct Header {
    /// Of two headers, the one with the higher number is the later.
    #[n(0)] pub(crate) number: u64,
    #[n(1)] pub(crate) member: Stamp,
    /// The epoch of the latest master that the holder has heard.
    #[n(2)] pub(crate) epoch: u64,
    /// The address of that master, or its etcd and cluster.
    #[n(3)] pub(crate) master: String,
    /// Whether that master saves its state. If not, the objects can never outlast it.
    #[n(4)] pub(crate) saves_state: bool,
    /// The index has at least this many entries, unless it is damaged.
    #[n(5)] pub(crate) entry_count: u64,
    /// The number of a day since the Unix epoch, and the bytes that were written in it.
    #[n(6)] pub(crate) day: u64,
    #[n(7)] pub(crate) written_len: u64,
}

/// What a file's first block is. Where the two files of a disk differ, the later variant counts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Found {
    /// The file is empty, or starts with zeros and has no more.
    Nothing,
    Foreign,
    /// It has our mark, but the rest is damaged.
    Damaged,
    Newer(u8),
    Header(Header),
}

impl Found {
    /// Fails only if neither file can be read.
    pub(crate) fn in_files(files: [&dyn File; 2]) -> io::Result<Self> {
        match files.map(Self::in_file) {
            [Ok(one), Ok(other)] => Ok(if one.rank() < other.rank() { other } else { one }),
            [Ok(found @ Self::Header(_)), _] | [_, Ok(found @ Self::Header(_))] => Ok(found),
            [Err(error), _] | [_, Err(error)] => Err(error),
        }
    }

    fn in_file(file: &dyn File) -> io::Result<Self> {
        let mut buffer = Buffer::default();
        let block = buffer.get(BLOCK_LEN);
        let len = file.read(block, 0)?;
        let block = &block[..len];
        Ok(match block.strip_prefix(MARK).and_then(<[u8]>::split_first) {
            Some((&version, _)) if version > FORMAT_VERSION => Self::Newer(version),
            Some((_, rest)) => {
                let header = unframe(rest, 0).and_then(|body| minicbor::decode(body).ok());
                header.map_or(Self::Damaged, Self::Header)
            }
            None if is_zero(block) && file.size()? <= BLOCK_LEN => Self::Nothing,
            None => Self::Foreign,
        })
    }

    fn rank(&self) -> (u8, u64) {
        match self {
            Self::Nothing => (0, 0),
            Self::Foreign => (1, 0),
            Self::Damaged => (2, 0),
            Self::Newer(_) => (3, 0),
            Self::Header(header) => (4, header.number),
        }
    }
}

impl Header {
    pub(super) fn write(&self, file: &dyn File) -> io::Result<()> {
        let bytes = [&MARK[..], &[FORMAT_VERSION], &frame(&encoder(self)(Vec::new()), 0)].concat();
        let mut buffer = Buffer::default();
        let block = buffer.get(BLOCK_LEN);
        let too_long = || io::Error::other("the master's address is too long for a header");
        block.get_mut(..bytes.len()).ok_or_else(too_long)?.copy_from_slice(&bytes);
        file.write(block, 0)
    }
}

/// The bytes that an entry takes in the index file.
pub(super) fn entry_len(body: &[u8]) -> u64 {
    ((FRAME_HEAD_LEN + body.len()) as u64).next_multiple_of(ENTRY_ALIGNMENT)
}

/// An entry for `position`, from its CBOR. It is valid nowhere else, and for no other member.
pub(super) fn encode_entry(body: &[u8], member: Stamp, position: u64) -> Vec<u8> {
    let mut bytes = frame(body, seed(member, position));
    bytes.resize(word(entry_len(body)), 0);
    bytes
}

/// The entry at the start of `bytes`, and how many bytes it takes.
pub(super) fn decode_entry(
    bytes: &[u8],
    member: Stamp,
    position: u64,
) -> Option<(IndexEntry<'_>, u64)> {
    let body = unframe(bytes, seed(member, position))?;
    Some((minicbor::decode(body).ok()?, entry_len(body)))
}

pub(super) fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) == 0
}

fn seed(member: Stamp, position: u64) -> u64 {
    let words = [member.epoch, member.sequence].map(u64::to_le_bytes);
    xxh3_64_with_seed(words.as_flattened(), position)
}

fn frame(body: &[u8], seed: u64) -> Vec<u8> {
    let len = &(body.len() as u64).to_le_bytes()[..4];
    let [of_len, of_body] = [len, body].map(|it| xxh3_64_with_seed(it, seed).to_le_bytes());
    [len, &of_len[..4], &of_body, body].concat()
}

/// The length has a checksum of its own, so that a search through damaged bytes hashes few of them.
fn unframe(bytes: &[u8], seed: u64) -> Option<&[u8]> {
    let (head, rest) = bytes.split_first_chunk::<FRAME_HEAD_LEN>()?;
    let (len, checksum) = (head.first_chunk()?, |it| xxh3_64_with_seed(it, seed).to_le_bytes());
    let body = rest.get(..u32::from_le_bytes(*len) as usize)?;
    (head[4..8] == checksum(len)[..4] && head[8..] == checksum(body)).then_some(body)
}
