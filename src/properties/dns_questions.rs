//! The stub resolver.

use std::net::{Ipv4Addr, SocketAddr};

use simple_dns::Packet;
use simple_dns::rdata::RData;

use super::{SEPARATOR, spell};
use crate::net::{Answer, Names};

/// Labels with their lengths, and pointers to elsewhere in the message.
const LABELS: &[&str] = &[
    "\x07example",
    "\x03com",
    "\x03COM",
    "\x01a",
    "\x03a.b",
    "\x02-a",
    "\x02a ",
    "\x011",
    "\x09localhost",
    "\x04arpa",
    "\x02é",
    "\x0c",
    "\0",
    "\x02_a\x04_tcp",
    "\x07example\x03com",
];
const HEADER: [u8; 12] = [0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
/// The types A, TXT and SRV.
const KINDS: [u8; 3] = [1, 16, 33];

/// Any message gets no answer or a well-formed one, and an address in that stands for exactly the
/// name that was asked for. Only a question about an allowed name leaves. Returns whether there was
/// such an address.
pub fn dns_questions(input: &[u8]) -> bool {
    let names = Names::default();
    let fields = input.split(|byte| *byte == SEPARATOR);
    let question = |(name, kind)| [&HEADER[..], &spell(name, LABELS), &[0, 0, kind, 0, 1]].concat();
    let questions = fields.zip(KINDS).map(question);
    let rules = ["example.com".parse().unwrap()];
    let mut is_telling = false;
    for message in questions.chain([input.to_vec()]) {
        let answer = match names.answer(&message, &rules) {
            Some(Answer::Known(answer)) => answer,
            Some(Answer::Wanted(inquiry)) => {
                let service = inquiry.name.strip_suffix("example.com").unwrap();
                let is_service = service.ends_with("._tcp.") || service.ends_with("._udp.");
                assert!(
                    service.is_empty() || (is_service && service.len() <= 22),
                    "{service}"
                );
                // The bytes also stand for what a resolver says.
                let answer = inquiry.answer(Packet::parse(input).ok());
                assert!(answer.is_none_or(|answer| answer[..2] == message[..2]));
                continue;
            }
            None => continue,
        };
        assert!(matches!(names.answer(&message, &rules), Some(Answer::Known(it)) if it == answer));
        assert_eq!(answer[..2], message[..2]);
        assert!(answer.len() <= 512);
        let answer = Packet::parse(&answer).unwrap();
        for record in &answer.answers {
            let RData::A(address) = &record.rdata else {
                panic!("{record:?}")
            };
            let address = Ipv4Addr::from_bits(address.address);
            if address == Ipv4Addr::LOCALHOST {
                continue;
            }
            assert_eq!(address.octets()[..2], [28, 198]);
            let meant = names
                .target_of(SocketAddr::from((address, 1)))
                .host
                .to_string();
            let asked = answer.questions[0]
                .qname
                .as_bytes()
                .map(<[u8]>::to_ascii_lowercase);
            assert!(asked.eq(meant.split('.').map(str::as_bytes)), "{meant}");
            is_telling = true;
        }
    }
    is_telling
}
