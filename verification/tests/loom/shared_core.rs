//! The master's actions on their way from its core to their connections.

#[path = "../../../store/src/server/shared_core.rs"]
mod shipped;

use election::CoreAccess;
use loom::{future::block_on, thread};
use shipped::SharedCore;
use std::{future::poll_fn, rc::Rc, task::Poll};

pub(crate) mod election {
    use std::time::Duration;

    pub(crate) trait CoreAccess {
        fn with_core<T>(
            &self,
            change: impl FnOnce(&mut crate::master::MasterCore, Duration) -> T,
        ) -> T;
        fn set_leader(&self, address: Option<String>);
        fn fresh_epoch(&self) -> u64;
    }
}

pub(crate) mod machine {
    pub(crate) fn now() -> std::time::Duration {
        Default::default()
    }
}

/// A core whose actions are their own numbers, all for one connection.
pub(crate) mod master {
    pub(crate) type ConnectionId = u8;
    pub(crate) type Action = u8;

    #[derive(Default)]
    pub(crate) struct MasterCore {
        pub(crate) given_count: u8,
        taken_count: u8,
    }

    impl MasterCore {
        pub(crate) fn open_connection(&mut self) -> ConnectionId {
            0
        }

        pub(crate) fn handle_close(&mut self, _: std::time::Duration, _: ConnectionId) {
            self.given_count += 1;
        }

        pub(crate) fn take_actions(&mut self) -> impl Iterator<Item = (ConnectionId, Action)> {
            let first = std::mem::replace(&mut self.taken_count, self.given_count);
            (first..self.given_count).map(|action| (0, action))
        }
    }
}

fn queue_action(shared_core: &Rc<SharedCore>) -> thread::JoinHandle<()> {
    let shared_core = shared_core.clone();
    thread::spawn(move || shared_core.with_core(|core, _| core.given_count += 1))
}

#[test]
fn connection_gets_every_action_in_sequence() {
    crate::bounded_model(3, || {
        let (shared_core, mut actions) = (Rc::new(SharedCore::new(Default::default())), Vec::new());
        shared_core.open_connection();
        let _producers = [queue_action(&shared_core), queue_action(&shared_core)];
        while actions.len() < 2 {
            block_on(poll_fn(|context| {
                match shared_core.watch(0, context.waker(), <[_]>::is_empty) {
                    true => Poll::Pending,
                    false => Poll::Ready(()),
                }
            }));
            actions.extend(shared_core.take_actions(0));
        }
        assert_eq!(actions, [0, 1]);
    });
}

#[test]
fn connection_opens_and_closes_while_actions_are_queued() {
    loom::model(|| {
        let shared_core = Rc::new(SharedCore::new(Default::default()));
        let producer = queue_action(&shared_core);
        shared_core.open_connection();
        shared_core.close_connection(0);
        producer.join().unwrap();
        assert!(shared_core.take_actions(0).is_empty());
    });
}
