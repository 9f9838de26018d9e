//! What each worker is doing. A seat is a worker's place in the pool, and outlives its restarts.

use super::Interruption;
use super::fifo::Ticket;
use super::tally::Runs;
use crate::clock::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    /// No worker, and none wanted.
    Vacant,
    /// A worker is wanted here, or is building its state.
    Starting,
    /// A worker is wanted here, but starts are failing.
    BackingOff,
    /// Running a job or delivering its outcome, for who knows how long.
    Busy,
    /// Awake, and bound to look at the queue before doing anything slow.
    Searching,
    /// Napping while another leads, and bound to look at the queue when the nap ends.
    StandingBy,
    /// Asleep until it is woken.
    Parked,
    /// Has panicked or is being recycled, and is replaced once it has dropped its state.
    Spent,
    /// Takes no more jobs, and is not replaced.
    Retiring,
}

const DUTIES: usize = Duty::Retiring as usize + 1;

pub(crate) struct Run<T> {
    pub(crate) task: T,
    pub(crate) ticket: Ticket,
    pub(crate) started: Time,
    pub(super) deadline: Time,
    pub(super) interruption: Option<Interruption>,
}

#[repr(align(128))]
pub(crate) struct Seat<T> {
    duty: Duty,
    run: Option<Run<T>>,
    parked_since: Time,
    runs: Runs,
    pub(crate) restarts: u64,
    pub(crate) last_failure: Option<(Time, String)>,
}

impl<T> Seat<T> {
    pub(crate) fn duty(&self) -> Duty {
        self.duty
    }

    pub(crate) fn run(&self) -> Option<&Run<T>> {
        self.run.as_ref()
    }
}

pub(crate) struct Crew<T> {
    seats: Vec<Seat<T>>,
    /// How many seats have each duty.
    counts: [usize; DUTIES],
    running: usize,
    /// Woken from the top, so that the same few stay warm and the rest can retire.
    parked: Vec<usize>,
    /// The one searcher that may spin.
    spinner: Option<usize>,
}

impl<T> Crew<T> {
    pub(super) fn new(initial: usize, max: usize) -> Self {
        let seat = |_| Seat {
            duty: Duty::Vacant,
            run: None,
            parked_since: Time::NEVER,
            runs: Runs::default(),
            restarts: 0,
            last_failure: None,
        };
        let mut crew = Crew {
            seats: (0..max).map(seat).collect(),
            counts: [0; DUTIES],
            running: 0,
            parked: Vec::new(),
            spinner: None,
        };
        crew.counts[Duty::Vacant as usize] = max;
        (0..initial).for_each(|seat| crew.assign(seat, Duty::Starting));
        crew
    }

    pub(crate) fn seats(&self) -> &[Seat<T>] {
        &self.seats
    }

    pub(crate) fn count(&self, duty: Duty) -> usize {
        self.counts[duty as usize]
    }

    /// Workers that have built their state and take jobs.
    pub(crate) fn ready(&self) -> usize {
        self.count(Duty::Busy) + self.count(Duty::Searching) + self.count(Duty::StandingBy) + self.count(Duty::Parked)
    }

    pub(crate) fn running(&self) -> usize {
        self.running
    }

    /// How many more jobs could start without waiting for another to end.
    pub(super) fn free_seats(&self) -> usize {
        self.seats.len() - self.running - self.count(Duty::BackingOff)
    }

    pub(crate) fn with_duty(&self, duty: Duty) -> impl Iterator<Item = usize> {
        (0..self.seats.len()).filter(move |&seat| self.seats[seat].duty == duty)
    }

    #[inline]
    pub(super) fn assign(&mut self, seat: usize, duty: Duty) {
        let before = std::mem::replace(&mut self.seats[seat].duty, duty);
        if before == duty {
            return;
        }
        self.counts[before as usize] -= 1;
        self.counts[duty as usize] += 1;
        if self.spinner == Some(seat) {
            self.spinner = None;
        }
        if before == Duty::Parked {
            let position = self.parked.iter().rposition(|&parked| parked == seat);
            self.parked.remove(position.expect("a parked seat is on the stack"));
        }
    }

    pub(super) fn park(&mut self, seat: usize, now: Time) {
        if self.seats[seat].duty != Duty::Parked {
            self.assign(seat, Duty::Parked);
            self.seats[seat].parked_since = now;
            self.parked.push(seat);
        }
    }

    /// Makes the latest sleeper a searcher. Whoever calls this must wake it.
    pub(super) fn rouse(&mut self) -> Option<usize> {
        let seat = *self.parked.last()?;
        self.assign(seat, Duty::Searching);
        Some(seat)
    }

    pub(super) fn longest_parked(&self) -> Option<(usize, Time)> {
        self.parked.first().map(|&seat| (seat, self.seats[seat].parked_since))
    }

    pub(super) fn has_spinner(&self) -> bool {
        self.spinner.is_some()
    }

    pub(super) fn claim_spin(&mut self, seat: usize) -> bool {
        *self.spinner.get_or_insert(seat) == seat
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, seat: usize, run: Run<T>) {
        self.assign(seat, Duty::Busy);
        self.seats[seat].run = Some(run);
        self.running += 1;
    }

    #[inline(always)]
    pub(super) fn end(&mut self, seat: usize) -> Option<Run<T>> {
        let run = self.seats[seat].run.take()?;
        self.running -= 1;
        Some(run)
    }

    #[inline]
    pub(super) fn counts_of(&mut self, seat: usize) -> &mut Runs {
        &mut self.seats[seat].runs
    }

    pub(crate) fn all_runs(&self) -> Runs {
        self.seats.iter().map(|seat| &seat.runs).fold(Runs::default(), Runs::plus)
    }

    pub(super) fn runs_mut(&mut self) -> impl Iterator<Item = &mut Run<T>> {
        self.seats.iter_mut().filter_map(|seat| seat.run.as_mut())
    }

    pub(super) fn record_failure(&mut self, seat: usize, cause: String, now: Time) {
        self.seats[seat].restarts += 1;
        self.seats[seat].last_failure = Some((now, cause));
    }
}
