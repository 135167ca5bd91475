//! The keywords that decide what is logged or stored, and the logs' choice of protocols.

use super::buffers::check_field;
use super::draft::Draft;
use super::values::{Parsed, choice, integer, items, setting, unknown};
use crate::app::{Keepsake, ProtocolId};
use crate::config::{Eve, EveType};
use crate::detect::rule::{Check, Effect, End, Extent, Number, ProtocolSet, Reach, Store};
use crate::model::Direction;

const TAGGED_PACKETS: u32 = 256;

pub fn tag(draft: &mut Draft, value: &str) -> Parsed {
    let items: Vec<_> = items(value).collect();
    let is_host = choice(&[("session", false), ("host", true)], items.first().unwrap_or(&""))?;
    let extent = match items[1..] {
        [] => Extent::Packets(TAGGED_PACKETS),
        [count, metric] | [count, metric, _] => {
            let metrics = [
                ("packets", Extent::Packets as fn(_) -> _),
                ("bytes", Extent::Bytes),
                ("seconds", Extent::Seconds),
            ];
            choice(&metrics, metric)?(integer(count)?)
        }
        _ => return Err("it is written session or host, then optionally COUNT, METRIC and src or dst".into()),
    };
    let end = choice(&[("src", End::Source), ("dst", End::Destination)], items.get(3).unwrap_or(&"dst"))?;
    draft.effects.push(Effect::Tag(is_host.then_some(end), extent));
    Ok(())
}

pub fn config(draft: &mut Draft, value: &str) -> Parsed {
    let [("logging", "disable"), ("type", "tx"), ("scope", scope)] =
        items(value).map(setting).collect::<Vec<_>>()[..]
    else {
        return Err("only `logging disable, type tx, scope tx` or `scope flow` is supported".into());
    };
    draft.effects.push(Effect::Unlog(choice(&[("tx", Reach::Transaction), ("flow", Reach::Flow)], scope)?));
    Ok(())
}

pub fn filestore(draft: &mut Draft, value: &str) -> Parsed {
    let (request, response) = (Some(Direction::ToServer), Some(Direction::ToClient));
    let sides = [
        ("request", request),
        ("to_server", request),
        ("response", response),
        ("to_client", response),
        ("both", None),
    ];
    let reaches =
        [("file", Reach::File), ("tx", Reach::Transaction), ("ssn", Reach::Flow), ("flow", Reach::Flow)];
    let mut items = items(value).filter(|item| !item.is_empty());
    let side = choice(&sides, items.next().unwrap_or("both"))?;
    let reach = choice(&reaches, items.next().unwrap_or("file"))?;
    draft.stores_files = true;
    draft.effects.push(Effect::Store(Store { kind: Keepsake::File, side, reach }));
    Ok(())
}

pub fn tls_store(draft: &mut Draft, _: &str) -> Parsed {
    draft.effects.push(Effect::Store(Store { kind: Keepsake::Certificates, side: None, reach: Reach::File }));
    check_field(draft, "tls.cert_subject", Vec::new(), Check::Size(Number::between(0, u64::MAX)))
}

pub fn logged_protocols(eve: &Eve) -> Parsed<ProtocolSet> {
    let logged = || ProtocolId::all().filter(|id| id.get().is_parsed());
    eve.types.iter().try_fold(ProtocolSet::NONE, |chosen, kind| {
        let EveType::Protocol(name) = kind else { return Ok(chosen) };
        match logged().filter(|id| [id.get().name(), id.get().record_name()].contains(&&**name)).collect() {
            ProtocolSet::NONE => {
                let others = ["alert", "drop", "flow", "packet", "stored"];
                Err(unknown("type", name, logged().map(|id| id.get().name()).chain(others)))
            }
            named => Ok(chosen | named),
        }
    })
}
