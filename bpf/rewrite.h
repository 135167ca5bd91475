/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Changes a plain packet as src/wire/rewrite.rs does. */
#pragma once

#include "flow.h"

/* What must still be added to the transport checksum; XDP and tc each have their own way. */
struct checksum_change {
	__u64 addresses;
	__u64 ports;
};

static __always_inline __u16 mended(__u16 checksum, __u64 change)
{
	return ~fold((__u16)~checksum + change);
}

/* Replaces the source or the destination. The other side's tuple, reversed, is the translated one. */
static __always_inline void translate_end(void *start, void *end, const struct packet *packet, const struct flow *flow,
					  const bool source, struct checksum_change *change)
{
	const struct tuple *tuple = &packet->tuple;
	const shared_u64 *stored = source ? flow->other->dst : flow->other->src;
	const __u64 *old = source ? tuple->src : tuple->dst;
	__u64 first = stored[0], second = stored[1];
	__u64 difference = address_sum(~old[0], ~old[1]) + address_sum(first, second);
	__be16 port = bpf_htons(source ? flow->other->dst_port : flow->other->src_port), *field = 0;

	if (tuple->ipv6) {
		struct ipv6hdr *ip = bytes_at(start, end, packet->network, sizeof(*ip));

		if (ip) {
			__u64 *address = (__u64 *)(source ? &ip->saddr : &ip->daddr);

			address[0] = first;
			address[1] = second;
		}
	} else {
		struct iphdr *ip = bytes_at(start, end, packet->network, sizeof(*ip));

		if (ip) {
			*(source ? &ip->saddr : &ip->daddr) = first;
			ip->check = mended(ip->check, difference);
		}
	}
	if (tuple->ipv6 || !packet->icmp)
		change->addresses += difference;

	if (packet->icmp) {
		if (packet->icmp_request == source)
			field = bytes_at(start, end, packet->transport + 4, sizeof(*field));
	} else if (tuple->protocol == IPPROTO_TCP || tuple->protocol == IPPROTO_UDP) {
		field = bytes_at(start, end, packet->transport + (source ? 0 : 2), sizeof(*field));
	}
	if (field) {
		change->ports += (__u16)~*field + port;
		*field = port;
	}
}

static __always_inline struct checksum_change translate(void *start, void *end, const struct packet *packet,
							const struct flow *flow, bool source, bool destination)
{
	struct checksum_change change = {};

	if (source)
		translate_end(start, end, packet, flow, true, &change);
	if (destination)
		translate_end(start, end, packet, flow, false, &change);
	return change;
}

static __always_inline void mend_in_xdp(void *start, void *end, const struct packet *packet,
					struct checksum_change change)
{
	__u32 offset = checksum_offset(packet);
	__u16 *field = bytes_at(start, end, offset, sizeof(*field));
	bool udp = packet->tuple.protocol == IPPROTO_UDP;

	if (!offset || !field || !(change.addresses + change.ports) || (udp && !*field))
		return;
	*field = mended(*field, change.addresses + change.ports);
	if (udp && !*field)
		*field = 0xffff;
}

/* The kernel knows whether the checksum is finished. Packet pointers are void afterwards. */
static __always_inline void mend_in_tc(struct __sk_buff *skb, const struct packet *packet,
				       struct checksum_change change)
{
	__u64 flags = packet->tuple.protocol == IPPROTO_UDP ? BPF_F_MARK_MANGLED_0 : 0;
	__u32 offset = checksum_offset(packet);

	if (offset && change.addresses) {
		bpf_l4_csum_replace(skb, offset, 0, fold(change.addresses), flags | BPF_F_PSEUDO_HDR);
		/* That took the change off the device's sum of the packet, which in IPv6 stays the same. */
		if (packet->tuple.ipv6)
			bpf_csum_update(skb, fold(change.addresses));
	}
	if (offset && change.ports)
		bpf_l4_csum_replace(skb, offset, 0, fold(change.ports), flags);
}

union hop {
	__u64 word;
	__u16 parts[4];
	struct flow_hop hop;
};

static __always_inline bool is_next_hop(const void *mac, union hop next)
{
	return mac_number(mac) == (next.word & 0xffffffffffff);
}

/* A copy of `struct exit`, or zeros for none. */
struct way {
	union {
		__u64 word;
		__u16 parts[4];
		struct {
			__u8 mac[6];
			__u8 place;
			__u8 flags;
		};
	};
	union {
		__u64 word;
		__u32 each[2];
		__be16 parts[4];
	} tags;
};

/* Takes one off the TTL and addresses the frame to the next hop, unless it is being switched. */
static __always_inline void route(void *start, void *end, const struct packet *packet, const struct way *way,
				  union hop next)
{
	__u16 *macs = bytes_at(start, end, 0, ETH_HLEN);
	/* Long enough for the hop limit of IPv6 too. */
	struct iphdr *ip = bytes_at(start, end, packet->network, sizeof(*ip));

	if (!macs || !ip || way->flags & (EXIT_BRIDGED | EXIT_WIRE))
		return;
	macs[0] = next.parts[0];
	macs[1] = next.parts[1];
	macs[2] = next.parts[2];
	macs[3] = way->parts[0];
	macs[4] = way->parts[1];
	macs[5] = way->parts[2];
	if (packet->tuple.ipv6) {
		((struct ipv6hdr *)ip)->hop_limit--;
	} else {
		ip->ttl--;
		ip->check = mended(ip->check, bpf_htons(0xfeff));
	}
}

/* Finds the way of an offloaded packet. False if it cannot be sent on as it is. */
static __always_inline bool way_out(void *start, void *end, const struct settings *shared, const struct packet *packet,
				    __u32 ip_len, struct flow_entry entry, union hop next, struct way *way)
{
	const struct exit *exit = &shared->exits[next.hop.exit % MAX_EXITS];

	if (start + ETH_HLEN > end || !next.hop.exit || ip_len > entry.mtu)
		return false;
	way->word = exit->way;
	way->tags.word = exit->tags;
	if (way->flags & EXIT_WIRE)
		return true;
	if (way->flags & EXIT_BRIDGED)
		return is_next_hop(start, next);
	return packet->ours && packet->ttl > 1;
}

static __always_inline bool changes_tags(const struct packet *packet, const struct way *way)
{
	return (packet->vlans.both || way->tags.word) && !(way->flags & EXIT_KEEPS_TAGS);
}

/* A bridge keeps a frame's priority, and a router does not. */
static __always_inline void keep_priority(const struct packet *packet, struct way *way, __u16 control)
{
	if (way->flags & EXIT_BRIDGED && packet->vlans.both && way->tags.word)
		way->tags.parts[1] |= bpf_htons(control & ~TAG_ID);
}
