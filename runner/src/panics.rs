//! A panic ends the runner, unless it is in code that only reads a user's file.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// A runner with a dead slot would hold its jobs for ever; a dead runner's jobs are run again.
pub fn end_the_process() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        if !IS_CONTAINED.get() {
            crate::engine::exit_now(101)
        }
    }));
}

/// `None` if `work` panics. It must hold no lock.
pub fn contained<T>(work: impl FnOnce() -> T) -> Option<T> {
    IS_CONTAINED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(false);
    outcome.ok()
}
