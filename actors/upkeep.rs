//! The Supervisor's periodic looks at the queue. They stop while the pool has nothing to do.

use std::time::Duration;

use crate::clock::Time;
use crate::engine::SharedTask;
use crate::history::History;
use crate::policy::{Load, Scaler};
use crate::queue::Queue;
use crate::settings::Settings;

pub(super) struct Upkeep {
    stuck_after: Duration,
    idle_timeout: Duration,
    next_stuck_check: Time,
    activity_seen: u64,
    autoscaling: Option<Autoscaling>,
}

struct Autoscaling {
    scaler: Scaler,
    interval: Duration,
    next_look: Time,
    activity_seen: u64,
    /// The count and total of the waits, and of the runs, at the last look.
    totals: [(u64, u128); 2],
}

impl Upkeep {
    pub(super) fn new(settings: &Settings) -> Self {
        let autoscaling = settings.autoscale.map(|autoscale| Autoscaling {
            scaler: Scaler::new(autoscale),
            interval: autoscale.interval,
            next_look: Time::NEVER,
            activity_seen: 0,
            totals: Default::default(),
        });
        let Settings { stuck_after, idle_timeout, .. } = *settings;
        Upkeep { stuck_after, idle_timeout, next_stuck_check: Time::NEVER, activity_seen: 0, autoscaling }
    }

    /// Does whatever is due, and returns when to be called next.
    pub(super) fn look(&mut self, queue: &mut Queue<SharedTask>, history: &History, now: Time) -> Time {
        if self.next_stuck_check <= now || self.next_stuck_check == Time::NEVER {
            let is_active = queue.watch_activity(&mut self.activity_seen);
            self.next_stuck_check = if is_active { queue.report_stuck(self.stuck_after, now) } else { Time::NEVER };
        }
        let sizing = match &mut self.autoscaling {
            Some(autoscaling) => autoscaling.look(queue, now),
            None => queue.retire_idle(self.idle_timeout, now),
        };
        sizing.min(self.next_stuck_check).min(history.keep_sampling(queue, now))
    }
}

impl Autoscaling {
    fn look(&mut self, queue: &mut Queue<SharedTask>, now: Time) -> Time {
        if self.next_look <= now {
            let size = self.scaler.size_for(Self::load(&mut self.totals, queue), now);
            if size != queue.crew().size() {
                queue.scale_to(size);
            }
        } else if self.next_look != Time::NEVER {
            return self.next_look;
        }
        let can_shrink = queue.crew().size() > (*queue.size_range().start()).max(1);
        let goes_on = can_shrink || queue.watch_activity(&mut self.activity_seen);
        self.next_look = if goes_on { now.after(self.interval) } else { Time::NEVER };
        self.next_look
    }

    fn load(totals: &mut [(u64, u128); 2], queue: &Queue<SharedTask>) -> Load {
        let counts = queue.crew().all_counts();
        let latest = [&counts.wait_time, &counts.run_time].map(|histogram| (histogram.count, histogram.total_nanos));
        let before = std::mem::replace(totals, latest);
        let means =
            [0, 1].map(|kind| (latest[kind].1 - before[kind].1).checked_div((latest[kind].0 - before[kind].0).into()));
        let latency = means.into_iter().flatten().reduce(|wait, run| wait + run);
        Load {
            workers: queue.crew().size(),
            range: queue.size_range().into_inner(),
            waiting: queue.waiting_for_a_worker(),
            running: queue.crew().running(),
            latency: latency.map(|nanos| Duration::from_nanos(nanos as u64)),
        }
    }
}
