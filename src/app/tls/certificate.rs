//! The certificate message.

use std::cell::RefCell;

use sha1::{Digest, Sha1};
use x509_parser::error::X509Error;
use x509_parser::nom::{self, Parser as _};
use x509_parser::prelude::{GeneralName, X509Certificate, X509CertificateParser, X509Name};

use super::*;
use crate::app::record::push_hex;
use crate::model::json::Members;
use crate::model::memo::Memo;

/// The most certificates of a chain that rules see.
const MAX_CHAIN: usize = 64;
/// The longest certificate whose description is kept.
const MAX_REMEMBERED: usize = 8 << 10;
/// The fields that need the sender's own certificate decoded.
const DECODED: [FieldId; 7] = [EVENT, SUBJECT, ISSUER, SERIAL, ALTERNATIVE_NAME, NOT_BEFORE, VALIDITY];

pub fn read_chain(body: &[u8], side: &mut Side) {
    let mut list = Reader::at(body, 3);
    let mut count = 0;
    while !list.is_empty() {
        let Some(der) = list.counted(3) else {
            side.raise("invalid_certificate");
            break;
        };
        if count == MAX_CHAIN {
            side.omit(&[CHAIN]);
            break;
        }
        if count == 0 {
            side.keep(LEAF, der);
            read_leaf(der, side);
        }
        side.put(CHAIN, der);
        count += 1;
    }
    if count > 0 {
        side.put_number(CHAIN_LENGTH, count as u64);
    }
}

fn read_leaf(der: &[u8], side: &mut Side) {
    side.build(FINGERPRINT, |out| push_hex(out, &Sha1::digest(der), ":"));
    if !side.wants_any(&DECODED) && !side.wants(NOT_AFTER) {
        return;
    }
    let mut parser = X509CertificateParser::new().with_deep_parse_extensions(side.wants(ALTERNATIVE_NAME));
    let certificate = match parser.parse(der) {
        Ok((_, certificate)) => certificate,
        Err(nom::Err::Error(error) | nom::Err::Failure(error)) => return side.raise(event_for(&error)),
        Err(nom::Err::Incomplete(_)) => return side.raise("certificate_invalid_length"),
    };
    side.build(SUBJECT, |out| out.extend(certificate.subject().to_string().bytes()));
    side.build(ISSUER, |out| out.extend(certificate.issuer().to_string().bytes()));
    side.build(SERIAL, |out| {
        let start = out.len();
        push_hex(out, certificate.raw_serial(), ":");
        out[start..].make_ascii_uppercase();
    });
    let validity = certificate.validity();
    let [from, until] = [validity.not_before, validity.not_after].map(|time| time.timestamp());
    side.raise_if(until < from, "certificate_invalid_validity");
    if side.wants(EVENT) {
        side.raise_if(is_cut_short(certificate.subject()), "certificate_invalid_subject");
        side.raise_if(is_cut_short(certificate.issuer()), "certificate_invalid_issuer");
    }
    side.put_number(NOT_BEFORE, from as u64);
    side.put_number(NOT_AFTER, until as u64);
    side.build(VALIDITY, |out| out.extend([from, until].into_iter().flat_map(i64::to_be_bytes)));
    if side.wants(ALTERNATIVE_NAME) {
        alternative_names(&certificate, side);
    }
}

/// A zero byte makes a name read differently to programs in C.
fn is_cut_short(name: &X509Name) -> bool {
    name.iter_attributes().any(|part| part.as_str().is_ok_and(|text| text.contains('\0')))
}

fn alternative_names(certificate: &X509Certificate, side: &mut Side) {
    let Ok(Some(extension)) = certificate.subject_alternative_name() else { return };
    for name in &extension.value.general_names {
        match *name {
            GeneralName::DNSName(text) | GeneralName::URI(text) | GeneralName::RFC822Name(text) => {
                side.put(ALTERNATIVE_NAME, text.as_bytes());
            }
            GeneralName::IPAddress(bytes) => {
                let v6 = Reader(bytes).array::<16>().map(std::net::IpAddr::from);
                if let Some(address) = v6.or_else(|| Reader(bytes).array::<4>().map(Into::into)) {
                    side.put(ALTERNATIVE_NAME, address.to_string().as_bytes());
                }
            }
            _ => {}
        }
    }
}

fn event_for(error: &X509Error) -> &'static str {
    match error {
        X509Error::InvalidVersion => "certificate_invalid_version",
        X509Error::InvalidSerial => "certificate_invalid_serial",
        X509Error::InvalidAlgorithmIdentifier => "certificate_invalid_algorithmidentifier",
        X509Error::InvalidX509Name => "certificate_invalid_x509name",
        X509Error::InvalidDate => "certificate_invalid_date",
        X509Error::InvalidExtensions => "certificate_invalid_extensions",
        X509Error::Der(_) => "certificate_invalid_der",
        _ => "invalid_certificate",
    }
}

/// A server shows the same certificate to each client, and decoding it costs more than the rest of the record.
pub fn describe(der: &[u8], record: &mut Record) {
    thread_local!(static DESCRIBED: RefCell<Memo<Vec<u8>, Members>> = RefCell::default());
    // It ends in its signature, which is as good as a hash.
    let Some(end) = der.last_chunk().filter(|_| der.len() <= MAX_REMEMBERED) else {
        return describe_afresh(der, record);
    };
    DESCRIBED.with_borrow_mut(|described| {
        let afresh = || Record::of(|record| describe_afresh(der, record)).own;
        record.own.append(described.get(u16::from_be_bytes(*end).into(), der, afresh));
    });
}

fn describe_afresh(der: &[u8], record: &mut Record) {
    let mut side = Side::default();
    side.begin(Some(!(1 << ALTERNATIVE_NAME | 1 << EVENT)));
    read_leaf(der, &mut side);
    record.texts(
        &side,
        &[("subject", SUBJECT), ("issuerdn", ISSUER), ("serial", SERIAL), ("fingerprint", FINGERPRINT)],
    );
    for (key, field) in [("notbefore", NOT_BEFORE), ("notafter", NOT_AFTER)] {
        let time = side.number(field).and_then(|seconds| jiff::Timestamp::from_second(seconds as i64).ok());
        record.set(key, time.map(|time| time.strftime("%Y-%m-%dT%H:%M:%S").to_string()));
    }
}
