//! Holds the inspection of each packet to its allowance.

use super::allowance::Grant;
use super::{Inspector, Session};
use crate::config::WorkPolicy;
use crate::detect::shared::Overrun;
use crate::detect::{FlowVerdict, Judgement, PacketVerdict};
use crate::flow::effort;
use crate::model::{DropReason, Timestamp, Tuple};

impl Inspector {
    /// A replay that only alerts holds up no traffic, so it has no limits on work or on the rate of alerts.
    #[inline]
    pub(super) fn is_metered(&self) -> bool {
        self.rules.extras.work.per_byte > 0 && (self.mode.blocking || self.mode.live)
    }

    /// Starts to meter the work on `len` bytes of a flow.
    #[inline]
    pub(super) fn start_meter(
        &mut self,
        session: &Session,
        tuple: &Tuple,
        len: usize,
        now: Timestamp,
    ) -> Option<Grant> {
        self.is_metered().then(|| {
            // A capture's clock can go back.
            let elapsed = now.0.saturating_sub(std::mem::replace(&mut self.metered_at, now).0);
            self.lender.pass(elapsed, len as u64);
            self.work.floodgate.pass(elapsed, len as u64);
            let balance = session.0.as_ref().map_or_default(|state| state.balance);
            let earned = i64::from(self.rules.extras.work.per_byte) * len as i64;
            let grant = self.lender.grant(tuple, balance, earned);
            effort::allow(grant.units);
            grant
        })
    }

    /// False if the work was cut short.
    #[inline]
    pub(super) fn stop_meter(&mut self, session: &mut Session, tuple: &Tuple, grant: Grant) -> bool {
        let left = effort::allow(effort::UNLIMITED);
        let balance = self.lender.settle(tuple, grant, effort::unspent(left));
        session.0.iter_mut().for_each(|state| state.balance = balance);
        if left < 0 {
            self.rules.shared.count(Overrun::FlowWork, 1);
        }
        left >= 0
    }

    pub(super) fn drops_at_limit(&self) -> bool {
        self.mode.blocking && self.rules.extras.work.policy == WorkPolicy::Drop
    }

    /// For a packet whose inspection was cut short. What the rules did find still counts.
    #[cold]
    pub(super) fn give_up(&self, judgement: Judgement) -> Judgement {
        let drops = self.drops_at_limit();
        Judgement {
            packet: match judgement.packet {
                PacketVerdict::Accept if drops => PacketVerdict::Drop(DropReason::InspectionLimit),
                verdict => verdict,
            },
            flow: match judgement.flow {
                verdict @ FlowVerdict::Drop { .. } => verdict,
                _ if drops => FlowVerdict::Drop { sid: 0 },
                _ => FlowVerdict::Bypass { sid: 0 },
            },
        }
    }
}
