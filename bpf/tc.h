/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The border with the host's stack: what enters it, what leaves it, and what the workers hand to it. */
#pragma once

#include "rewrite.h"
#include "tap.h"

/* Older kernel headers lack these. */
#define TCX_NEXT (-1)
#define TCX_DROP 2

#define TC_START(skb) ((void *)(long)(skb)->data)
#define TC_END(skb) ((void *)(long)(skb)->data_end)

/* A packet carries a stamp across the stack in `tc_index`, which leaves the mark to the user. */
#define STAMP_JUDGED 0
/* So that what the stack decrypts does not count as judged. */
#define STAMP_JUDGED_IPSEC 1
#define STAMP_HANDED_OVER 2
#define STAMP_CAUGHT 3
#define STAMP_DETOUR 4
/* Plus the path that it took. */
#define STAMP_DONE 5

/* The ticket travels as the packet's hash, spread by an odd factor so that it still serves as one. */
#define TICKET_FACTOR 0x9e3779b1u
#define TICKET_INVERSE 0x0e8b2f51u
_Static_assert(TICKET_FACTOR * TICKET_INVERSE == 1, "the factors must undo each other");

#define IPSEC_PORT 4500

static __u32 egress_serial;

static __always_inline __u16 stamp(const struct settings *shared, __u16 what)
{
	return shared->stamp + what;
}

static __always_inline __u16 judged_stamp(const struct settings *shared, const struct packet *packet)
{
	const struct tuple *tuple = &packet->tuple;
	bool ipsec = tuple->protocol == IPPROTO_ESP || (tuple->protocol == IPPROTO_UDP && tuple->dst_port == IPSEC_PORT);

	return stamp(shared, ipsec ? STAMP_JUDGED_IPSEC : STAMP_JUDGED);
}

static __always_inline enum kind parse_skb(struct __sk_buff *skb, struct packet *packet)
{
	__u32 wanted = skb->len < MAX_HEADERS ? skb->len : MAX_HEADERS;
	enum kind kind;

	if (TC_END(skb) - TC_START(skb) < wanted)
		bpf_skb_pull_data(skb, wanted);
	packet->merged_len = skb->gso_size ? skb->len : 0;
	kind = parse(TC_START(skb), TC_END(skb), packet);
	if (skb->vlan_present) {
		packet->vlans.each[1] = packet->vlans.each[0] | (packet->vlans.each[1] ? TAG_ODD : 0);
		packet->vlans.each[0] = tag_of(skb->vlan_proto, skb->vlan_tci);
	}
	return kind == KIND_PLAIN && packet->network + packet->ip_len > skb->len ? KIND_UNUSUAL : kind;
}

static __always_inline void translate_skb(struct __sk_buff *skb, const struct packet *packet, const struct flow *flow,
					  bool source, bool destination)
{
	mend_in_tc(skb, packet, translate(TC_START(skb), TC_END(skb), packet, flow, source, destination));
}

static __always_inline void mark(struct __sk_buff *skb, const struct settings *shared, const struct flow *flow)
{
	skb->mark = (skb->mark & ~shared->mark_mask) | flow->record->mark;
}

static __always_inline bool retag_skb(struct __sk_buff *skb, const struct packet *packet, struct way *way)
{
	keep_priority(packet, way, skb->vlan_tci);
	if ((packet->vlans.each[0] && bpf_skb_vlan_pop(skb)) || (packet->vlans.each[1] && bpf_skb_vlan_pop(skb)))
		return false;
	if (way->tags.each[1] && bpf_skb_vlan_push(skb, way->tags.parts[2], bpf_ntohs(way->tags.parts[3])))
		return false;
	return !way->tags.each[0] || !bpf_skb_vlan_push(skb, way->tags.parts[0], bpf_ntohs(way->tags.parts[1]));
}

/* Sees what XDP passed, after GRO, and what the workers handed over. */
SEC("tcx/ingress")
int port_ingress(struct __sk_buff *skb)
{
	const struct settings *shared = array_item(&settings, 0);
	struct packet packet = {};
	struct flow_entry entry;
	bool handed_over;
	struct flow flow;
	enum kind kind;
	__u8 place;

	if (!shared)
		return TCX_DROP;
	place = shared->port_of[skb->ifindex & 0xffff];
	/* XDP passes nothing from a wire that should not cross it. */
	if (port_at(shared, place)->flags & PORT_WIRE) {
		skb->tc_index = stamp(shared, STAMP_DONE + FLOW_PATH_OFFLOAD);
		return bpf_redirect(port_at(shared, ((place - 1) ^ 1) + 1)->ifindex, 0);
	}
	handed_over = skb->tc_index == stamp(shared, STAMP_HANDED_OVER);
	kind = parse_skb(skb, &packet);
	skb->tc_index = handed_over ? judged_stamp(shared, &packet) : 0;
	if (handed_over || kind != KIND_PLAIN)
		return TCX_NEXT;
	if (!open_ticket(locate(TC_START(skb), TC_END(skb), 0, place, &packet, true), &flow))
		return TCX_NEXT;

	entry = entry_for(&flow, &packet, place);
	if (entry.action == ENTRY_OFFLOAD) {
		__u32 ip_header = packet.tuple.ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
		__u32 ip_len = skb->gso_size ? ip_header + packet.transport_header_len + skb->gso_size : packet.ip_len;
		union hop next = { .word = flow.own->hop };
		struct way way = {};

		if (way_out(TC_START(skb), TC_END(skb), shared, &packet, ip_len, entry, next, &way)) {
			route(TC_START(skb), TC_END(skb), &packet, &way, next);
			translate_skb(skb, &packet, &flow, translates_source(&flow), translates_destination(&flow));
			if (changes_tags(&packet, &way) && !retag_skb(skb, &packet, &way))
				return TCX_DROP;
			skb->tc_index = stamp(shared, STAMP_DONE + FLOW_PATH_OFFLOAD);
			return bpf_redirect(port_at(shared, way.place)->ifindex, 0);
		}
	}
	if (entry.action >= ENTRY_KERNEL) {
		skb->tc_index = judged_stamp(shared, &packet);
		bpf_set_hash(skb, flow.ticket * TICKET_FACTOR);
		mark(skb, shared, &flow);
	}
	translate_skb(skb, &packet, &flow, false, translates_destination(&flow));
	return TCX_NEXT;
}

/* Whether a source rule of the port may apply to this packet. Only a worker can tell for sure. */
static __always_inline bool may_need_hiding(const struct port *port, enum kind kind, const struct packet *packet)
{
	const struct tuple *tuple = &packet->tuple;
	bool ipv6_too = (*(__u8 *)tuple->src & 0xfe) == 0xfc || port->flags & PORT_HIDES_GLOBAL;

	if (!(port->flags & PORT_HIDES) || kind == KIND_NOT_IP || tuple->zone)
		return false;
	return (tuple->ipv6 ? ipv6_too : tuple->src[0] != 0) && !is_local(tuple->src, tuple->ipv6);
}

/*
 * Whether the record says all that happens to this packet on its way out: the stack did to it what it did to
 * the ones before, and it needs no new mapping.
 */
static __always_inline bool leaves_as_recorded(const struct port *port, const struct packet *packet,
					       const struct flow *flow)
{
	const struct tuple *tuple = &packet->tuple;

	if (!is_of_kind(flow->record, tuple) || !is_source(flow->other, tuple->dst, tuple->dst_port))
		return false;
	if (translates_source(flow))
		return is_source(flow->own, tuple->src, tuple->src_port);
	if (!is_destination(flow->other, tuple->src, tuple->src_port))
		return false;
	/* What the host translated keeps its source, and so does an answer to something from outside. */
	if (!is_source(flow->own, tuple->src, tuple->src_port) || (flow->to_client && flow->other->worker_packets))
		return true;
	return flow->record->flags & FLOW_EXEMPT || !may_need_hiding(port, KIND_PLAIN, packet);
}

/* Whether the policy has allowed the flow to leave at this place. Answers follow the connection. */
static __always_inline bool may_depart(const struct packet *packet, const struct flow *flow, __u8 place)
{
	union {
		struct flow_entry entry;
		__u64 word;
	} here = { { ENTRY_KERNEL, place | PLACE_EGRESS, 0, { packet->vlans.each[0], packet->vlans.each[1] } } };

	return flow->record->departure == here.word ||
	       flow->to_client != !!(flow->record->flags & FLOW_OPENED_BY_SERVER);
}

static __always_inline int send_to_worker(struct __sk_buff *skb, const struct settings *shared, __u8 place,
					  bool judged, __u32 ticket)
{
	__u32 serial = __sync_fetch_and_add(&egress_serial, 1);
	struct egress_note *note = array_item(&egress_notes, serial % EGRESS_NOTES);
	__u32 *in_frame = bytes_at(TC_START(skb), TC_END(skb), EGRESS_SERIAL_AT, sizeof(*in_frame));

	if (!note || !in_frame)
		return TCX_DROP;
	note->serial = serial;
	note->mark = skb->mark;
	note->priority = skb->priority;
	note->ticket = ticket;
	note->replaced = *in_frame;
	note->port = place - 1;
	note->judged = judged;
	note->ingress = skb->ingress_ifindex;
	*in_frame = serial;
	skb->tc_index = stamp(shared, STAMP_CAUGHT);
	return bpf_redirect(shared->helper_ifindex, 0);
}

static __always_inline bool stands_on_port(const struct settings *shared, __u32 ifindex)
{
	__u64 key[3] = { ifindex, 0, LOCAL_INTERFACE };

	return shared->port_of[ifindex & 0xffff] || bpf_map_lookup_elem(&local_addresses, key);
}

/* A tc filter that accepts a packet overwrites its stamp. Its ticket still shows that it was judged. */
static __always_inline bool has_own_ticket(struct __sk_buff *skb, const struct settings *shared,
					   enum kind kind, const struct tuple *tuple)
{
	struct flow flow;
	int ends;

	if (!open_ticket(skb->hash * TICKET_INVERSE, &flow) || !(flow.record->flags & FLOW_IN_USE) ||
	    !stands_on_port(shared, skb->ingress_ifindex) || !workers_alive(shared))
		return false;
	/* A fragment or an ICMP error shows only where it is going. */
	if (kind != KIND_PLAIN)
		return is_source(flow.other, tuple->dst, flow.other->src_port);
	ends = is_source(flow.own, tuple->src, tuple->src_port) + is_source(flow.other, tuple->dst, tuple->dst_port);
	/* The host's own NAT may have changed one end. So may IPsec, whose decrypted packets nobody has judged. */
	return flow.record->protocol == tuple->protocol && ends > (flow.other->src_port == IPSEC_PORT);
}

/* Brings whatever the workers have not seen to them, and translates sources that the stack forwarded. */
static __always_inline int leave_stack(struct __sk_buff *skb, const struct settings *shared, __u8 place, __u16 stamped)
{
	const struct port *port = port_at(shared, place);
	__u32 packets = skb->gso_segs ?: 1, bytes = skb->len, ticket;
	bool forwarded = skb->ingress_ifindex, judged, to_group, alive, known, unsure;
	struct packet packet = {};
	struct flow flow;
	enum kind kind;

	/* The host has no business on a wire. */
	if (port->flags & PORT_WIRE)
		return TCX_DROP;
	kind = parse_skb(skb, &packet);
	/* A tunnel that wraps a packet clears its ingress port. */
	judged = forwarded &&
		 (stamped == judged_stamp(shared, &packet) || has_own_ticket(skb, shared, kind, &packet.tuple));
	/* What is sent to a group was judged as being for the host, which may route it on all the same. */
	to_group = shared->has_policy && is_to_group(&packet.tuple);
	/* What a tunnel has unwrapped was inspected inside it, but the policy has yet to see it. */
	if (judged && shared->has_policy)
		judged = stands_on_port(shared, skb->ingress_ifindex);
	if (kind == KIND_LINK || kind == KIND_NEIGHBOURLY ||
	    (judged && !to_group && !shared->translates && !shared->checks_exits))
		return TCX_NEXT;

	ticket = locate(TC_START(skb), TC_END(skb), ETH_ALEN, place, &packet, kind == KIND_PLAIN && !judged);
	if (to_group && !packet.tuple.zone)
		judged = false;
	unsure = judged && shared->checks_exits && !packet.tuple.zone;
	alive = workers_alive(shared);
	bytes += (packets - 1) * (packet.transport + packet.transport_header_len);
	if (judged)
		ticket = skb->hash * TICKET_INVERSE;
	known = kind == KIND_PLAIN && open_ticket(ticket, &flow);
	if (known && !judged && is_dropped(&flow, &packet, place | PLACE_EGRESS)) {
		account(shared, &flow, ACTION_DROP, packets, bytes);
		tap_egress(skb, place, FLOW_PATH_DROP, why_dropped(&flow));
		return TCX_DROP;
	}
	if (known && !(alive && ticket & TICKET_RETURNS) && leaves_as_recorded(port, &packet, &flow)) {
		bool passes = judged && (!unsure || may_depart(&packet, &flow, place));

		if (!judged && entry_for(&flow, &packet, place | PLACE_EGRESS).action == ENTRY_KERNEL &&
		    follow_tcp(TC_START(skb), TC_END(skb), shared, &packet, &flow)) {
			account(shared, &flow, ACTION_KERNEL, packets, bytes);
			mark(skb, shared, &flow);
			passes = true;
		} else if (!judged && !alive && (shared->fail_open || !forwarded)) {
			lose_track(&flow);
			count(ACTION_PASS, packets, bytes);
			passes = true;
		}
		if (passes) {
			translate_skb(skb, &packet, &flow, translates_source(&flow), false);
			return TCX_NEXT;
		}
	}
	if (alive) {
		count(ACTION_WORKER, packets, bytes);
		return send_to_worker(skb, shared, place, judged, judged ? ticket : 0);
	}
	if (((judged && !unsure) || shared->fail_open || !forwarded) && !may_need_hiding(port, kind, &packet)) {
		count(ACTION_PASS, packets, bytes);
		return TCX_NEXT;
	}
	count(ACTION_CLOSED, packets, bytes);
	tap_egress(skb, place, FLOW_PATH_DROP, COPY_CLOSED);
	return TCX_DROP;
}

SEC("tcx/egress")
int port_egress(struct __sk_buff *skb)
{
	const struct settings *shared = array_item(&settings, 0);
	__u16 stamped = skb->tc_index, path;
	int verdict = TCX_NEXT;
	__u8 place;

	if (!shared)
		return TCX_DROP;
	skb->tc_index = 0;
	place = shared->port_of[skb->ifindex & 0xffff];
	path = stamped - stamp(shared, STAMP_DONE);
	if (path > FLOW_PATH_OFFLOAD) {
		path = FLOW_PATH_KERNEL;
		verdict = leave_stack(skb, shared, place, stamped);
	}
	if (verdict == TCX_NEXT)
		tap_egress(skb, place, path, 0);
	return verdict;
}

static __always_inline bool take_trailer(struct __sk_buff *skb, struct handback *handback)
{
	__u32 len = skb->len - sizeof(*handback);

	return !bpf_skb_load_bytes(skb, len, handback, sizeof(*handback)) && !bpf_skb_change_tail(skb, len, 0);
}

static __always_inline bool take_note(struct __sk_buff *skb, struct handback *handback)
{
	__u32 *in_frame = bytes_at(TC_START(skb), TC_END(skb), EGRESS_SERIAL_AT, sizeof(*in_frame));
	__u32 serial = in_frame ? *in_frame : 0, words[HANDBACK_WORDS];
	const struct merged_note *note = array_item(&merged_notes, serial % MERGED_NOTES);

	if (!in_frame || !note)
		return false;
#pragma unroll
	for (int word = 0; word < HANDBACK_WORDS; word++)
		words[word] = note->handback[word];
	__builtin_memcpy(handback, words, sizeof(*handback));
	*in_frame = note->replaced;
	/* Whoever reuses a note writes the serial first. */
	return note->serial == serial;
}

/* What the workers send through the helper arrives here. */
SEC("tcx/ingress")
int helper_ingress(struct __sk_buff *skb)
{
	const struct settings *shared = array_item(&settings, 0);
	struct handback handback;
	const struct port *port;
	__u32 ifindex;

	if (!(skb->gso_size ? take_note(skb, &handback) : take_trailer(skb, &handback)))
		return TCX_DROP;
	if (!shared || handback.stamp != shared->stamp)
		return TCX_DROP;
	port = port_at(shared, handback.port + 1);
	ifindex = port->ifindex;
	skb->mark = handback.mark;
	skb->priority = handback.priority;
	/* The stack would choose the next queue by this one, which is not the same for merged segments. */
	skb->queue_mapping = 0;
	if (handback.target == HANDBACK_STACK) {
		struct flow flow;

		if (open_ticket(handback.ticket, &flow))
			mark(skb, shared, &flow);
		bpf_set_hash(skb, handback.ticket * TICKET_FACTOR);
		if (port->flags & PORT_GENERIC_XDP) {
			skb->tc_index = stamp(shared, STAMP_DETOUR);
			skb->cb[0] = ifindex;
			return bpf_redirect(skb->ifindex, 0);
		}
		skb->tc_index = stamp(shared, STAMP_HANDED_OVER);
		return bpf_redirect(ifindex, BPF_F_INGRESS);
	}
	skb->tc_index = stamp(shared, STAMP_DONE + handback.path);
	if (handback.target == HANDBACK_RESOLVE)
		return bpf_redirect_neigh(handback.ticket, 0, 0, 0);
	return bpf_redirect(ifindex, 0);
}

/* Keeps the host's own chatter from the workers. */
SEC("tcx/egress")
int helper_egress(struct __sk_buff *skb)
{
	const struct settings *shared = array_item(&settings, 0);

	if (shared && skb->tc_index == stamp(shared, STAMP_CAUGHT))
		return TCX_NEXT;
	if (!shared || skb->tc_index != stamp(shared, STAMP_DETOUR))
		return TCX_DROP;
	/* Generic XDP would see a handed-over frame again, had it not been redirected from an ingress to an egress. */
	skb->tc_index = stamp(shared, STAMP_HANDED_OVER);
	return bpf_redirect(skb->cb[0], BPF_F_INGRESS);
}

/* Packet sockets on a mirror have seen the copy by now, and nothing else may. */
SEC("tcx/ingress")
int mirror_ingress(struct __sk_buff *skb)
{
	return TCX_DROP;
}
