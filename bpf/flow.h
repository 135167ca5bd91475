/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The maps, and how a packet finds and updates its flow in them. */
#pragma once

#include "maps.h"
#include "packet.h"

#define SHARED_ARRAY(name, value_type, entries)         \
	struct {                                        \
		__uint(type, BPF_MAP_TYPE_ARRAY);       \
		__uint(map_flags, BPF_F_MMAPABLE);      \
		__uint(key_size, sizeof(__u32));        \
		__uint(value_size, sizeof(value_type)); \
		__uint(max_entries, entries);           \
	} name SEC(".maps")

SHARED_ARRAY(settings, struct settings, 1);
SHARED_ARRAY(egress_notes, struct egress_note, EGRESS_NOTES);
SHARED_ARRAY(merged_notes, struct merged_note, MERGED_NOTES);
SHARED_ARRAY(detained, struct detained, 1);
/* The loader gives these two their real sizes. */
SHARED_ARRAY(records, struct flow_record, 1);
SHARED_ARRAY(buckets, struct flow_bucket, 1);

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__type(key, __u32);
	__type(value, struct action_count);
	__uint(max_entries, ACTION_COUNT);
} action_counts SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct local_address);
	__type(value, __u8);
	__uint(max_entries, 1 << 17);
} local_addresses SEC(".maps");

/* By port and queue. The helper comes after the last port. */
struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__type(key, __u32);
	__type(value, __u32);
	__uint(max_entries, (MAX_PORTS + 1) * MAX_QUEUES);
} sockets SEC(".maps");

/* A flow as one packet sees it. */
struct flow {
	struct flow_record *record;
	struct flow_side *own;
	struct flow_side *other;
	__u32 ticket;
	bool to_client;
};

static __always_inline void *array_item(void *array, __u32 index)
{
	return bpf_map_lookup_elem(array, &index);
}

static __always_inline const struct port *port_at(const struct settings *shared, __u32 place)
{
	return &shared->ports[(place - 1) % MAX_PORTS];
}

static __always_inline void count(__u32 action, __u32 packets, __u32 bytes)
{
	struct action_count *total = array_item(&action_counts, action);

	if (total) {
		total->packets += packets;
		total->bytes += bytes;
	}
}

static __always_inline bool is_local(const __u64 *address, bool ipv6)
{
	__u64 key[3] = { address[0], address[1], ipv6 ? LOCAL_IPV6 : LOCAL_IPV4 };

	return bpf_map_lookup_elem(&local_addresses, key);
}

/* Finds the zone of a parsed frame, as `Network::zone` does. `mac` is the address of the host's end of it. */
static __always_inline void find_zone(const struct settings *shared, __u32 place, __u64 mac, struct packet *packet)
{
	const struct port *port = port_at(shared, place);
	__u32 outer = packet->vlans.each[0], inner = packet->vlans.each[1], segment = port->segment;
	__u64 key[3] = { mac, 0, LOCAL_MAC + place - 1 };

	packet->ours = mac && mac == port->mac;
	if (!packet->ours && port->flags & PORT_MORE_MACS)
		packet->ours = bpf_map_lookup_elem(&local_addresses, key);
	if (packet->ours || !segment)
		return;
	if (port->pvid && outer - 1 >= TAG_ID) {
		inner = outer;
		outer = port->pvid;
	}
	packet->tuple.zone = segment | (outer & TAG_ID) | (inner & TAG_ID) << 12;
}

/* The hash must equal `TupleHasher::hash` in src/flow/hash.rs, which explains it. */
static __always_inline __u64 hash_end(const shared_u64 *keys, const __u64 *address, __u16 port, bool ipv6)
{
	__u64 sum = keys[0] * (__u32)address[0] + keys[4] * port + keys[5];

	if (ipv6)
		sum += keys[1] * (address[0] >> 32) + keys[2] * (__u32)address[1] + keys[3] * (address[1] >> 32);
	return (sum ^ (sum >> 32)) * keys[6];
}

static __always_inline __u64 hash_tuple(const struct settings *shared, const struct tuple *tuple)
{
	const shared_u64 *keys = shared->hash_keys;
	__u64 sum = hash_end(keys, tuple->src, tuple->src_port, tuple->ipv6) +
		    hash_end(keys, tuple->dst, tuple->dst_port, tuple->ipv6) +
		    (tuple->protocol | (__u64)tuple->zone << 8);

	return (sum ^ (sum >> 32)) * keys[6];
}

static __always_inline bool is_source(const struct flow_side *side, const __u64 *address, __u16 port)
{
	return !((side->src[0] ^ address[0]) | (side->src[1] ^ address[1]) | (side->src_port ^ port));
}

static __always_inline bool is_destination(const struct flow_side *side, const __u64 *address, __u16 port)
{
	return !((side->dst[0] ^ address[0]) | (side->dst[1] ^ address[1]) | (side->dst_port ^ port));
}

static __always_inline bool arrives_on(const struct flow_side *side, const struct tuple *tuple)
{
	return is_source(side, tuple->src, tuple->src_port) && is_destination(side, tuple->dst, tuple->dst_port);
}

static __always_inline bool is_of_kind(const struct flow_record *record, const struct tuple *tuple)
{
	__u16 wanted = FLOW_IN_USE | (tuple->ipv6 ? FLOW_IPV6 : 0);

	return (record->flags & (FLOW_IN_USE | FLOW_IPV6)) == wanted && record->protocol == tuple->protocol &&
	       record->zone == tuple->zone;
}

static __always_inline bool open_ticket(__u32 ticket, struct flow *flow)
{
	flow->record = array_item(&records, ((ticket & ~TICKET_RETURNS) - 1) / 2);
	if (!flow->record)
		return false;
	flow->ticket = ticket;
	flow->to_client = (ticket - 1) & 1;
	flow->own = &flow->record->sides[(ticket - 1) & 1];
	flow->other = &flow->record->sides[ticket & 1];
	return true;
}

/* The workers search further, so a miss here only costs time. */
#define SEARCHED_BUCKETS 3

/*
 * The items that each CPU last found for some bits of the hash. The index is too large for the processor's caches
 * and TLB even when few flows are busy, and this is not. An item is only a hint, checked against its record.
 */
#define RECENT_WAYS 4
#define RECENT_PAGES 4
#define RECENT_PER_PAGE 8192

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, RECENT_PER_PAGE * sizeof(__u32));
	__uint(max_entries, RECENT_PAGES);
} recent_items SEC(".maps");

/* The newest of the set's items that has this tag, or zero. Without branches, which could not be predicted. */
static __always_inline __u32 item_with(__u32 tag, const __u32 *set)
{
	__u32 chosen = 0;

#pragma unroll
	for (int way = RECENT_WAYS - 1; way >= 0; way--) {
		__s32 matches = ((set[way] >> ITEM_SLOT_BITS) ^ tag) - 1;

		barrier_var(matches);
		matches >>= 31;
		barrier_var(matches);
		chosen ^= (chosen ^ set[way]) & matches;
	}
	return chosen;
}

static __always_inline void remember(__u32 item, __u32 *set)
{
#pragma unroll
	for (int way = RECENT_WAYS - 1; way > 0; way--)
		set[way] = set[way - 1];
	set[0] = item;
}

/* The ticket, if the item leads to this tuple. */
static __always_inline __u32 try_item(__u32 item, __u32 tag, const struct tuple *tuple)
{
	__u32 slot = (item & ((1 << ITEM_SLOT_BITS) - 1)) - 1;
	const struct flow_record *record;

	if (item >> ITEM_SLOT_BITS != tag)
		return 0;
	record = array_item(&records, slot);
	if (!record || !is_of_kind(record, tuple))
		return 0;
	if (arrives_on(&record->sides[0], tuple))
		return slot * 2 + 1;
	return arrives_on(&record->sides[1], tuple) ? slot * 2 + 2 : 0;
}

/* A process that dies loses its sockets at once; one that hangs stops extending `alive_until`. */
static __always_inline bool workers_alive(const struct settings *shared)
{
	return bpf_ktime_get_coarse_ns() < shared->alive_until && array_item(&sockets, MAX_PORTS * MAX_QUEUES);
}

/* A value of `searches`, besides true and false. */
#define SEARCH_UNLESS_DETAINED 2

static __always_inline bool is_detained(const struct settings *shared, __u64 hash)
{
	const struct detained *flows = array_item(&detained, 0);
	__s64 found = 0;

	if (!flows)
		return false;
#pragma unroll
	for (int way = 0; way < DETAINED_WAYS; way++) {
		/* Negative only for a match, which takes no branch. */
		__s64 differs = (__s64)(flows->sets[(hash >> 32) % DETAINED_SETS][way] ^ ((__u32)hash | 1)) - 1;

		barrier_var(differs);
		found |= differs;
	}
	return found < 0 && workers_alive(shared);
}

/* Returns the ticket, or zero. */
static __always_inline __u32 find_ticket(const struct settings *shared, const struct tuple *tuple, __u32 searches)
{
	__u64 hash = hash_tuple(shared, tuple);
	__u32 home, tag, ticket, *recent;

	home = (hash >> 32) * shared->bucket_count >> 32;
	tag = (__u32)hash >> ITEM_SLOT_BITS;
	recent = array_item(&recent_items, (hash >> 32) / RECENT_PER_PAGE % RECENT_PAGES);
	if (!recent)
		return 0;
	recent += (hash >> 32) % RECENT_PER_PAGE & -RECENT_WAYS;
	ticket = try_item(item_with(tag, recent), tag, tuple);
	if (ticket || (searches == SEARCH_UNLESS_DETAINED && is_detained(shared, hash)))
		return ticket;
	for (__u32 step = 0; step < SEARCHED_BUCKETS; step++) {
		const struct flow_bucket *bucket = array_item(&buckets, home + step);

		if (!bucket)
			return 0;
#pragma nounroll
		for (__u32 at = 0; at < BUCKET_ITEMS; at++) {
			__u32 item = bucket->items[at];

			ticket = try_item(item, tag, tuple);
			if (ticket) {
				remember(item, recent);
				return ticket;
			}
		}
		if (!bucket->spilled)
			return 0;
	}
	return 0;
}

/*
 * It is global so that the verifier walks its loops only once. The verifier also forgets what it knew of the
 * packet, and so follows one way from here on instead of one for each kind of header.
 */
__noinline __u32 place_packet(struct packet *packet, __u32 place, __u64 mac, __u32 searches)
{
	const struct settings *shared = array_item(&settings, 0);

	if (!shared || !packet)
		return 0;
	find_zone(shared, place, mac, packet);
	return searches ? find_ticket(shared, &packet->tuple, searches) : 0;
}

/* Finds the zone, and with `searches` returns the flow's ticket. The host's end's address lies at `at`. */
static __always_inline __u32 locate(void *start, void *end, const __u32 at, __u8 place, struct packet *packet,
				    __u32 searches)
{
	return place_packet(packet, place, start + ETH_HLEN <= end ? mac_number(start + at) : 0, searches);
}

/* The direction's entry if it was made for this place and these VLANs, or else one that names the worker. */
static __always_inline struct flow_entry entry_for(const struct flow *flow, const struct packet *packet, __u8 place)
{
	union {
		__u64 word;
		__u32 halves[2];
		struct flow_entry entry;
	} stored = { .word = flow->own->entry };

	if (stored.entry.place != place || stored.halves[1] != packet->vlans.both)
		stored.word = 0;
	return stored.entry;
}

static __always_inline bool translates_source(const struct flow *flow)
{
	return flow->record->flags & (flow->to_client ? FLOW_NAT_SERVER : FLOW_NAT_CLIENT);
}

static __always_inline bool translates_destination(const struct flow *flow)
{
	return flow->record->flags & (flow->to_client ? FLOW_NAT_CLIENT : FLOW_NAT_SERVER);
}

static __always_inline bool before(__u32 a, __u32 b)
{
	return (__s32)(a - b) < 0;
}

static __always_inline __u32 slack_of(const struct flow_side *side)
{
	__u32 window = (__u32)side->tcp_window << (side->tcp_scale & 15);

	return window < TCP_MIN_SLACK ? TCP_MIN_SLACK : window;
}

/* For a packet that passes with nobody following it: the workers then take the connection up afresh. */
static __always_inline void lose_track(const struct flow *flow)
{
	flow->own->tcp_flags = 0;
	flow->other->tcp_flags = 0;
}

/* Whether the flow's record says to drop this packet. A worker must see a SYN that may open the next flow. */
static __always_inline bool is_dropped(const struct flow *flow, const struct packet *packet, __u8 place)
{
	return flow->record->path == FLOW_PATH_DROP &&
	       !(packet->tcp_flags & TCP_SYN && flow->record->tcp_state >= TCP_STATE_CLOSED) &&
	       (!(flow->record->flags & FLOW_REFUSED) || entry_for(flow, packet, place).place);
}

static __always_inline __u8 why_dropped(const struct flow *flow)
{
	return flow->record->flags & (FLOW_REFUSED | FLOW_DENIED) ? COPY_DENIED_FLOW : COPY_DROPPED_FLOW;
}

/*
 * Whether a packet may skip the worker as far as TCP goes; if so its numbers are recorded. This is
 * `Tracker::vet` and `Tracker::advance` of src/flow/tcp.
 */
static __always_inline bool follow_tcp(void *start, void *end, const struct settings *shared,
				       const struct packet *packet, const struct flow *flow)
{
	struct flow_side *sender = flow->own, *receiver = flow->other;
	__u8 flags = packet->tcp_flags;
	__u32 seq, seq_end, ack, limit;
	struct tcphdr *tcp;
	__u16 window;

	if (packet->tuple.protocol != IPPROTO_TCP)
		return true;
	/* With no worker to tell, a connection must still be able to end. */
	if ((flags & (TCP_SYN | TCP_FIN | TCP_RST | TCP_ACK)) != TCP_ACK && (flags & TCP_SYN || workers_alive(shared)))
		return false;
	tcp = bytes_at(start, end, packet->transport, sizeof(*tcp));
	if (!tcp)
		return false;
	seq = bpf_ntohl(tcp->seq);
	seq_end = seq + packet->transport_len - packet->transport_header_len + (flags & TCP_FIN);
	if (receiver->tcp_flags & TCP_PEER_SEEN) {
		__u32 slack = slack_of(receiver);

		limit = sender->tcp_flags & TCP_PEER_LIMITED ? sender->tcp_limit : sender->tcp_end + slack;
		if (before(limit, seq) || before(seq_end, sender->tcp_end - slack))
			return false;
	}
	ack = bpf_ntohl(tcp->ack_seq);
	if (flags & TCP_ACK && sender->tcp_flags & receiver->tcp_flags & TCP_PEER_SENT_SYN &&
	    (before(receiver->tcp_end, ack) || before(ack, receiver->tcp_end - slack_of(sender))))
		return false;
	window = bpf_ntohs(tcp->window);
	if (before(sender->tcp_end, seq_end))
		sender->tcp_end = seq_end;
	if (sender->tcp_window < window)
		sender->tcp_window = window;
	limit = ack + ((__u32)window << (sender->tcp_scale & 15)) + 1;
	if (flags & TCP_ACK && (!(receiver->tcp_flags & TCP_PEER_LIMITED) || before(receiver->tcp_limit, limit))) {
		receiver->tcp_limit = limit;
		receiver->tcp_flags |= TCP_PEER_LIMITED;
	}
	return true;
}

/* Counts packets that skipped the worker, and keeps their flow from timing out. */
static __always_inline void account(const struct settings *shared, const struct flow *flow, __u32 action,
				    __u32 packets, __u32 bytes)
{
	__u32 now = (bpf_ktime_get_coarse_ns() + shared->clock_offset) / 1000000000;
	__u64 carry;

	if (flow->record->last_seen < now)
		flow->record->last_seen = now;
	carry = ((__u64)__sync_fetch_and_add(&flow->own->xdp_packets, packets) + packets) >> 32;
	__sync_fetch_and_add(&flow->own->xdp_bytes, carry << COUNT_BYTE_BITS | bytes);
	count(action, packets, bytes);
}
