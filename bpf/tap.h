/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Copies of frames, for whoever listens. The workers copy what they are given, and what they transmit. */
#pragma once

#include "flow.h"

/* A variable rather than an item of a map, so that asking costs one load. */
struct tap tap SEC(".data.tap");

struct ring {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 16);
};

/* The ring takes memory only while somebody listens. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(key_size, sizeof(__u32));
	__uint(max_entries, 1);
	__array(values, struct ring);
} copies SEC(".maps");

struct draft {
	struct frame_copy copy;
	__u8 bytes[MAX_COPIED];
};

/* One for each CPU, being too large for a per-CPU array. The loader sets the number. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(struct draft));
	__uint(max_entries, 1);
} drafts SEC(".maps");

#ifndef IS_TAPPED
#define IS_TAPPED __builtin_expect(tap.listening, 0)
#endif

static __always_inline struct draft *begin_copy(__u32 len, __u32 place, __u32 outbound, __u32 path, __u32 dropped)
{
	struct draft *draft = array_item(&drafts, bpf_get_smp_processor_id());

	/* A process that is killed leaves the tap open, but loses its sockets. */
	if (!draft || !array_item(&sockets, MAX_PORTS * MAX_QUEUES))
		return 0;
	draft->copy = (struct frame_copy){ .time = bpf_ktime_get_ns(),
					   .len = len,
					   .port = place - 1,
					   .outbound = outbound,
					   .path = path,
					   .dropped = dropped };
	return draft;
}

/* The barrier keeps the bounds where the verifier sees them. */
static __always_inline __u64 copied_len(__u64 len)
{
	__u64 last = len - 1;

	barrier_var(last);
	if (last >= MAX_COPIED)
		last = MAX_COPIED - 1;
	barrier_var(last);
	return last + 1;
}

static __always_inline void send_copy(struct draft *draft, __u64 len, __u32 frames)
{
	void *ring = array_item(&copies, 0);

	/* The reader looks by itself, since waking it would cost more than the copy. */
	if (ring && bpf_ringbuf_output(ring, draft, sizeof(draft->copy) + len, BPF_RB_NO_WAKEUP))
		__sync_fetch_and_add(&tap.lost[draft->copy.port % MAX_PORTS][draft->copy.outbound & 1], frames);
}

/* These two are global, so that the verifier walks them once. */
__noinline int copy_in_xdp(struct xdp_md *ctx, __u32 place, __u32 outbound, __u32 path, __u32 dropped)
{
	__u32 whole = bpf_xdp_get_buff_len(ctx);
	struct draft *draft = begin_copy(whole, place, outbound, path, dropped);
	__u64 len = copied_len(whole);

	if (draft && !bpf_xdp_load_bytes(ctx, 0, draft->bytes, len))
		send_copy(draft, len, 1);
	return 0;
}

__noinline int copy_at_egress(struct __sk_buff *skb, __u32 place, __u32 path, __u32 dropped)
{
	struct draft *draft = begin_copy(skb->len, place, true, path, dropped);
	__u64 len = copied_len(skb->len);

	if (!draft || bpf_skb_load_bytes(skb, 0, draft->bytes, len))
		return 0;
	draft->copy.segment_len = skb->gso_size;
	if (skb->vlan_present) {
		draft->copy.tag[0] = skb->vlan_proto;
		draft->copy.tag[1] = bpf_htons(skb->vlan_tci);
	}
	send_copy(draft, len, skb->gso_segs ?: 1);
	return 0;
}

static __always_inline void tap_arrival(struct xdp_md *ctx, __u8 place, __u8 path, __u8 dropped)
{
	if (IS_TAPPED)
		copy_in_xdp(ctx, place, false, path, dropped);
}

static __always_inline void tap_egress(struct __sk_buff *skb, __u8 place, __u8 path, __u8 dropped)
{
	if (IS_TAPPED)
		copy_at_egress(skb, place, path, dropped);
}
