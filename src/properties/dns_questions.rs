//! The stub resolver.

use std::net::{Ipv4Addr, SocketAddr};

use simple_dns::Packet;
use simple_dns::rdata::RData;

use super::{SEPARATOR, spell};
use crate::net::Names;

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
];
const HEADER: [u8; 12] = [0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
const END_OF_QUESTION_FOR_A: [u8; 5] = [0, 0, 1, 0, 1];

/// Any message gets no answer or a well-formed one, and an address in that stands for exactly the
/// name that was asked for. Returns whether there was such an address.
pub fn dns_questions(input: &[u8]) -> bool {
    let names = Names::default();
    let fields = input.split(|byte| *byte == SEPARATOR);
    let questions =
        fields.map(|name| [&HEADER[..], &spell(name, LABELS), &END_OF_QUESTION_FOR_A].concat());
    let mut is_telling = false;
    for message in questions.chain([input.to_vec()]) {
        let Some(answer) = names.answer(&message, &[]) else {
            continue;
        };
        assert_eq!(names.answer(&message, &[]).as_ref(), Some(&answer));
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
            assert_eq!(address.octets()[..2], [198, 18]);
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
