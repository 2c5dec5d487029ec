//! Blanks out the secrets that a server repeats in its reply.
//!
//! Each byte becomes a `*`. With the length unchanged, `Content-Length` and WebSocket frames hold.
//! Compression would hide a secret, so none is asked for, and a reply that has it does not pass.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cordon_policy::config::Target;
use http::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame};
use memchr::memmem;

use crate::api::{Denial, DenialKind};
use crate::net::forward::{Body, Reply, plain};
use crate::net::rules::gate::Gate;

/// A stream that ends in fewer bytes of a secret is not held up. Otherwise any message could be,
/// by chance, and its sender might be waiting for an answer.
const SHORTEST_HELD: usize = 4;

/// gRPC and Connect compress each message, by headers of their own: what is accepted, and what is used.
const MESSAGE_ENCODINGS: [(&str, &str); 2] = [
    ("grpc-accept-encoding", "grpc-encoding"),
    ("connect-accept-encoding", "connect-content-encoding"),
];

/// For one stream.
#[derive(Clone)]
pub struct Mask {
    /// None is empty.
    secrets: Vec<Vec<u8>>,
    /// The end of the stream so far, if it could be the start of a secret.
    tail: Vec<u8>,
    /// How much of `tail` has been passed on.
    passed: usize,
}

/// Marks a reply of cordon's own, with the status of the one whose place it takes.
#[derive(Clone, Copy)]
pub struct Withheld(pub StatusCode);

struct MaskedBody {
    inner: Body,
    mask: Mask,
    /// What is left to do when `inner` has no more data.
    ending: Option<Option<Frame<Bytes>>>,
}

impl Mask {
    pub fn new(secrets: impl IntoIterator<Item: Into<Vec<u8>>>) -> Self {
        let secrets = secrets.into_iter().map(Into::into);
        Self {
            secrets: secrets.filter(|secret| !secret.is_empty()).collect(),
            tail: Vec::new(),
            passed: 0,
        }
    }

    /// Returns what can be passed on now.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut window = [&self.tail, bytes].concat();
        self.blank_out(&mut window);
        let begun = |secret: &Vec<u8>| {
            (1..secret.len())
                .rev()
                .find(|length| window.ends_with(&secret[..*length]))
        };
        let tail = window.len() - self.secrets.iter().filter_map(begun).max().unwrap_or(0);
        let end = if window.len() - tail < SHORTEST_HELD {
            window.len()
        } else {
            tail.max(self.passed)
        };
        self.tail = window[tail..].to_vec();
        window.truncate(end);
        window.drain(..std::mem::replace(&mut self.passed, end - tail));
        window
    }

    /// Returns what was held back.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.tail).split_off(std::mem::take(&mut self.passed))
    }

    /// Asks for a reply that can be masked.
    pub fn prepare(request: &mut HeaderMap) {
        request.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        request.remove(SEC_WEBSOCKET_EXTENSIONS);
        for (accepted, _) in MESSAGE_ENCODINGS {
            request.remove(accepted);
        }
    }

    /// What the run gets of a reply from `target`.
    pub fn reply(self, reply: Reply, target: &Target, gate: &Gate) -> Reply {
        if is_compressed(&reply) {
            let hint = format!(
                "the reply of {target} is withheld: it is compressed, though cordon asked for no \
                 compression, so it can't be searched for the secret that was sent there"
            );
            gate.note_refusal(Denial::new(DenialKind::Credential, target, &hint));
            // A refusal stays one, so that a login is still renewed.
            let status = Some(reply.status()).filter(|status| status.as_u16() >= 400);
            let mut own = plain(status.unwrap_or(StatusCode::BAD_GATEWAY), hint);
            own.extensions_mut().insert(Withheld(reply.status()));
            return own;
        }
        let (mut head, inner) = reply.into_parts();
        self.headers(&mut head.headers);
        head.extensions.remove::<hyper::ext::ReasonPhrase>();
        let body = MaskedBody {
            inner,
            mask: self,
            ending: None,
        };
        Response::from_parts(head, body.boxed_unsync())
    }

    fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.blank_out(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
    }

    fn blank_out(&self, bytes: &mut [u8]) {
        // All are found first, since one secret can lie within another.
        let find =
            |secret| memmem::find_iter(bytes, secret).map(|start| start..start + Vec::len(secret));
        let found: Vec<_> = self.secrets.iter().flat_map(find).collect();
        found.into_iter().for_each(|range| bytes[range].fill(b'*'));
    }
}

fn is_compressed(reply: &Reply) -> bool {
    let has_other_than = |header: &str, plain: &[&str]| {
        let values = reply.headers().get_all(header).iter();
        let mut codings = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
        codings.any(|coding| {
            let is_it = |plain: &&str| coding.trim_ascii().eq_ignore_ascii_case(plain.as_bytes());
            !plain.iter().any(is_it)
        })
    };
    let is_coded = has_other_than(CONTENT_ENCODING.as_str(), &["", "identity"])
        || MESSAGE_ENCODINGS
            .iter()
            .any(|(_, used)| has_other_than(used, &["", "identity"]))
        || has_other_than(TRANSFER_ENCODING.as_str(), &["", "identity", "chunked"]);
    (is_coded && !reply.body().is_end_stream())
        || has_other_than(SEC_WEBSOCKET_EXTENSIONS.as_str(), &[""])
}

impl hyper::body::Body for MaskedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(trailers) = &mut self.ending {
            return Poll::Ready(trailers.take().map(Ok));
        }
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(context)).transpose()?;
        let bytes = match frame.as_ref().and_then(Frame::data_ref) {
            Some(data) => self.mask.push(data),
            None => {
                let mut trailers = frame.and_then(|frame| frame.into_trailers().ok());
                trailers
                    .iter_mut()
                    .for_each(|trailers| self.mask.headers(trailers));
                self.ending = Some(trailers.map(Frame::trailers));
                self.mask.finish()
            }
        };
        Poll::Ready(Some(Ok(Frame::data(bytes.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
            && self.mask.tail.len() == self.mask.passed
            && !matches!(self.ending, Some(Some(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(pieces: &[&[u8]]) -> String {
        let mut mask = Mask::new(["sesame-open", "", "open"]);
        let passed: Vec<_> = pieces.iter().flat_map(|piece| mask.push(piece)).collect();
        String::from_utf8([passed, mask.finish()].concat()).unwrap()
    }

    #[test]
    fn wherever_a_stream_is_cut_no_more_than_three_bytes_of_a_secret_pass() {
        let text = b"sesesame-open, and sesame";
        for second in 0..=text.len() {
            for first in 0..=second {
                let output = masked(&[&text[..first], &text[first..second], &text[second..]]);
                assert_eq!((&output[..2], &output[5..]), ("se", "********, and sesame"));
            }
        }
        assert_eq!(masked(&[text]), "se***********, and sesame");
    }

    #[test]
    fn a_message_that_ends_like_the_start_of_a_secret_is_not_held_up() {
        let mut mask = Mask::new(["sesame-open"]);
        assert_eq!(mask.push(b"roses"), b"roses");
        assert_eq!(mask.push(b"am"), b"");
        assert_eq!(mask.push(b"!"), b"am!");
    }
}
