/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The first look at every frame that arrives. */
#pragma once

#include "rewrite.h"
#include "tap.h"

#define XDP_START(ctx) ((void *)(long)(ctx)->data)
#define XDP_END(ctx) ((void *)(long)(ctx)->data_end)

/* No verdict yet. */
#define UNDECIDED (-1)

/* Moves the addresses, so that the way's tags fit between them and the packet. */
static __always_inline bool retag_in_xdp(struct xdp_md *ctx, const struct packet *packet, struct way *way)
{
	int len = way->tags.each[1] ? 8 : way->tags.each[0] ? 4 : 0;
	__u32 *words = bytes_at(XDP_START(ctx), XDP_END(ctx), 0, 20), macs[3];

	if (!words)
		return false;
	__builtin_memcpy(macs, words, sizeof(macs));
	keep_priority(packet, way, bpf_ntohs(((__be16 *)words)[7]));
	if (bpf_xdp_adjust_head(ctx, packet->network - ETH_HLEN - len))
		return false;
	words = bytes_at(XDP_START(ctx), XDP_END(ctx), 0, 20);
	if (!words)
		return false;
	__builtin_memcpy(words, macs, sizeof(macs));
	if (len > 0)
		words[3] = way->tags.each[0];
	if (len > 4)
		words[4] = way->tags.each[1];
	return true;
}

/* A direction counts as bulky by all that it has carried, since each change of its way may reorder a few segments. */
#define BULK_BYTES (1 << 20)
#define BULK_AVERAGE 512

static __always_inline bool is_bulky(const struct packet *packet, const struct flow *flow)
{
	__u64 bytes = flow->own->xdp_bytes;

	return packet->tuple.protocol == IPPROTO_TCP && bytes > BULK_BYTES &&
	       bytes / BULK_AVERAGE > flow->own->xdp_packets;
}

/* Carries out the flow's entry if the packet allows. */
static __always_inline int fast_path(struct xdp_md *ctx, const struct settings *shared, __u8 place,
				     const struct packet *packet, const struct flow *flow, __u32 len)
{
	struct flow_entry entry = entry_for(flow, packet, place);
	void *start = XDP_START(ctx), *end = XDP_END(ctx);
	union hop next = { .word = flow->own->hop };
	const struct port *departure = 0;
	struct checksum_change change;
	struct way way = {};
	__u32 needed;

	if (entry.action == ENTRY_OFFLOAD && way_out(start, end, shared, packet, packet->ip_len, entry, next, &way))
		departure = port_at(shared, way.place);
	/* The verdict was for one port of the bridge, and another address may lie behind another. */
	if (!departure && packet->tuple.zone && (start + ETH_HLEN > end || !is_next_hop(start, next)))
		return UNDECIDED;
	if ((!departure && entry.action != ENTRY_KERNEL) || !follow_tcp(start, end, shared, packet, flow))
		return UNDECIDED;
	account(shared, flow, departure ? ACTION_OFFLOAD : ACTION_KERNEL, 1, len);
	tap_arrival(ctx, place, departure ? FLOW_PATH_OFFLOAD : FLOW_PATH_KERNEL, 0);
	if (!departure)
		return XDP_PASS;

	/* What XDP cannot send, the tc program forwards. */
	needed = PORT_TAKES_REDIRECT | (len > end - start ? PORT_TAKES_MULTI_BUFFER : 0);
	if ((departure->flags & needed) != needed)
		return XDP_PASS;
	/* Behind a virtual port, each frame costs this machine more than merging it does. */
	if (departure->flags & PORT_TAKES_MERGED && port_at(shared, place)->flags & PORT_MERGES && is_bulky(packet, flow))
		return XDP_PASS;
	if (port_at(shared, place)->flags & PORT_VIRTUAL && has_unfinished_checksum(start, end, packet))
		return XDP_PASS;

	change = translate(start, end, packet, flow, translates_source(flow), translates_destination(flow));
	mend_in_xdp(start, end, packet, change);
	route(start, end, packet, &way, next);
	if (changes_tags(packet, &way) && !retag_in_xdp(ctx, packet, &way))
		return XDP_DROP;
	if (IS_TAPPED)
		copy_in_xdp(ctx, way.place, true, FLOW_PATH_OFFLOAD, 0);
	return bpf_redirect(departure->ifindex, 0);
}

/* Without workers, the host gets its own traffic and nothing else. tc stops what it would forward. */
static __always_inline bool passes_unjudged(const struct settings *shared, const struct port *port, enum kind kind,
					    const struct packet *packet, bool translated)
{
	if (shared->fail_open)
		return true;
	if (port->flags & PORT_WIRE)
		return false;
	if (kind == KIND_NOT_IP || is_to_group(&packet->tuple))
		return true;
	return !translated && is_local(packet->tuple.dst, packet->tuple.ipv6);
}

SEC("xdp.frags")
int port_xdp(struct xdp_md *ctx)
{
	const struct settings *shared = array_item(&settings, 0);
	__u32 len = XDP_END(ctx) - XDP_START(ctx), ticket;
	struct packet packet = {};
	bool known, translated = false;
	struct flow flow;
	enum kind kind;
	__u8 place;

	if (!shared)
		return XDP_DROP;
	place = shared->port_of[ctx->ingress_ifindex & 0xffff];
	kind = parse(XDP_START(ctx), XDP_END(ctx), &packet);
	if (packet.network + packet.ip_len > len) {
		len = bpf_xdp_get_buff_len(ctx);
		if (packet.network + packet.ip_len > len && kind == KIND_PLAIN)
			kind = KIND_UNUSUAL;
	}
	ticket = locate(XDP_START(ctx), XDP_END(ctx), 0, place, &packet, kind == KIND_PLAIN ? SEARCH_UNLESS_DETAINED : 0);
	if (kind == KIND_LINK ||
	    (kind == KIND_NEIGHBOURLY && (packet.tuple.zone || is_local(packet.tuple.dst, packet.tuple.ipv6)))) {
		count(ACTION_PASS, 1, len);
		tap_arrival(ctx, place, FLOW_PATH_KERNEL, 0);
		return XDP_PASS;
	}
	known = kind == KIND_PLAIN && open_ticket(ticket, &flow);
	if (known) {
		int verdict;

		if (is_dropped(&flow, &packet, place)) {
			account(shared, &flow, ACTION_DROP, 1, len);
			tap_arrival(ctx, place, FLOW_PATH_DROP, why_dropped(&flow));
			return XDP_DROP;
		}
		verdict = fast_path(ctx, shared, place, &packet, &flow, len);
		if (verdict != UNDECIDED)
			return verdict;
		translated = translates_destination(&flow);
	}
	if (bpf_ktime_get_coarse_ns() < shared->alive_until && ctx->rx_queue_index < MAX_QUEUES &&
	    bpf_redirect_map(&sockets, (place - 1) * MAX_QUEUES + ctx->rx_queue_index, XDP_DROP) == XDP_REDIRECT) {
		count(ACTION_WORKER, 1, len);
		return XDP_REDIRECT;
	}
	if (passes_unjudged(shared, port_at(shared, place), kind, &packet, translated)) {
		if (known)
			lose_track(&flow);
		count(ACTION_PASS, 1, len);
		tap_arrival(ctx, place, FLOW_PATH_KERNEL, 0);
		return XDP_PASS;
	}
	count(ACTION_CLOSED, 1, len);
	tap_arrival(ctx, place, FLOW_PATH_DROP, COPY_CLOSED);
	return XDP_DROP;
}

/* Frames that `port_egress` caught arrive here. */
SEC("xdp.frags")
int helper_xdp(struct xdp_md *ctx)
{
	return bpf_redirect_map(&sockets, MAX_PORTS * MAX_QUEUES + ctx->rx_queue_index, XDP_DROP);
}
