//! All that an initiator does with a peer's description of itself, short of dialling it.

use super::{handshake::Message, view::View};
use crate::control::{Descriptor, parse};

/// Reads `json` as a descriptor and as an RDMA handshake. Panics if what it takes is unsound.
pub fn read_descriptor(json: &[u8]) {
    let _ = parse::<Message>(json).and_then(|message| message.endpoint());
    let Ok(descriptor) = parse::<Descriptor>(json) else { return };
    let kept = descriptor.clone().public().abridged();
    for is_v1 in [false, true] {
        assert_eq!(kept.dialect(is_v1), descriptor.dialect(is_v1));
    }
    let Ok(view) = View::read(descriptor.clone(), None) else { return };
    let ends = descriptor.buffers.iter().flat_map(|it| [it.addr, it.addr.wrapping_add(it.length)]);
    for address in ends.flat_map(|end| [end.wrapping_sub(1), end]) {
        if let Some(range) = view.keys.find(address) {
            assert!(range.span.contains(crate::Span::new(address, 1)));
            assert!(range.keys.len() >= view.profile.nics.len());
        }
    }
}
