//! Worker processes and attached ones. This executable is also the workers, and the odd parent.

#[cfg(all(unix, target_pointer_width = "64"))]
mod attaching;
#[cfg(all(unix, target_pointer_width = "64"))]
mod crashing;
#[cfg(all(unix, target_pointer_width = "64"))]
mod jobs;
#[cfg(all(unix, target_pointer_width = "64"))]
mod protocol;
#[cfg(all(unix, target_pointer_width = "64"))]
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

#[cfg(all(unix, target_pointer_width = "64"))]
fn main() {
    actix_workpool::serve_if_worker(jobs::registry(), jobs::Scratch::open);
    crashing::play_any_role();
    let all = [running::all(), crashing::all(), attaching::all(), protocol::all()];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), all.into_iter().flatten().collect()).exit();
}

#[cfg(not(all(unix, target_pointer_width = "64")))]
fn main() {}
