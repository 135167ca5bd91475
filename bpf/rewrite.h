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

static __always_inline bool is_addressed_to(const struct ethhdr *ethernet, const struct port *port)
{
	union hop own = { .word = port->mac };
	const __u16 *to = (const __u16 *)ethernet->h_dest;

	return !((to[0] ^ own.parts[0]) | (to[1] ^ own.parts[1]) | (to[2] ^ own.parts[2]));
}

/* Takes one off the TTL and addresses the frame from `port` to the next hop. */
static __always_inline void route(void *start, void *end, const struct packet *packet, const struct port *port,
				  union hop next)
{
	union hop own = { .word = port->mac };
	__u16 *macs = bytes_at(start, end, 0, ETH_HLEN);
	/* Long enough for the hop limit of IPv6 too. */
	struct iphdr *ip = bytes_at(start, end, packet->network, sizeof(*ip));

	if (!macs || !ip)
		return;
	macs[0] = next.parts[0];
	macs[1] = next.parts[1];
	macs[2] = next.parts[2];
	macs[3] = own.parts[0];
	macs[4] = own.parts[1];
	macs[5] = own.parts[2];
	if (packet->tuple.ipv6) {
		((struct ipv6hdr *)ip)->hop_limit--;
	} else {
		ip->ttl--;
		ip->check = mended(ip->check, bpf_htons(0xfeff));
	}
}

/* The port that an offloaded packet leaves by, or NULL if a router could not send it on as it is. */
static __always_inline const struct port *way_out(void *start, void *end, const struct settings *shared, __u8 place,
						  const struct packet *packet, __u32 ip_len, struct flow_entry entry,
						  union hop next)
{
	struct ethhdr *ethernet = bytes_at(start, end, 0, ETH_HLEN);

	if (!ethernet || !next.hop.port || packet->ttl <= 1 || ip_len > entry.mtu)
		return 0;
	return is_addressed_to(ethernet, port_at(shared, place)) ? port_at(shared, next.hop.port) : 0;
}
