//! ASN.1's basic encoding, as Kerberos, LDAP and SNMP use it: low tags and definite lengths.

use super::Reader;

pub(super) const INTEGER: u8 = 2;
pub(super) const OCTETS: u8 = 4;
pub(super) const SEQUENCE: u8 = 0x30;

impl<'a> Reader<'a> {
    /// A tag and the length of its content.
    pub fn ber_header(&mut self) -> Option<(u8, usize)> {
        match (self.u8()?, self.u8()?) {
            (tag, short @ 0..0x80) => Some((tag, short.into())),
            (tag, long) => Some((tag, self.number(usize::from(long & 0x7f))?.min(u32::MAX.into()) as usize)),
        }
    }

    pub fn element(&mut self) -> Option<(u8, Reader<'a>)> {
        let (tag, len) = self.ber_header()?;
        Some((tag, Reader(self.take(len)?)))
    }

    /// The next element's content, if it has this tag.
    pub fn tagged(&mut self, wanted: u8) -> Option<Reader<'a>> {
        self.element().filter(|element| element.0 == wanted).map(|element| element.1)
    }

    /// The next element's content, whatever its tag.
    pub fn content(&mut self) -> Option<Reader<'a>> {
        self.element().map(|element| element.1)
    }

    pub fn integer(&mut self) -> Option<u64> {
        self.content().and_then(|mut digits| digits.number(digits.0.len()))
    }

    pub fn elements(mut self) -> impl Iterator<Item = (u8, Reader<'a>)> {
        std::iter::from_fn(move || self.element())
    }

    /// What a sequence has under the explicit tag `[number]`.
    pub fn member(self, number: u8) -> Option<Reader<'a>> {
        self.elements().find(|element| element.0 == 0xa0 | number).map(|element| element.1)
    }
}
