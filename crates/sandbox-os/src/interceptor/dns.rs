//! DNS, and the stand-in addresses that it gives out.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

/// In the range for benchmarks (RFC 2544), which no real server has.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Past this many names, the oldest gives up its address.
const NAME_LIMIT: usize = 8192;
const TTL_SECONDS: u32 = 5;

#[derive(Default)]
pub struct Names {
    by_slot: HashMap<usize, String>,
    slots: HashMap<String, usize>,
    given: usize,
}

impl Names {
    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let slot = self.slots.get(name).copied().unwrap_or_else(|| {
            let slot = self.given % NAME_LIMIT;
            self.given += 1;
            self.by_slot.insert(slot, name.into()).map(|oldest| self.slots.remove(&oldest));
            self.slots.insert(name.into(), slot);
            slot
        });
        (FIRST.to_bits() + slot as u32).into()
    }

    pub fn behind(&self, address: IpAddr) -> Option<String> {
        let IpAddr::V4(address) = address else { return None };
        self.by_slot.get(&(address.to_bits().checked_sub(FIRST.to_bits())? as usize)).cloned()
    }
}

pub struct Question {
    /// In lowercase.
    pub name: String,
    id: u16,
    asked: simple_dns::Question<'static>,
}

impl Question {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut packet =
            Packet::parse(bytes).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
        let asked = packet.questions.pop()?.into_owned();
        Some(Self { name: asked.qname.to_string().to_ascii_lowercase(), id: packet.id(), asked })
    }

    /// Names have IPv4 addresses, and no other records.
    pub fn local_answer(&self, hostname: Option<&String>) -> Option<Vec<u8>> {
        if self.asked.qtype != QTYPE::TYPE(TYPE::A) {
            return Some(self.reply(RCODE::NoError, None));
        }
        let is_loopback = self.name.rsplit('.').next() == Some("localhost") || hostname == Some(&self.name);
        is_loopback.then(|| self.answer(Some(Ipv4Addr::LOCALHOST)))
    }

    pub fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        self.reply(if address.is_some() { RCODE::NoError } else { RCODE::NameError }, address)
    }

    fn reply(&self, code: RCODE, address: Option<Ipv4Addr>) -> Vec<u8> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *reply.rcode_mut() = code;
        let record = |address: Ipv4Addr| {
            ResourceRecord::new(self.asked.qname.clone(), CLASS::IN, TTL_SECONDS, RData::A(address.into()))
        };
        reply.answers.extend(address.map(record));
        reply.questions.push(self.asked.clone());
        reply.build_bytes_vec_compressed().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_name_keeps_its_address_until_the_table_has_gone_round() {
        let mut names = Names::default();
        let first = names.address_of("first");
        (1..NAME_LIMIT).for_each(|number| assert_ne!(names.address_of(&number.to_string()), first));
        assert_eq!((names.address_of("first"), names.behind(first.into()).unwrap()), (first, "first".into()));
        assert_eq!(names.address_of("one more"), first);
        assert_ne!(names.address_of("first"), first);
        assert_eq!((names.slots.len(), names.behind([1, 1, 1, 1].into())), (NAME_LIMIT, None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_question_is_dropped_or_answered_under_its_id(damage in prop::collection::vec((0..44usize, any::<u8>()), 0..4), length in 0..60usize) {
            let mut bytes = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01\x03Www\x07example\0\0\x01\0\x01\0\0\x29\x10\0\0\0\0\0\0\x04\0\x0a\0\0".to_vec();
            damage.iter().for_each(|(at, byte)| bytes[*at] = *byte);
            bytes.truncate(length);
            let question = Question::parse(&bytes);
            prop_assert!(!damage.is_empty() || length < 44 || question.as_ref().is_some_and(|it| it.name == "www.example"));
            prop_assert!(question.is_none_or(|question| question.answer(Some(FIRST))[..2] == bytes[..2]));
        }
    }
}
