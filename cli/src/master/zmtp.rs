//! The PUB end of ZeroMQ's protocol, ZMTP 3.0, without its own security. No library lets us admit
//! peers by their user or their network.

use futures_util::future::select;
use kvferry_core::access::REMEDIES;
use kvferry_os::{access::Access, warning::Throttle};
use std::{io, pin::pin, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    net::{TcpListener, TcpStream},
    sync::broadcast::{Receiver, Sender, error::RecvError},
    time::{sleep, timeout},
};

const SUBSCRIBER_COUNT_MAX: usize = 256;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// A subscriber that takes no message for this long is hung up on. ZeroMQ connects again by itself.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);
const GREETING_LEN: usize = 64;
/// The signature, version 3.0 and the mechanism. The rest of a greeting is zeros.
const GREETING: &[u8] = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL";
const READY: &[u8] = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB";
// The flags of a frame.
const HAS_MORE: u8 = 1;
const IS_LONG: u8 = 2;

/// The frames of one message, as they go on the wire.
pub(super) type Message = Arc<[u8]>;

pub(super) fn message(frames: &[&[u8]]) -> Message {
    let mut bytes = Vec::new();
    for (position, frame) in frames.iter().enumerate() {
        let more = if position + 1 < frames.len() { HAS_MORE } else { 0 };
        match u8::try_from(frame.len()) {
            Ok(len) => bytes.extend([more, len]),
            Err(_) => {
                bytes.extend([more | IS_LONG].into_iter().chain((frame.len() as u64).to_be_bytes()))
            }
        }
        bytes.extend(*frame);
    }
    bytes.into()
}

/// Sends every message to every subscriber that `access` admits.
pub(super) async fn serve(
    listener: std::net::TcpListener,
    access: Access,
    messages: Sender<Message>,
) {
    let (listener, denials) =
        (TcpListener::from_std(listener).expect("the runtime has I/O"), Throttle::default());
    loop {
        let Ok((stream, theirs)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_PAUSE).await;
            continue;
        };
        match stream.local_addr().map(|ours| access.check_origin(ours, theirs)) {
            Ok(Ok(Err(denial))) => {
                denials.warn(format_args!(
                    "turned the subscriber {theirs} away: {}; {REMEDIES}",
                    denial.for_target()
                ));
            }
            Ok(Ok(Ok(()))) if messages.receiver_count() < SUBSCRIBER_COUNT_MAX => {
                tokio::spawn(send_all(stream, messages.subscribe()));
            }
            _ => denials
                .warn(format_args!("turned the subscriber {theirs} away: no room is left for it")),
        }
    }
}

async fn send_all(mut stream: TcpStream, mut messages: Receiver<Message>) -> io::Result<()> {
    let mut greeting = [0; GREETING_LEN];
    greeting[..GREETING.len()].copy_from_slice(GREETING);
    stream.set_nodelay(true)?;
    stream.write_all(&greeting).await?;
    timeout(GREETING_TIMEOUT, stream.read_exact(&mut greeting)).await??;
    if (greeting[0], greeting[9]) != (GREETING[0], GREETING[9]) || greeting[10] < GREETING[10] {
        return Ok(());
    }
    stream.write_all(READY).await?;
    let (mut theirs, mut ours) = stream.split();
    let sending = pin!(async {
        loop {
            match messages.recv().await {
                Ok(message) => timeout(SEND_TIMEOUT, ours.write_all(&message)).await??,
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok(()),
            }
        }
    });
    // The topic is always empty, and a subscriber filters for itself, so only its end matters.
    let reading = pin!(async { copy(&mut theirs, &mut sink()).await.map(drop) });
    select(sending, reading).await.factor_first().0
}
