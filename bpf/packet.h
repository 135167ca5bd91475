/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Sorts a frame, and reads the headers of one that is plain enough for the fast path. */
#pragma once

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "maps.h"

#define IPPROTO_OSPF 89
#define IPPROTO_VRRP 112

#define TCP_FLAGS(tcp) (((__u8 *)(tcp))[13])
#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

/* The hop-by-hop header that holds the length of a packet of over 64 KiB. */
#define JUMBO_LEN 8
#define JUMBO_OPTION 0xc2
/* Ethernet, two tags, IPv6, that header and TCP without options. */
#define MAX_HEADERS (ETH_HLEN + 8 + 40 + JUMBO_LEN + 20)

enum kind {
	/* Keeps the link running, and is never routed. */
	KIND_LINK,
	KIND_NOT_IP,
	/* Looks like link traffic, and is if it is not being routed. */
	KIND_NEIGHBOURLY,
	/* IP whose addresses alone were read: a fragment, one with options, an ICMP error, a broken one. */
	KIND_UNUSUAL,
	KIND_PLAIN,
};

struct tuple {
	__u64 src[2];
	__u64 dst[2];
	__u32 zone;
	__u16 src_port;
	__u16 dst_port;
	__u8 protocol;
	__u8 ipv6;
};

struct packet {
	struct tuple tuple;
	union {
		__u16 each[2];
		__u32 both;
	} vlans;
	/* Offsets and lengths in bytes. */
	__u32 network;
	__u32 transport;
	__u32 ip_len;
	__u32 transport_len;
	__u32 transport_header_len;
	/* Of the frame, if it consists of merged segments. Past 64 KiB (BIG TCP), its IP header has zero instead. */
	__u32 merged_len;
	__u8 ttl;
	__u8 tcp_flags;
	/* It is not being switched: the host's end of it is one of the host's own MAC addresses. */
	bool ours;
	bool icmp;
	bool icmp_request;
};

#define FITS(pointer, end) ((void *)((pointer) + 1) <= (end))

static __always_inline __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

static __always_inline __u64 address_sum(__u64 first, __u64 second)
{
	return (first & 0xffffffff) + (first >> 32) + (second & 0xffffffff) + (second >> 32);
}

static __always_inline bool is_to_group(const struct tuple *tuple)
{
	__u8 first = *(__u8 *)tuple->dst;

	return tuple->ipv6 ? first == 0xff : first >> 4 == 0xe || tuple->dst[0] == 0xffffffff;
}

static __always_inline bool is_tag(__be16 type)
{
	return type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD);
}

/* As `Tags::tag` in src/wire/vlan.rs. */
static __always_inline __u16 tag_of(__be16 type, __u16 control)
{
	__u16 id = control & TAG_ID;

	return id | (type == bpf_htons(ETH_P_8021AD) ? TAG_SERVICE : 0) | (id ? 0 : TAG_PRIORITY);
}

static __always_inline __u64 mac_number(const void *mac)
{
	return *(const __u32 *)mac | (__u64)((const __u16 *)mac)[2] << 32;
}

static __always_inline enum kind sort_not_ip(const struct ethhdr *ethernet, __be16 type)
{
	/* 01:80:c2:00:00:0x is never bridged: STP, LACP, LLDP and EAPOL. */
	const __u8 *to = ethernet->h_dest;
	bool reserved = to[0] == 0x01 && to[1] == 0x80 && to[2] == 0xc2 && !to[3] && !to[4] && to[5] < 0x10;

	if (reserved || type == bpf_htons(ETH_P_ARP) || type == bpf_htons(ETH_P_PPP_DISC))
		return KIND_LINK;
	return KIND_NOT_IP;
}

static __always_inline enum kind parse_ipv4(struct iphdr *ip, void *end, struct packet *packet)
{
	const __u32 *words = (const __u32 *)ip;

	if (!FITS(ip, end))
		return KIND_NOT_IP;
	packet->tuple.src[0] = ip->saddr;
	packet->tuple.dst[0] = ip->daddr;
	packet->tuple.protocol = ip->protocol;
	packet->ttl = ip->ttl;
	packet->ip_len = bpf_ntohs(ip->tot_len);
	if (packet->merged_len && !ip->tot_len)
		packet->ip_len = packet->merged_len - packet->network;
	packet->transport = packet->network + sizeof(*ip);
	packet->transport_len = packet->ip_len - sizeof(*ip);
	packet->icmp = ip->protocol == IPPROTO_ICMP;

	if (ip->protocol == IPPROTO_VRRP || ip->protocol == IPPROTO_OSPF || ip->protocol == IPPROTO_IGMP) {
		if ((ip->daddr & bpf_htonl(0xffffff00)) == bpf_htonl(0xe0000000))
			return KIND_LINK;
		if (ip->protocol == IPPROTO_VRRP && ip->ttl == 255)
			return KIND_NEIGHBOURLY;
	}
	if (*(__u8 *)ip != 0x45 || ip->frag_off & bpf_htons(0x3fff) || packet->ip_len < sizeof(*ip))
		return KIND_UNUSUAL;
	if (fold((__u64)words[0] + words[1] + words[2] + words[3] + words[4]) != 0xffff)
		return KIND_UNUSUAL;
	return KIND_PLAIN;
}

static __always_inline enum kind parse_ipv6(struct ipv6hdr *ip, void *end, struct packet *packet)
{
	__u8 *next = (__u8 *)(ip + 1);
	bool on_link;

	if (!FITS(ip, end))
		return KIND_NOT_IP;
	packet->tuple.src[0] = ((__u64 *)&ip->saddr)[0];
	packet->tuple.src[1] = ((__u64 *)&ip->saddr)[1];
	packet->tuple.dst[0] = ((__u64 *)&ip->daddr)[0];
	packet->tuple.dst[1] = ((__u64 *)&ip->daddr)[1];
	packet->tuple.protocol = ip->nexthdr;
	packet->tuple.ipv6 = 1;
	packet->ttl = ip->hop_limit;
	packet->transport = packet->network + sizeof(*ip);
	packet->transport_len = bpf_ntohs(ip->payload_len);
	packet->ip_len = packet->transport_len + sizeof(*ip);
	packet->icmp = ip->nexthdr == IPPROTO_ICMPV6;

	if (ip->version != 6 || (void *)(next + 8) > end)
		return KIND_UNUSUAL;
	if (packet->merged_len && !ip->payload_len) {
		if (ip->nexthdr == IPPROTO_HOPOPTS && !next[1] && next[2] == JUMBO_OPTION) {
			packet->tuple.protocol = next[0];
			packet->transport += JUMBO_LEN;
		}
		packet->ip_len = packet->merged_len - packet->network;
		packet->transport_len = packet->merged_len - packet->transport;
		return packet->tuple.protocol == IPPROTO_TCP ? KIND_PLAIN : KIND_UNUSUAL;
	}
	on_link = ip->daddr.s6_addr16[0] == bpf_htons(0xff02);
	switch (ip->nexthdr) {
	case IPPROTO_ICMPV6:
		/* Neighbour discovery. */
		if (next[0] >= 133 && next[0] <= 137 && ip->hop_limit == 255)
			return on_link ? KIND_LINK : KIND_NEIGHBOURLY;
		return KIND_PLAIN;
	case IPPROTO_VRRP:
	case IPPROTO_OSPF:
		if (on_link)
			return KIND_LINK;
		return ip->nexthdr == IPPROTO_VRRP && ip->hop_limit == 255 ? KIND_NEIGHBOURLY : KIND_PLAIN;
	case IPPROTO_HOPOPTS:
		/* Multicast listener discovery. */
		return on_link && next[0] == IPPROTO_ICMPV6 && ip->hop_limit == 1 ? KIND_LINK : KIND_UNUSUAL;
	case IPPROTO_ROUTING:
	case IPPROTO_FRAGMENT:
	case IPPROTO_AH:
	case IPPROTO_DSTOPTS:
		return KIND_UNUSUAL;
	}
	return KIND_PLAIN;
}

static __always_inline enum kind parse_transport(void *header, void *end, struct packet *packet)
{
	struct tuple *tuple = &packet->tuple;
	struct tcphdr *tcp = header;
	struct udphdr *udp = header;

	if (!FITS(udp, end) || packet->transport_len < sizeof(*udp))
		return KIND_UNUSUAL;
	packet->transport_header_len = sizeof(*udp);
	if (packet->icmp) {
		__u8 type = *(__u8 *)header, request = tuple->ipv6 ? 128 : 8, reply = tuple->ipv6 ? 129 : 0;
		__u16 identifier = bpf_ntohs(((__be16 *)header)[2]);

		packet->icmp_request = type == request;
		tuple->src_port = type == request ? identifier : request;
		tuple->dst_port = type == request ? request : identifier;
		return type == request || type == reply ? KIND_PLAIN : KIND_UNUSUAL;
	}
	switch (tuple->protocol) {
	case IPPROTO_TCP:
		if (!FITS(tcp, end))
			return KIND_UNUSUAL;
		packet->tcp_flags = TCP_FLAGS(tcp);
		packet->transport_header_len = tcp->doff * 4;
		if (packet->transport_header_len < sizeof(*tcp) || packet->transport_header_len > packet->transport_len)
			return KIND_UNUSUAL;
		break;
	case IPPROTO_UDP:
		/* A datagram that the device will cut up states the length of one piece. */
		if (bpf_ntohs(udp->len) < sizeof(*udp) || bpf_ntohs(udp->len) > packet->transport_len)
			return KIND_UNUSUAL;
		break;
	case IPPROTO_SCTP:
		break;
	default:
		return KIND_PLAIN;
	}
	tuple->src_port = bpf_ntohs(udp->source);
	tuple->dst_port = bpf_ntohs(udp->dest);
	return KIND_PLAIN;
}

/* `packet` starts as zeros, but for `merged_len`. The caller checks that the frame is as long as the IP header says. */
static __always_inline enum kind parse(void *start, void *end, struct packet *packet)
{
	struct ethhdr *ethernet = start;
	__be16 *next = (__be16 *)(ethernet + 1), type;
	enum kind kind;

	if (!FITS(ethernet, end))
		return KIND_NOT_IP;
	type = ethernet->h_proto;
	packet->network = ETH_HLEN;
#pragma unroll
	for (int tag = 0; tag < 2; tag++) {
		if (!is_tag(type) || (void *)(next + 2) > end)
			break;
		packet->vlans.each[tag] = tag_of(type, bpf_ntohs(next[0]));
		type = next[1];
		next += 2;
		packet->network += 4;
	}
	if (type == bpf_htons(ETH_P_IP)) {
		kind = parse_ipv4((void *)next, end, packet);
		return kind == KIND_PLAIN ? parse_transport((void *)next + sizeof(struct iphdr), end, packet) : kind;
	}
	if (type == bpf_htons(ETH_P_IPV6)) {
		kind = parse_ipv6((void *)next, end, packet);
		if (packet->merged_len && packet->transport - packet->network > sizeof(struct ipv6hdr))
			next += JUMBO_LEN / sizeof(*next);
		return kind == KIND_PLAIN ? parse_transport((void *)next + sizeof(struct ipv6hdr), end, packet) : kind;
	}
	return sort_not_ip(ethernet, type);
}

/* A pointer to `size` bytes at `offset`, or NULL. The barrier keeps the check where the verifier sees it. */
static __always_inline void *bytes_at(void *start, void *end, __u32 offset, const __u32 size)
{
	void *pointer = start + (offset & 0xff);

	barrier_var(pointer);
	return pointer + size <= end ? pointer : 0;
}

/* The offset of the transport checksum, or zero for a protocol whose checksum needs no mending. */
static __always_inline __u32 checksum_offset(const struct packet *packet)
{
	if (packet->tuple.protocol == IPPROTO_TCP)
		return packet->transport + offsetof(struct tcphdr, check);
	if (packet->tuple.protocol == IPPROTO_UDP)
		return packet->transport + offsetof(struct udphdr, check);
	return packet->icmp ? packet->transport + 2 : 0;
}

/* Whether the sender wrote only the pseudo-header's sum, and left the rest to a device. */
static __always_inline bool has_unfinished_checksum(void *start, void *end, const struct packet *packet)
{
	const struct tuple *tuple = &packet->tuple;
	__u16 *field = bytes_at(start, end, checksum_offset(packet), sizeof(*field));

	if (!field || (tuple->protocol != IPPROTO_TCP && tuple->protocol != IPPROTO_UDP))
		return false;
	return *field == fold(address_sum(tuple->src[0], tuple->src[1]) + address_sum(tuple->dst[0], tuple->dst[1]) +
			      bpf_htons(tuple->protocol) + bpf_htons(packet->transport_len));
}
