//! Sends requests to the kernel's networking, on a socket of a sandbox's namespace.

use std::io;
use std::os::fd::AsFd;

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::traits::{NetlinkRequest, Protocol};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

/// Requests that go to the kernel in one message.
#[derive(Default)]
pub struct Requests(Vec<u8>);

impl Requests {
    pub fn push(&mut self, request: &impl NetlinkRequest) {
        let Protocol::Raw { request_type, .. } = request.protocol() else {
            unreachable!("routes and nftables are not generic netlink");
        };
        let header = Nlmsghdr {
            len: (Nlmsghdr::len() + request.payload().len()) as u32,
            r#type: request_type,
            flags: request.flags() | libc::NLM_F_REQUEST as u16,
            ..Nlmsghdr::default()
        };
        self.0.extend(header.as_slice());
        self.0.extend(request.payload());
        // Otherwise the kernel would not find the next one, and would drop the batch in silence.
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }

    /// The kernel acts before `send` returns. It is asked for no receipt, so any answer is an
    /// error.
    pub fn send(&self, socket: impl AsFd) -> io::Result<()> {
        rustix::net::send(&socket, &self.0, SendFlags::empty())?;
        let mut outcome = Ok(());
        // An answer is a header, and then an errno with a minus sign.
        let mut answer = [0; Nlmsghdr::len() + size_of::<i32>()];
        loop {
            match rustix::net::recv(&socket, &mut answer, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return outcome,
                other => other?,
            };
            let [.., a, b, c, d] = answer;
            let errno = -i32::from_ne_bytes([a, b, c, d]);
            outcome = outcome.and(Err(io::Error::from_raw_os_error(errno)));
        }
    }
}
