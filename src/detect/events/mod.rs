//! Notices what is odd about packets and connections, for `decode-event` and `stream-event`.
//!
//! None of it runs unless a loaded rule asks for an event of its kind.

mod connection;
mod headers;
mod links;

use std::sync::LazyLock;

use ahash::AHashMap;
pub use connection::Connection;
pub use headers::survey_ip;
pub use links::survey_frame;

use crate::app::DETECTION_EVENTS;

/// Each layer, and its events.
const HEADER_EVENTS: [(&str, &str); 23] = [
    (WHOLE_PACKET, "too_many_layers"),
    ("sll", "pkt_too_small"),
    ("chdlc", "pkt_too_small"),
    ("ltnull", "pkt_too_small unsupported_type"),
    ("ipraw", "invalid_ip_version"),
    ("ethernet", "pkt_too_small unknown_ethertype"),
    ("vlan", "header_too_small unknown_type too_many_layers"),
    ("vntag", "header_too_small unknown_type"),
    ("etag", "header_too_small unknown_type"),
    ("ieee8021ah", "header_too_small"),
    ("dce", "pkt_too_small"),
    ("pppoe", "pkt_too_small wrong_code malformed_tags"),
    ("ppp", "pkt_too_small vju_pkt_too_small ip4_pkt_too_small ip6_pkt_too_small wrong_type unsup_proto"),
    (
        "mpls",
        "header_too_small pkt_too_small bad_label_router_alert bad_label_implicit_null bad_label_reserved \
         unknown_payload_type",
    ),
    (
        "gre",
        "pkt_too_small wrong_version version0_recur version0_flags version0_hdr_too_big version1_chksum \
         version1_route version1_ssr version1_recur version1_flags version1_no_key version1_wrong_protocol \
         version1_hdr_too_big version0_malformed_sre_hdr version1_malformed_sre_hdr",
    ),
    ("erspan", "header_too_small unsupported_version too_many_vlan_layers"),
    (
        "ipv4",
        "pkt_too_small hlen_too_small iplen_smaller_than_hlen trunc_pkt wrong_ip_version icmpv6 opt_invalid \
         opt_invalid_len opt_malformed opt_pad_required opt_eol_required opt_duplicate opt_unknown \
         frag_pkt_too_large frag_overlap",
    ),
    (
        "ipv6",
        "pkt_too_small trunc_pkt wrong_ip_version icmpv4 trunc_exthdr exthdr_dupl_fh exthdr_useless_fh \
         exthdr_dupl_rh exthdr_dupl_hh exthdr_dupl_dh exthdr_dupl_ah exthdr_invalid_optlen \
         exthdr_ah_res_not_null hopopts_unknown_opt hopopts_only_padding dstopts_unknown_opt \
         dstopts_only_padding rh_type_0 zero_len_padn fh_non_zero_reserved_field data_after_none_header \
         unknown_next_header frag_pkt_too_large frag_overlap frag_invalid_length ipv4_in_ipv6_too_small \
         ipv4_in_ipv6_wrong_version ipv6_in_ipv6_too_small ipv6_in_ipv6_wrong_version",
    ),
    ("icmpv4", "pkt_too_small unknown_type unknown_code ipv4_trunc_pkt ipv4_unknown_ver"),
    (
        "icmpv6",
        "pkt_too_small unknown_type unknown_code ipv6_trunc_pkt ipv6_unknown_version \
         mld_message_with_invalid_hl unassigned_type experimentation_type",
    ),
    ("tcp", "pkt_too_small hlen_too_small invalid_optlen opt_invalid_len opt_duplicate"),
    ("udp", "pkt_too_small hlen_too_small len_invalid"),
    ("sctp", "pkt_too_small"),
];

const STREAM_EVENTS: &str = "3whs_ack_in_wrong_dir 3whs_right_seq_wrong_ack_evasion 3whs_wrong_seq_wrong_ack \
    3whs_synack_in_wrong_direction 3whs_synack_resend_with_different_ack 3whs_synack_resend_with_diff_seq \
    3whs_synack_toserver_on_syn_recv 3whs_synack_with_wrong_ack 3whs_synack_flood 3whs_synack_tfo_data_ignored \
    3whs_syn_flood 3whs_syn_resend_diff_seq_on_syn_recv 3whs_syn_toclient_on_syn_recv 3whs_ack_data_inject \
    4whs_wrong_seq 4whs_invalid_ack closing_ack_wrong_seq closing_invalid_ack \
    4whs_synack_with_wrong_ack 4whs_synack_with_wrong_syn est_synack_resend \
    est_synack_resend_with_different_ack est_synack_resend_with_diff_seq est_synack_toserver est_syn_resend \
    est_syn_resend_diff_seq est_syn_toclient est_packet_out_of_window est_invalid_ack est_pkt_before_last_ack \
    closewait_ack_out_of_window closewait_fin_out_of_window closewait_invalid_ack \
    closewait_pkt_before_last_ack fin_invalid_ack fin_out_of_window fin_syn fin_but_no_session \
    fin1_ack_wrong_seq fin1_fin_wrong_seq fin1_invalid_ack fin2_ack_wrong_seq fin2_fin_wrong_seq \
    fin2_invalid_ack lastack_ack_wrong_seq lastack_invalid_ack timewait_ack_wrong_seq timewait_invalid_ack \
    rst_but_no_session rst_invalid_ack rst_with_data suspected_rst_inject shutdown_syn_resend pkt_invalid_ack \
    pkt_broken_ack pkt_invalid_timestamp pkt_bad_window_update pkt_retransmission pkt_spurious_retransmission \
    reassembly_seq_gap reassembly_overlap_different_data reassembly_segment_before_base_seq \
    reassembly_depth_reached reassembly_urgent_oob_limit_reached";

/// Events that Suricata's own rule files name and whose condition cannot arise here, each with the reason.
pub const IMPOSSIBLE: [(&str, &str); 4] = [
    (
        "afpacket.trunc_pkt",
        "No packet is read through AF_PACKET; one cut short in a capture is `ipv4.trunc_pkt` or `ipv6.trunc_pkt`",
    ),
    ("ipv6.exthdr_dupl_eh", "What follows an ESP header is encrypted, so no second one can show"),
    ("wrong_thread", "Every packet is handed to the worker that owns its flow"),
    (
        "3whs_async_wrong_seq",
        "It belongs to `stream.async-oneside`, which is off in Suricata's stock configuration and absent here",
    ),
];

/// The layers of the events that no header has.
pub const WHOLE_PACKET: &str = "decoder";
pub const STREAM: &str = "stream";
pub const DETECTION: &str = "detection";

type Name = (&'static str, &'static str);

static NUMBERS: LazyLock<AHashMap<Name, u8>> = LazyLock::new(|| names().zip(0..=u8::MAX).collect());

/// Every event's layer and name.
pub fn names() -> impl Iterator<Item = Name> {
    let listed = HEADER_EVENTS.into_iter().chain([(STREAM, STREAM_EVENTS)]);
    let listed = listed.flat_map(|(layer, names)| names.split_whitespace().map(move |name| (layer, name)));
    listed.chain(DETECTION_EVENTS.map(|name| (DETECTION, name)))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events([u64; 4]);

impl Events {
    pub fn named(layer: &str, name: &str) -> Option<Self> {
        let mut events = Self::default();
        events.raise(layer, names().find(|known| *known == (layer, name))?.1);
        Some(events)
    }

    pub fn of_layers(wanted: impl Fn(&str) -> bool) -> Self {
        let mut events = Self::default();
        names().filter(|(layer, _)| wanted(layer)).for_each(|(layer, name)| events.raise(layer, name));
        events
    }

    #[cold]
    pub fn raise(&mut self, layer: &str, name: &str) {
        let numbers: &AHashMap<(&str, &str), u8> = &NUMBERS;
        let number = numbers.get(&(layer, name));
        debug_assert!(number.is_some(), "{layer}.{name} is not listed");
        number.into_iter().for_each(|&number| self.0[usize::from(number / 64)] |= 1 << (number % 64));
    }

    /// Gives the condition back.
    #[inline]
    pub fn raise_if(&mut self, condition: bool, layer: &str, name: &str) -> bool {
        if condition {
            self.raise(layer, name);
        }
        condition
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 == [0; 4]
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).any(|(own, other)| own & other != 0)
    }
}
