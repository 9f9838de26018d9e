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

/// The count and the total nanoseconds of the waits, and of the runs.
type Totals = [(u64, u128); 2];

struct Autoscaling {
    scaler: Scaler,
    interval: Duration,
    next_look: Time,
    activity_seen: u64,
    /// At the last look.
    totals: Totals,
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

    fn load(totals: &mut Totals, queue: &Queue<SharedTask>) -> Load {
        let counts = queue.crew().all_counts();
        let latest = [&counts.wait_time, &counts.run_time].map(|histogram| (histogram.count, histogram.total_nanos));
        Load {
            workers: queue.crew().size(),
            range: queue.size_range().into_inner(),
            waiting: queue.waiting_for_a_worker(),
            running: queue.crew().running(),
            latency: latency_between(std::mem::replace(totals, latest), latest),
        }
    }
}

/// The mean wait plus the mean run, as far as there were any.
fn latency_between(before: Totals, after: Totals) -> Option<Duration> {
    let means =
        [0, 1].map(|kind| (after[kind].1 - before[kind].1).checked_div((after[kind].0 - before[kind].0).into()));
    means.into_iter().flatten().reduce(|wait, run| wait + run).map(|nanos| Duration::from_nanos(nanos as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_is_that_of_the_jobs_since_the_last_look() {
        let before = [(2, 900), (1, 500)];
        let nanos = [before, [(4, 960), (1, 500)], [(4, 960), (4, 521)]]
            .map(|after| latency_between(before, after).map(|latency| latency.as_nanos()));
        assert_eq!(nanos, [None, Some(30), Some(37)]);
    }
}
