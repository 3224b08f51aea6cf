//! Stops one slot's run from another thread. ONNX Runtime looks at the flag between operators.

use std::cell::OnceCell;
use std::sync::Arc;

use ort::AsPointer;
use ort::session::RunOptions;

thread_local! {
    static OF_THIS_THREAD: OnceCell<Interrupt> = const { OnceCell::new() };
}

#[derive(Clone)]
pub struct Interrupt(Arc<RunOptions>);

impl Interrupt {
    pub fn new() -> ort::Result<Self> {
        RunOptions::new().map(|options| Self(Arc::new(options)))
    }

    /// Every later run on this thread can be stopped by it.
    pub fn govern_this_thread(&self) {
        OF_THIS_THREAD.with(|cell| _ = cell.set(self.clone()));
    }

    /// While it is raised, runs fail.
    pub fn set(&self, raised: bool) {
        if raised { self.0.terminate() } else { self.0.unterminate() }.expect("it only sets a flag");
    }

    /// Valid for as long as this thread lives. Null where no interrupt governs it.
    pub fn run_options() -> *const ort::sys::OrtRunOptions {
        OF_THIS_THREAD.with(|cell| cell.get().map_or(std::ptr::null(), |interrupt| interrupt.0.ptr()))
    }
}
