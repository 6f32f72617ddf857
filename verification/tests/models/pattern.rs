//! A pattern is cut, and crosses the wire, just as the list of its blocks would.

use kvferry_core::{
    address::{Block, Direction, LocalAddr, RemoteAddr},
    blocks::{BlockList, PagePair, Strides},
    frame::native::Request,
    slice::{Cursor, SliceLimits},
};
use proptest::{collection::vec, prelude::*};

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn pattern_gives_the_slices_of_its_list(
        runs in vec((0..999u64, 0..999u64, 0..9u64, 0..99u64, 0..99u64), 0..6),
        pages in vec((0..50u32, 0..50u32), 0..12),
        piece_count_max in 1..40usize,
        len_max in 1..200u64,
    ) {
        let block = |local, remote, len| Block { local: LocalAddr(local), remote: RemoteAddr(remote), len };
        let mut list = Vec::new();
        for &(local, remote, len, our_stride, their_stride) in &runs {
            for &(ours, theirs) in &pages {
                let (ours, theirs) = (u64::from(ours), u64::from(theirs));
                list.push(block(local + ours * our_stride, remote + theirs * their_stride, len));
            }
        }
        let strides: Vec<_> = runs.iter().map(|run| Strides { local: run.3, remote: run.4 }).collect();
        let runs: Vec<_> = runs.iter().map(|run| block(run.0, run.1, run.2)).collect();
        let pages: Vec<_> = pages.iter().map(|&(local, remote)| PagePair { local, remote }).collect();
        let pattern = BlockList::pattern(&runs, &strides, &pages);

        let limits = SliceLimits { piece_count_max, len_max };
        let (mut in_pattern, mut in_list) = (Cursor::default(), Cursor::default());
        while in_list.seek_byte(&list) {
            let expected: Vec<_> = in_list.cut(&list, limits).pieces(&list).collect();
            let pieces = in_pattern.cut(pattern, limits).pieces(pattern);
            prop_assert_eq!(&pieces.clone().collect::<Vec<_>>(), &expected);

            let (mut bytes, mut spans) = (Vec::new(), Vec::new());
            Request::encode_whole(&mut bytes, Direction::Write, pieces, (None, None), true);
            let (head, rest) = bytes.split_first_chunk().unwrap();
            prop_assert!(rest.len() < 16 * expected.len());
            prop_assert_eq!(Request::decode(head).unwrap().decode_rest(rest, &mut spans), Ok(None));
            prop_assert!(spans.into_iter().eq(expected.iter().map(|it| it.remote_span().for_peer())));
        }
        prop_assert!(!in_pattern.seek_byte(pattern));
    }
}
