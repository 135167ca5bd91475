/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Everything that the BPF programs and the workers share. The Rust types are generated from this file. */
#pragma once

#include <linux/types.h>

/* Raise this whenever a pinned type changes its layout or meaning. */
#define LAYOUT_VERSION 2

/* Fields that two sides use at once. In Rust they are atomics. */
typedef volatile __u8 shared_u8;
typedef volatile __u16 shared_u16;
typedef volatile __u32 shared_u32;
typedef volatile __u64 shared_u64;

#define MAX_PORTS 32
#define MAX_QUEUES 256
#define MAX_EXITS 8192

/* A VLAN tag is kept as its identifier and these bits, so that zero is no tag. */
#define TAG_ID 0x0fff
/* It is of 802.1ad. */
#define TAG_SERVICE 0x1000
/* It has a priority alone. */
#define TAG_PRIORITY 0x2000
/* It is of neither standard, or a third follows it. */
#define TAG_ODD 0x4000

/* What the programs do with one direction of a flow. */
#define ENTRY_WORKER 0
/* To the programs the same, but the worker has nothing left to decide. */
#define ENTRY_LOCAL 1
#define ENTRY_KERNEL 2
#define ENTRY_OFFLOAD 3

/* An entry's place is a port's index plus one, with this bit if the packets come from the host's stack. */
#define PLACE_EGRESS 0x80

/* One word, so that it changes at once. Zero is always safe: it sends packets to the worker. */
struct flow_entry {
	__u8 action;
	__u8 place;
	/* Zero until the way is planned. */
	__u16 mtu;
	__u16 vlans[2];
};

/* One word too. `exit` is zero where the host's stack forwards. */
struct flow_hop {
	__u8 mac[6];
	__u16 exit;
};

/* One direction. Its packets arrive with this tuple, and leave with the reverse of the other side's. */
struct flow_side {
	shared_u64 src[2];
	shared_u64 dst[2];
	shared_u16 src_port;
	shared_u16 dst_port;
	shared_u32 tcp_end;
	shared_u32 tcp_limit;
	shared_u16 tcp_window;
	shared_u8 tcp_scale;
	shared_u8 tcp_flags;
	shared_u64 entry;
	shared_u64 hop;
	/* Each count has 96 bits: the top byte of its `bytes` continues its `packets`. */
	shared_u64 xdp_bytes;
	shared_u64 worker_bytes;
	shared_u32 xdp_packets;
	shared_u32 worker_packets;
};

#define COUNT_BYTE_BITS 56

#define TCP_PEER_SEEN 1
#define TCP_PEER_SENT_SYN 2
#define TCP_PEER_LIMITED 16
#define TCP_MIN_SLACK 66000

/* From this `tcp_state` up, the connection is over. */
#define TCP_STATE_CLOSED 5

#define FLOW_PATH_KERNEL 2
#define FLOW_PATH_OFFLOAD 3
#define FLOW_PATH_DROP 4

#define FLOW_IN_USE 0x01
#define FLOW_IPV6 0x02
/* xskfw translates the client's end, or the server's. */
#define FLOW_NAT_CLIENT 0x04
#define FLOW_NAT_SERVER 0x08
/* Packets have gone round the host's stack, unseen by conntrack. */
#define FLOW_SKIPPED_STACK 0x10
/* It carries other flows, which the workers must go on seeing. */
#define FLOW_TUNNEL 0x20
/* The sides differ because the host's own NAT translates the flow. */
#define FLOW_HOST_NAT 0x40
/* Conntrack has been given an entry that takes the flow up wherever it stands. */
#define FLOW_INTRODUCED 0x80
/* The source rules have been asked, and leave it as it is. */
#define FLOW_EXEMPT 0x100
/* The policy refused its first packet. The record stands only for that direction and place. */
#define FLOW_REFUSED 0x200
/* It is on the drop path, or off the inspect path, because the policy says so. */
#define FLOW_DENIED 0x400
#define FLOW_ACCEPTED 0x800
/* It counts towards the mapping of its client, that of its server, or a limit of the policy. */
#define FLOW_HOLDS_CLIENT 0x1000
#define FLOW_HOLDS_SERVER 0x2000
#define FLOW_HOLDS_LIMIT 0x4000
/* It was picked up by a packet from its server, which is what the policy judged. */
#define FLOW_OPENED_BY_SERVER 0x8000

/* A zone is two VLAN identifiers, four bits for a wire or a bridge, and four for the depth of tunnels. */
#define ZONE_SEGMENT_SHIFT 24
#define ZONE_NESTING_SHIFT 28

struct flow_record {
	/* Keeps equal tuples apart. Routed traffic is zone zero. */
	shared_u32 zone;
	/* Seconds on the clock of `settings.clock_offset`. */
	shared_u32 last_seen;
	/* Nanoseconds on the same clock. */
	shared_u64 started;
	/* The rule that dropped or bypassed the flow. */
	shared_u32 sid;
	/* The policy rules that it matched; see src/policy/trail.rs. */
	shared_u32 trail;
	shared_u32 mark;
	/* The interface that its first packet came in by; zero for the host's own. */
	shared_u32 ingress;
	/* The version of the routes and rules that the verdict and the entries were made from. */
	shared_u16 generation;
	shared_u16 flags;
	shared_u8 owner;
	shared_u8 protocol;
	shared_u8 path;
	shared_u8 tcp_state;
	/*
	 * While `checks_exits` is set: a `struct flow_entry` for the place where the stack last sent the direction
	 * that opened the flow. Its action is `ENTRY_KERNEL` once the policy has allowed that.
	 */
	shared_u64 departure;
	struct flow_side sides[2];
};

/*
 * The index leads from either tuple of a flow to its record. An item holds the record's slot plus one in
 * its low bits and some of the hash in the rest; zero is free. A full bucket spills into the next ones.
 */
#define BUCKET_ITEMS 15
#define ITEM_SLOT_BITS 24

struct flow_bucket {
	shared_u32 items[BUCKET_ITEMS];
	/* How many items found this bucket full, and lie in later ones. */
	shared_u32 spilled;
};

#define HASH_KEYS 7

/*
 * Some of the flows that stay in the workers, so that XDP need not wait for their records to learn that. The high
 * half of a hash gives the set, and the low half, made odd, is stored. A wrong one costs a packet a detour.
 */
#define DETAINED_SETS 0x2000
#define DETAINED_WAYS 4

struct detained {
	shared_u32 sets[DETAINED_SETS][DETAINED_WAYS];
};

/* Some sources are translated as they leave by it. */
#define PORT_HIDES 0x01
#define PORT_TAKES_REDIRECT 0x02
#define PORT_TAKES_MULTI_BUFFER 0x04
/* A virtual device, whose senders may leave checksums unfinished. */
#define PORT_VIRTUAL 0x08
/* The driver has no XDP, so the stack runs the program. */
#define PORT_GENERIC_XDP 0x10
/* Global IPv6 addresses are among those sources. */
#define PORT_HIDES_GLOBAL 0x20
/* The host has further MAC addresses on it, which `local_addresses` lists. */
#define PORT_MORE_MACS 0x40
/* It is one end of a wire; the other is the port next to it. */
#define PORT_WIRE 0x80
/* The kernel merges the TCP segments that arrive on it (GRO). */
#define PORT_MERGES 0x100
/* It is virtual, and passes merged segments on whole. */
#define PORT_TAKES_MERGED 0x200
/* Its packets leave in the order in which one CPU sends them, whatever the socket. */
#define PORT_KEEPS_ORDER 0x400

struct port {
	shared_u32 ifindex;
	shared_u32 flags;
	/* The address in the first six bytes. */
	shared_u64 mac;
	/* The high bits of the zone of what it switches; zero for a routed port. */
	shared_u32 segment;
	/* The VLAN of untagged frames, on a bridge that filters. */
	shared_u32 pvid;
	/* What xskfw has changed on it; see src/daemon/adjust.rs. */
	shared_u32 adjusted;
	shared_u32 reserved;
};

/* Without the first two, the exit is routed. */
#define EXIT_BRIDGED 0x01
#define EXIT_WIRE 0x02
#define EXIT_KEEPS_TAGS 0x04

/* A way out of the host. */
struct exit {
	/* Six bytes of source address, the port's index plus one, and the flags. */
	shared_u64 way;
	/* As they stand in the frame, and then zeros. */
	shared_u64 tags;
	/* The interface that the host would have sent by. */
	shared_u32 ifindex;
	shared_u32 reserved;
};

struct settings {
	shared_u32 version;
	shared_u32 bucket_count;
	shared_u64 hash_keys[HASH_KEYS];
	/* Added to CLOCK_MONOTONIC, it gives the wall time as it was set when these maps were made. */
	shared_u64 clock_offset;
	/* The CLOCK_MONOTONIC time until which every worker is known to run. */
	shared_u64 alive_until;
	/* Identifies the rules that the stored verdicts came from. */
	shared_u64 rules_fingerprint;
	/* The bits of a packet's mark that its flow's mark replaces. */
	shared_u32 mark_mask;
	/* The latest that were handed out, so that the next process can take others. */
	shared_u16 generation;
	shared_u8 edition;
	/* The configuration has a policy, which `detach` would take away. */
	shared_u8 has_policy;
	/* The end of the helper veth pair that has no AF_XDP sockets. */
	shared_u32 helper_ifindex;
	shared_u8 fail_open;
	/* Whether a judged packet may need translating, or may have been translated, as it leaves the stack. */
	shared_u8 translates;
	/* Tells this instance's stamps on packets from another's. */
	shared_u16 stamp;
	struct port ports[MAX_PORTS];
	struct exit exits[MAX_EXITS];
	/* A port's index plus one, by the low bits of its ifindex. */
	shared_u8 port_of[0x10000];
	/* Routing rules or multipath routes may send a judged packet another way than it was judged for. */
	shared_u64 checks_exits;
};

/* What became of a packet in the programs. */
#define ACTION_WORKER 0
#define ACTION_OFFLOAD 1
#define ACTION_KERNEL 2
#define ACTION_DROP 3
#define ACTION_PASS 4
#define ACTION_CLOSED 5
#define ACTION_COUNT 6

struct action_count {
	__u64 packets;
	__u64 bytes;
};

/* The kinds of key. That of a MAC address is `LOCAL_MAC` plus its port's index. */
#define LOCAL_IPV4 0
#define LOCAL_IPV6 1
/* The index of an interface that stands on a port. */
#define LOCAL_INTERFACE 2
#define LOCAL_MAC 3

struct local_address {
	__u8 address[16];
	__u64 kind;
};

/*
 * A ticket names a flow and a direction while a packet crosses the host's stack: twice the slot, plus the
 * direction, plus one. Zero is no flow.
 */
/* Set in the ticket of a packet that a worker must see again as it leaves. */
#define TICKET_RETURNS 0x40000000

#define EGRESS_NOTES 0x10000
/* Where a caught frame holds its note's serial: in the last four bytes of the source address. */
#define EGRESS_SERIAL_AT 8

/* What a frame that was caught on its way out cannot carry itself. */
struct egress_note {
	shared_u32 serial;
	shared_u32 mark;
	shared_u32 priority;
	shared_u32 ticket;
	/* The bytes that the serial replaced. */
	shared_u32 replaced;
	shared_u8 port;
	/* A worker has inspected it already. */
	shared_u8 judged;
	/* The interface that it came into the host by; zero if the host made it. */
	shared_u32 ingress;
	shared_u32 reserved;
};

/* Where a frame goes that a worker sends through the helper. */
#define HANDBACK_STACK 1
#define HANDBACK_PORT 2
/* Out of the interface whose index stands in `ticket`, once the kernel has found the next hop's address. */
#define HANDBACK_RESOLVE 3

/* Follows the frame. */
struct handback {
	__u32 mark;
	__u32 priority;
	__u32 ticket;
	__u8 port;
	__u8 target;
	__u16 stamp;
	/* For a copy of the frame as it leaves. */
	__u32 path;
};

#define HANDBACK_WORDS 5
#define MERGED_NOTES 0x4000

/* Takes its place for merged segments, which cannot be shortened. They hold the serial as a caught frame does. */
struct merged_note {
	shared_u32 serial;
	shared_u32 replaced;
	shared_u32 handback[HANDBACK_WORDS];
	shared_u32 reserved;
};

struct tap {
	shared_u64 listening;
	/* Frames whose copies found no room, by port and direction. */
	shared_u64 lost[MAX_PORTS][2];
};

/* Enough for a packet that the device will cut into segments. */
#define MAX_COPIED (0x10000 + 32)

/* Why a frame was dropped. The workers' reasons count up from the last. */
#define COPY_DROPPED_FLOW 1
#define COPY_CLOSED 2
#define COPY_DENIED_FLOW 3
#define COPY_WORKER_REASONS 4

/* The frame's bytes follow it. */
struct frame_copy {
	/* CLOCK_MONOTONIC. */
	__u64 time;
	__u32 len;
	/* A VLAN tag that the device will insert, as it will stand in the frame. */
	__u16 tag[2];
	/* How much of the payload each frame will take, if the device is to cut it up. */
	__u32 segment_len;
	__u8 port;
	__u8 outbound;
	__u8 path;
	__u8 dropped;
};
