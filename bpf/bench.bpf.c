/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The benchmark's source, sink and bare forwarders. None of this is in the product. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* benches/compare/probe.rs gives these their meaning, in the same order. */
enum cell { ANSWERING, ARRIVED, TRANSLATED, FORBIDDEN, CELLS };

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__type(key, __u32);
	__type(value, __u64);
	__uint(max_entries, CELLS);
} cells SEC(".maps");

/* By the index of the device that a frame arrives on. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__type(key, __u32);
	__type(value, __u32);
	__uint(max_entries, 64);
} onward SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__type(key, __u32);
	__type(value, __u32);
	__uint(max_entries, 64);
} sockets SEC(".maps");

/* The kernel takes the padding off a SYN; other frames end here. */
#define LAST_BYTE 63

struct frame {
	__u8 to[ETH_ALEN], from[ETH_ALEN];
	__u16 type;
	struct iphdr ip;
	/* Of UDP, only the ports are used. */
	struct tcphdr tcp;
} __attribute__((packed));

struct frame6 {
	__u8 to[ETH_ALEN], from[ETH_ALEN];
	__u16 type;
	struct ipv6hdr ip;
	struct udphdr udp;
} __attribute__((packed));

#define SWAP(a, b)                  \
	do {                        \
		typeof(a) held = a; \
		a = b;              \
		b = held;           \
	} while (0)

static __always_inline __u64 add(__u32 cell, __u64 amount)
{
	__u64 *value = bpf_map_lookup_elem(&cells, &cell);

	return value ? *value += amount : 0;
}

static __always_inline void turn_round(__u8 *to, __u8 *from)
{
	for (int at = 0; at < ETH_ALEN; at++)
		SWAP(to[at], from[at]);
}

static __always_inline int sink6(struct frame6 *frame)
{
	if (frame->ip.nexthdr != IPPROTO_UDP)
		return XDP_DROP;
	add(ARRIVED, 1);
	if (!add(ANSWERING, 0))
		return XDP_DROP;
	turn_round(frame->to, frame->from);
	SWAP(frame->ip.saddr, frame->ip.daddr);
	SWAP(frame->udp.source, frame->udp.dest);
	return XDP_TX;
}

/* Sends the frame back. A SYN holds the server's sequence number where its acknowledgement would be. */
static __always_inline int answer(struct frame *frame)
{
	turn_round(frame->to, frame->from);
	SWAP(frame->ip.saddr, frame->ip.daddr);
	SWAP(frame->tcp.source, frame->tcp.dest);
	if (frame->ip.protocol == IPPROTO_TCP) {
		/* Setting the ACK flag and acknowledging the SYN add this much to the sum. */
		__u32 sum = (__u16)~bpf_ntohs(frame->tcp.check) + 0x10 + 1;

		SWAP(frame->tcp.seq, frame->tcp.ack_seq);
		frame->tcp.ack_seq = bpf_htonl(bpf_ntohl(frame->tcp.ack_seq) + 1);
		frame->tcp.ack = 1;
		frame->tcp.check = ~bpf_htons(sum + (sum >> 16));
	}
	return XDP_TX;
}

SEC("xdp.frags")
int sink(struct xdp_md *ctx)
{
	struct frame *frame = (void *)(long)ctx->data;
	__u8 *last = (__u8 *)frame + LAST_BYTE;
	struct frame6 *frame6 = (void *)frame;

	if ((void *)(frame6 + 1) <= (void *)(long)ctx->data_end && frame6->type == bpf_htons(ETH_P_IPV6))
		return sink6(frame6);
	if ((void *)(frame + 1) > (void *)(long)ctx->data_end || frame->type != bpf_htons(ETH_P_IP) ||
	    frame->ip.protocol == IPPROTO_ICMP)
		return XDP_DROP;
	add(TRANSLATED, bpf_ntohl(frame->ip.saddr) >> 24 != 10);
	add(FORBIDDEN, (void *)(last + 1) <= (void *)(long)ctx->data_end && *last == '!');
	add(ARRIVED, 1);
	return add(ANSWERING, 0) ? answer(frame) : XDP_DROP;
}

SEC("xdp.frags")
int redirect(struct xdp_md *ctx)
{
	__u32 arrival = ctx->ingress_ifindex, *departure = bpf_map_lookup_elem(&onward, &arrival);

	return departure ? bpf_redirect(*departure, 0) : XDP_DROP;
}

SEC("xdp.frags")
int to_socket(struct xdp_md *ctx)
{
	return bpf_redirect_map(&sockets, ctx->ingress_ifindex, XDP_DROP);
}
