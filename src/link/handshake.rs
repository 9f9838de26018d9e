//! The first frames on a socket, which are sent and read one by one, blocking.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

use crate::wire::{Codec, Control, Envelope, Frame, HEADER_LEN, Hello, Incoming, Limits, frame_len};

/// The shared memory.
const MOST_DESCRIPTORS: usize = 1;
pub(super) const LONGEST_FRAME: usize = 1 << 20;

/// The descriptors travel with the frame's first byte.
pub(super) fn send(mut stream: &UnixStream, frame: &Frame, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let sent = retry_on_intr(|| sendmsg(stream, &[IoSlice::new(frame.as_bytes())], &mut control, SendFlags::empty()))?;
    stream.write_all(&frame.as_bytes()[sent..])
}

pub(super) struct Received {
    pub(super) control: Control,
    pub(super) codec: Codec,
    pub(super) descriptors: Vec<OwnedFd>,
}

/// The next envelope. An `error` envelope is an error, with its message.
pub(super) fn receive(mut stream: &UnixStream, timeout: Duration) -> io::Result<Received> {
    stream.set_read_timeout(Some(timeout).filter(|&timeout| timeout != Duration::MAX))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let (mut header, mut control) = ([0; HEADER_LEN], RecvAncillaryBuffer::new(&mut space));
    let first =
        retry_on_intr(|| recvmsg(stream, &mut [IoSliceMut::new(&mut header)], &mut control, RecvFlags::empty()));
    let first = first.map_err(|error| match error {
        rustix::io::Errno::AGAIN => io::Error::other(format!("it said nothing for {timeout:?}")),
        other => other.into(),
    })?;
    let rights = control
        .drain()
        .filter_map(|message| if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None });
    let descriptors: Vec<_> = rights.flatten().collect();
    descriptors.iter().try_for_each(|descriptor| fcntl_setfd(descriptor, FdFlags::CLOEXEC))?;
    stream.read_exact(&mut header[first.bytes..])?;

    let limits = Limits::default().with_bytes(LONGEST_FRAME);
    let mut bytes = header.to_vec();
    bytes.resize(frame_len(&header, limits).map_err(io::Error::other)?, 0);
    stream.read_exact(&mut bytes[HEADER_LEN..])?;
    stream.set_read_timeout(None)?;
    let frame = Frame::new(bytes);
    match frame.read(limits).map_err(|rejection| io::Error::other(rejection.error))? {
        Incoming::Control(control) => Ok(Received { control, codec: frame.codec(), descriptors }),
        Incoming::Envelope(Envelope::Error { failure, .. }, _) => Err(io::Error::other(failure.message)),
        Incoming::Envelope(..) => Err(io::Error::other("it spoke of a job during the handshake")),
    }
}

/// The other side's hello, and the codec to go on in.
pub(super) fn receive_hello(stream: &UnixStream, timeout: Duration) -> io::Result<(Hello, Codec, Vec<OwnedFd>)> {
    match receive(stream, timeout)? {
        Received { control: Control::Hello(hello), codec, descriptors } => {
            hello.agree(codec).map(|codec| (hello, codec, descriptors)).map_err(io::Error::other)
        }
        Received { control, .. } => Err(io::Error::other(format!("it sent {control:?} in place of a hello"))),
    }
}
