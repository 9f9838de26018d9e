//! Callers that block their thread, beside rayon's blocking calls.

use crate::contenders::{Rayon, start_pool};
use crate::harness::{Contender, Contenders};
use crate::work::Work;

const CALLS: u64 = 100;

pub const ALL: [(&str, Contenders); 3] = [
    ("blocking, round trip", round_trip),
    ("blocking, broadcast to 2 workers", || broadcast(2)),
    ("blocking, broadcast to 20 workers", || broadcast(20)),
];

pub const COMPARISONS: [(&str, &[&str]); 2] = [("wait", &["rayon install"]), ("broadcast", &["rayon broadcast"])];

fn calling(name: &'static str, call: impl Fn(Work) -> Vec<u64> + 'static) -> Contender {
    let check = move |work: Work| assert!(call(work).iter().all(|&output| output == work.expected()));
    Contender::blocking(name, CALLS, move |cost| cost.add(|| (0..CALLS).map(Work::empty).for_each(&check)))
}

fn round_trip() -> Vec<Contender> {
    let (pool, Rayon(rayon)) = (start_pool(2), Rayon::start(2));
    vec![
        calling("wait", move |work| vec![pool.send(work).wait().unwrap()]),
        calling("rayon install", move |work| vec![rayon.install(|| work.perform())]),
    ]
}

fn broadcast(workers: usize) -> Vec<Contender> {
    let (pool, Rayon(rayon)) = (start_pool(workers), Rayon::start(workers));
    vec![
        calling("broadcast", move |work| pool.broadcast(work).wait().into_values().map(Result::unwrap).collect()),
        calling("rayon broadcast", move |work| rayon.broadcast(|_| work.perform())),
    ]
}
