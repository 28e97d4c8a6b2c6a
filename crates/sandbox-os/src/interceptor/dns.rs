//! The guest's name server. It gives each name a placeholder IP address, from which the interceptor later
//! recovers the name that a connection is for.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

/// The first placeholder address. It is in the range for benchmarks (RFC 2544), which no real server has.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Past this many names, the address of the oldest name is reused.
const NAME_LIMIT: usize = 8192;
const TTL_SECONDS: u32 = 5;

/// Maps names to placeholder addresses and back. A slot is an offset from [`FIRST_ADDRESS`].
#[derive(Default)]
pub struct NameTable {
    name_by_slot: HashMap<usize, String>,
    slot_by_name: HashMap<String, usize>,
    /// How many slots were ever assigned, counting reuse.
    assigned: usize,
}

impl NameTable {
    /// Assigns an address if the name has none yet.
    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let slot = match self.slot_by_name.get(name) {
            Some(slot) => *slot,
            None => self.assign_slot(name),
        };
        (FIRST_ADDRESS.to_bits() + slot as u32).into()
    }

    fn assign_slot(&mut self, name: &str) -> usize {
        let slot = self.assigned % NAME_LIMIT;
        self.assigned += 1;
        if let Some(evicted) = self.name_by_slot.insert(slot, name.into()) {
            self.slot_by_name.remove(&evicted);
        }
        self.slot_by_name.insert(name.into(), slot);
        slot
    }

    pub fn name_at(&self, address: IpAddr) -> Option<String> {
        let IpAddr::V4(address) = address else { return None };
        let slot = address.to_bits().checked_sub(FIRST_ADDRESS.to_bits())?;
        self.name_by_slot.get(&(slot as usize)).cloned()
    }
}

pub struct Question {
    /// In lowercase.
    pub name: String,
    id: u16,
    query: simple_dns::Question<'static>,
}

impl Question {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut packet =
            Packet::parse(bytes).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
        let query = packet.questions.pop()?.into_owned();
        Some(Self { name: query.qname.to_string().to_ascii_lowercase(), id: packet.id(), query })
    }

    /// The reply to a question that needs no lookup by the worker: one for a loopback name, or for any record
    /// type but `A`. Names have only IPv4 addresses here.
    pub fn local_answer(&self, hostname: Option<&String>) -> Option<Vec<u8>> {
        if self.query.qtype != QTYPE::TYPE(TYPE::A) {
            return Some(self.reply(RCODE::NoError, None));
        }
        let is_loopback = self.name.rsplit('.').next() == Some("localhost") || hostname == Some(&self.name);
        is_loopback.then(|| self.answer(Some(Ipv4Addr::LOCALHOST)))
    }

    /// The reply packet. Without an address, it says that the name does not exist.
    pub fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let code = if address.is_some() { RCODE::NoError } else { RCODE::NameError };
        self.reply(code, address)
    }

    fn reply(&self, code: RCODE, address: Option<Ipv4Addr>) -> Vec<u8> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *reply.rcode_mut() = code;
        let record = |address: Ipv4Addr| {
            ResourceRecord::new(self.query.qname.clone(), CLASS::IN, TTL_SECONDS, RData::A(address.into()))
        };
        reply.answers.extend(address.map(record));
        reply.questions.push(self.query.clone());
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
        let mut names = NameTable::default();
        let first = names.address_of("first");
        (1..NAME_LIMIT).for_each(|number| assert_ne!(names.address_of(&number.to_string()), first));
        assert_eq!(
            (names.address_of("first"), names.name_at(first.into()).unwrap()),
            (first, "first".into())
        );
        assert_eq!(names.address_of("one more"), first);
        assert_ne!(names.address_of("first"), first);
        assert_eq!((names.slot_by_name.len(), names.name_at([1, 1, 1, 1].into())), (NAME_LIMIT, None));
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
            prop_assert!(question.is_none_or(|question| question.answer(Some(FIRST_ADDRESS))[..2] == bytes[..2]));
        }
    }
}
