//! The Ledger: keeps the key table within its time limit.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Context, Handler, Message, MessageResult, Supervised};

use super::alarm::{Alarm, Alarmed};
use crate::LedgerStats;
use crate::clock::Time;
use crate::engine::Engine;

/// Sweeping late only holds memory a little longer: lookups check expiry themselves.
const SWEEP_SLACK: Duration = Duration::from_millis(100);

/// The actor that owns the idempotency table, at [`Pool::ledger`](crate::Pool::ledger).
///
/// Submissions read and write the table on their own threads. The table outlives a restart.
pub struct Ledger {
    engine: Arc<Engine>,
    alarm: Alarm,
}

impl Ledger {
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        Ledger { alarm: Alarm::new(engine.ledger_bell.clone()), engine }
    }
}

impl Actor for Ledger {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.start_alarm(ctx);
    }
}

impl Supervised for Ledger {}

impl Alarmed for Ledger {
    fn alarm(&mut self) -> &mut Alarm {
        &mut self.alarm
    }

    fn on_alarm(&mut self, now: Time, _: &mut Context<Self>) -> Time {
        let next_expiry = self.engine.keys.expire_step(now);
        if next_expiry <= now {
            return now;
        }
        self.engine.keys.shrink();
        next_expiry.after(SWEEP_SLACK)
    }
}

/// Asks the [`Ledger`] for its counts.
#[derive(Clone, Copy, Debug)]
pub struct GetLedgerStats;

impl Message for GetLedgerStats {
    type Result = LedgerStats;
}

impl Handler<GetLedgerStats> for Ledger {
    type Result = MessageResult<GetLedgerStats>;

    fn handle(&mut self, _: GetLedgerStats, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.engine.keys.stats())
    }
}
