//! Worker processes and attached ones. This executable is also the workers, and the odd parent.

#[cfg(unix)]
mod attaching;
#[cfg(unix)]
mod crashing;
#[cfg(unix)]
mod jobs;
#[cfg(unix)]
mod protocol;
#[cfg(unix)]
mod running;
#[allow(dead_code, reason = "shared with the other suites")]
#[path = "../pool/support.rs"]
mod support;

/// Lists a module's tests, for there is no `#[test]` without the standard harness.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(; needing python: $($ignored:ident),*)? $(,)?) => {
        pub fn all() -> Vec<libtest_mimic::Trial> {
            let trial = |name: &str, test: fn()| libtest_mimic::Trial::test(name, move || { test(); Ok(()) });
            vec![
                $(trial(stringify!($test), $test),)*
                $($(trial(stringify!($ignored), $ignored).with_ignored_flag(true),)*)?
            ]
        }
    };
}

#[cfg(unix)]
fn main() {
    actix_workpool::serve_if_worker(jobs::registry(), jobs::Scratch::open);
    crashing::play_any_role();
    let all = [running::all(), crashing::all(), attaching::all(), protocol::all()];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), all.into_iter().flatten().collect()).exit();
}

#[cfg(not(unix))]
fn main() {}
