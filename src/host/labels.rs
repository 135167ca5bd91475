//! Conntrack gives its entries room for labels only while some rule uses them.

use std::io;

use libc::{NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END, NFNL_SUBSYS_NFTABLES};
use netlink_packet_core::NLM_F_CREATE;

use super::netlink::{Request, Socket, family_header};

/// Holds a rule that does, in a chain that no packet enters. The kernel removes it with the socket.
pub struct Labels {
    _owner: Socket,
}

impl Labels {
    pub fn switch_on() -> io::Result<Self> {
        // Attribute numbers are from linux/netfilter/nf_tables.h.
        const OWNED: u32 = 2;
        let (name, first_register) = (format!("xskfw-labels-{}", std::process::id()), 1u32.to_be_bytes());
        let new = |command: i32| {
            let header = family_header::<4>(libc::NFPROTO_INET);
            Request::new((NFNL_SUBSYS_NFTABLES << 8 | command) as u16, NLM_F_CREATE, &header).text(1, &name)
        };
        let border = |kind: i32| Request::new(kind as u16, 0, &[0, 0, 0, NFNL_SUBSYS_NFTABLES as u8]);
        let load = |data: Request| data.attr(1, first_register).nest(2, |value| value.attr(1, [0; 16]));
        let set_labels =
            |data: Request| data.attr(2, (libc::NFT_CT_LABELS as u32).to_be_bytes()).attr(4, first_register);
        let expressions = |list: Request| {
            list.nest(1, |each| each.text(1, "immediate").nest(2, load))
                .nest(1, |each| each.text(1, "ct").nest(2, set_labels))
        };
        let batch = [
            border(NFNL_MSG_BATCH_BEGIN),
            new(libc::NFT_MSG_NEWTABLE).attr(2, OWNED.to_be_bytes()),
            new(libc::NFT_MSG_NEWCHAIN).text(3, "unused"),
            new(libc::NFT_MSG_NEWRULE).text(2, "unused").nest(4, expressions),
            border(NFNL_MSG_BATCH_END),
        ];
        let mut socket = Socket::open(libc::NETLINK_NETFILTER)?;
        socket.send(&batch.each_ref().map(Request::bytes).concat())?;
        socket.pending()?.into_iter().flatten().try_for_each(|refusal| refusal.outcome())?;
        Ok(Self { _owner: socket })
    }
}
