//! The master's orders on their way from its office to their lines.

#[path = "../../../store/src/server/hall.rs"]
mod shipped;

use candidate::Seat;
use loom::{future::block_on, thread};
use shipped::Hall;
use std::{future::poll_fn, rc::Rc, task::Poll};

pub(crate) mod candidate {
    use std::time::Duration;

    pub(crate) trait Seat {
        fn tell<T>(&self, change: impl FnOnce(&mut crate::master::Office, Duration) -> T) -> T;
        fn note_leader(&self, address: Option<String>);
        fn fresh_epoch(&self) -> u64;
    }
}

pub(crate) mod machine {
    pub(crate) fn now() -> std::time::Duration {
        Default::default()
    }
}

/// An office whose orders are their own numbers, all for one line.
pub(crate) mod master {
    pub(crate) type LineId = u8;
    pub(crate) type Order = u8;

    #[derive(Default)]
    pub(crate) struct Office {
        pub(crate) given_count: u8,
        taken_count: u8,
    }

    impl Office {
        pub(crate) fn open_line(&mut self) -> LineId {
            0
        }

        pub(crate) fn handle_close(&mut self, _: std::time::Duration, _: LineId) {
            self.given_count += 1;
        }

        pub(crate) fn take_orders(&mut self) -> impl Iterator<Item = (LineId, Order)> {
            let first = std::mem::replace(&mut self.taken_count, self.given_count);
            (first..self.given_count).map(|order| (0, order))
        }
    }
}

fn give_order(hall: &Rc<Hall>) -> thread::JoinHandle<()> {
    let hall = hall.clone();
    thread::spawn(move || hall.tell(|office, _| office.given_count += 1))
}

#[test]
fn line_gets_every_order_in_sequence() {
    crate::bounded_model(3, || {
        let (hall, mut orders) = (Rc::new(Hall::new(Default::default())), Vec::new());
        hall.open_line();
        let _tellers = [give_order(&hall), give_order(&hall)];
        while orders.len() < 2 {
            block_on(poll_fn(|context| match hall.watch(0, context.waker(), <[_]>::is_empty) {
                true => Poll::Pending,
                false => Poll::Ready(()),
            }));
            orders.extend(hall.take_orders(0));
        }
        assert_eq!(orders, [0, 1]);
    });
}

#[test]
fn line_opens_and_closes_under_orders() {
    loom::model(|| {
        let hall = Rc::new(Hall::new(Default::default()));
        let teller = give_order(&hall);
        hall.open_line();
        hall.close_line(0);
        teller.join().unwrap();
        assert_eq!(hall.take_orders(0), []);
    });
}
