//! A whole request: its head, its fencing token, and the table that names its spans.
//!
//! A table is a list of spans, or a *pattern*, which is a series of groups. A group is a span as it
//! lies in page 0, then the stride of the pages and their count, and then the pages' numbers, four
//! to an entry. A count of zero means the pages of the group before.

use super::{
    HEAD_LEN, Malformed, Request, SPAN_COUNT_MAX, SPAN_LEN, decode_fencing_token, decode_span,
    decode_words, encode_fencing_token, encode_span,
};
use crate::{
    address::{Direction, FencingToken, Span},
    slice::Pieces,
};
use alloc::vec::Vec;
use core::ptr;

const PAGE_NUMBER_LEN: usize = size_of::<u32>();

impl Request {
    /// Replaces `bytes` with the request for `pieces`, of which there are from 1 to
    /// [`SPAN_COUNT_MAX`]. It has a pattern if `may_use_pattern`, and that is shorter than a list.
    pub fn encode_whole(
        bytes: &mut Vec<u8>,
        direction: Direction,
        pieces: Pieces<'_>,
        (fencing_token, expiry): (Option<FencingToken>, Option<u64>),
        may_use_pattern: bool,
    ) {
        bytes.clear();
        bytes.extend([0; HEAD_LEN]);
        if let Some(fencing_token) = fencing_token {
            bytes.extend(encode_fencing_token(fencing_token));
        }
        let (table_start, mut first) = (bytes.len(), Span::new(0, 0));
        let has_pattern =
            may_use_pattern && pieces.is_pattern() && push_pattern(bytes, pieces.clone());
        if !has_pattern {
            let mut spans = pieces.map(|piece| piece.remote_span().for_peer());
            first = spans.next().unwrap_or(first);
            spans.for_each(|span| bytes.extend_from_slice(&encode_span(span)));
        }
        let more = (bytes.len() - table_start) / SPAN_LEN;
        let has_fencing_token = fencing_token.is_some();
        let head = Self { direction, first, more, has_pattern, has_fencing_token, expiry };
        bytes[..HEAD_LEN].copy_from_slice(&head.encode());
    }

    /// How many bytes lie between the head and any payload.
    pub fn rest_len(self) -> usize {
        (usize::from(self.has_fencing_token) + self.more) * SPAN_LEN
    }

    /// Reads the [`rest_len`](Self::rest_len) bytes after the head. Replaces `spans` with the
    /// request's, of which there are from 1 to [`SPAN_COUNT_MAX`], and gives its fencing token.
    pub fn decode_rest(
        self,
        rest: &[u8],
        spans: &mut Vec<Span>,
    ) -> Result<Option<FencingToken>, Malformed> {
        let entries = rest.get(..self.rest_len()).ok_or(Malformed)?.as_chunks().0;
        let (fencing_token, table) = entries.split_at(self.has_fencing_token.into());
        spans.clear();
        if self.has_pattern {
            decode_pattern(table, spans).ok_or(Malformed)?;
        } else {
            spans.push(self.first);
            spans.extend(table.iter().map(decode_span));
        }
        Ok(fencing_token.first().map(decode_fencing_token))
    }
}

/// Gives false, and leaves `bytes` as they were, unless the pattern is shorter than a list.
fn push_pattern(bytes: &mut Vec<u8>, pieces: Pieces<'_>) -> bool {
    let (start, mut span_count, mut earlier_pages) = (bytes.len(), 0, &[][..]);
    for group in pieces.groups() {
        let new_pages = if ptr::eq(group.pages, earlier_pages) { &[] } else { group.pages };
        bytes.extend(encode_span(group.first.for_peer()));
        bytes.extend(group.stride.to_le_bytes());
        bytes.extend((new_pages.len() as u64).to_le_bytes());
        new_pages.iter().for_each(|page| bytes.extend_from_slice(&page.remote.to_le_bytes()));
        bytes.resize(start + (bytes.len() - start).next_multiple_of(SPAN_LEN), 0);
        span_count += group.pages.len();
        earlier_pages = group.pages;
    }
    let is_shorter = bytes.len() - start + SPAN_LEN < span_count * SPAN_LEN;
    if !is_shorter {
        bytes.truncate(start);
    }
    is_shorter
}

fn decode_pattern(mut table: &[[u8; SPAN_LEN]], spans: &mut Vec<Span>) -> Option<()> {
    let mut pages: &[[u8; PAGE_NUMBER_LEN]] = &[];
    loop {
        let ([first, sizes], rest) = table.split_first_chunk()?;
        let (first, [stride, count]) = (decode_span(first), decode_words(sizes));
        let count = usize::try_from(count).ok()?;
        if count > 0 {
            pages = rest.as_flattened().as_chunks().0.get(..count)?;
        }
        if pages.is_empty() || spans.len() + pages.len() > SPAN_COUNT_MAX {
            return None;
        }
        for &page in pages {
            let offset = stride.checked_mul(u32::from_le_bytes(page).into())?;
            spans.push(Span::new(first.start.checked_add(offset)?, first.len));
        }
        table = &rest[(count * PAGE_NUMBER_LEN).div_ceil(SPAN_LEN)..];
        if table.is_empty() {
            return Some(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        address::{Block, LocalAddr, RemoteAddr},
        blocks::{BlockList, PagePair, Strides},
    };

    /// Four runs of 3 bytes, in eight pages that lie 100 bytes apart.
    fn encoded(may_use_pattern: bool) -> Vec<u8> {
        let runs = [0, 10, 20, 30].map(|at| Block {
            local: LocalAddr(0),
            remote: RemoteAddr(1000 + at),
            len: 3,
        });
        let pages = [7, 6, 5, 4, 3, 2, 1, 9].map(|remote| PagePair { local: 0, remote });
        let blocks = BlockList::pattern(&runs, &[Strides { local: 0, remote: 100 }; 4], &pages);
        let (mut bytes, pieces) = (Vec::new(), Pieces::of(blocks));
        Request::encode_whole(&mut bytes, Direction::Read, pieces, (None, None), may_use_pattern);
        bytes
    }

    fn decoded(bytes: &[u8]) -> Result<Vec<Span>, Malformed> {
        let ((head, rest), mut spans) = (bytes.split_first_chunk().unwrap(), Vec::new());
        Request::decode(head)?.decode_rest(rest, &mut spans).map(|_| spans)
    }

    #[test]
    fn version_3_names_the_pages_once() {
        let bytes = encoded(true);
        assert_eq!(bytes[..HEAD_LEN], *b"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x08\x0a\0\0\0\0\0\0");
        let words = bytes[HEAD_LEN..].as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let pages = [6 << 32 | 7, 4 << 32 | 5, 2 << 32 | 3, 9 << 32 | 1];
        assert!(words.take(12).eq([[3, 1000, 100, 8], pages, [3, 1010, 100, 0]].concat()));
        assert_eq!(decoded(&bytes), decoded(&encoded(false)));
        assert_eq!(decoded(&bytes).unwrap()[31], Span::new(1930, 3));
    }

    #[test]
    fn pattern_that_is_cut_short_or_wraps_around_is_refused() {
        let (more, stride, count) = (17, HEAD_LEN + 16, HEAD_LEN + 24);
        for (at, byte) in [(more, 0), (more, 9), (stride + 7, 0xff), (count, 0), (count + 7, 1)] {
            let mut bytes = encoded(true);
            bytes[at] = byte;
            assert_eq!(decoded(&bytes), Err(Malformed), "{byte} at {at}");
        }
    }
}
