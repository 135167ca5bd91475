//! What rules ask of the logs: tagged packets, transactions left out, and things stored.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{Inspector, Session, Trial};
use crate::detect::eval::{Stored, Wishes, note};
use crate::detect::rule::{Effect, End, Reach, Store, Track};
use crate::detect::shared::{Hosts, Overrun};
use crate::detect::{FlowVerdict, Judgement, Subject};
use crate::model::{AlertSource, Event, Happening};

const ETHERNET: u8 = 1;

impl Trial<'_> {
    fn wishes(&mut self) -> Option<&mut Wishes> {
        self.scene.remember().map(|memory| &mut **memory.wishes.get_or_insert_default())
    }

    /// Notes an effect of a rule that has matched, if it concerns a log that is on.
    pub(super) fn wish(&mut self, effect: &Effect) -> Option<()> {
        let (extras, packet, transaction) = (&self.rules.extras, self.scene.packet, self.scene.transaction);
        match *effect {
            Effect::Tag(None, extent) if extras.logs_tagged => {
                let tag = &mut self.wishes()?.tag;
                *tag = tag.extended(extent, packet.time);
            }
            Effect::Tag(Some(end), extent) if extras.logs_tagged => {
                let track = if end == End::Source { Track::Source } else { Track::Destination };
                let host = Hosts::tracked(track, packet.tuple());
                let stored = self.rules.shared.tags.update(host, packet.time, |tag| {
                    tag.unwrap_or_default().extended(extent, packet.time).kept(packet.time)
                });
                stored.unwrap_or_else(|_| self.rules.shared.count(Overrun::Tags, 1));
            }
            Effect::Unlog(reach) => match transaction.filter(|_| reach == Reach::Transaction) {
                Some(id) => note(&mut self.wishes()?.unlogged, id),
                None => self.wishes()?.is_unlogged = true,
            },
            Effect::Store(Store { kind, side, reach }) if extras.stores => {
                let transaction = transaction.filter(|_| reach != Reach::Flow);
                let whole = Stored { kind, transaction, side, file: None };
                let files = self.matched_files.clone();
                let stores = &mut self.wishes()?.stores;
                if reach != Reach::File {
                    note(stores, whole);
                } else if files.is_empty() {
                    note(stores, Stored { side: Some(packet.direction), ..whole });
                } else {
                    files.into_iter().for_each(|file| {
                        note(stores, Stored { side: Some(packet.direction), file: Some(file), ..whole })
                    });
                }
            }
            _ => {}
        }
        Some(())
    }
}

impl Inspector {
    /// Logs the packet if a tag covers it, and keeps its flow in inspection for as long as one may.
    #[cold]
    pub(super) fn log_tagged(&mut self, subject: &Subject, session: &mut Session, judgement: &mut Judgement) {
        let (len, now, tuple) = (subject.frame.len(), subject.time, subject.headers.tuple);
        let wishes = session.0.as_mut().and_then(|state| state.memory.as_mut()?.wishes.as_mut());
        let (mut covered, lasts) =
            wishes.map_or((false, false), |wishes| (wishes.tag.covers(len, now), wishes.tag.is_live(now)));
        for track in [Track::Source, Track::Destination].into_iter().filter(|_| self.rules.tags_hosts) {
            // It only changes an entry that is there, so there is room.
            _ = self.rules.shared.tags.update(Hosts::tracked(track, &tuple), now, |tag| {
                let mut tag = tag?;
                covered |= tag.covers(len, now);
                tag.kept(now)
            });
        }
        if judgement.flow == FlowVerdict::Exhausted && (lasts || self.rules.tags_hosts) {
            judgement.flow = FlowVerdict::Inspect;
        }
        if covered {
            let fields = [
                ("packet", json!(BASE64_STANDARD.encode(&subject.frame))),
                ("packet_info", json!({"linktype": ETHERNET})),
            ];
            self.records.push(Event {
                time: now,
                tuple,
                vlans: subject.headers.vlans,
                flow: subject.flow.map(|flow| flow.summary),
                source: AlertSource::default(),
                what: Happening::Described("packet", fields.into_iter().collect()),
            });
        }
    }
}
