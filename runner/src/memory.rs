//! Gives the system back what the runner's three allocators would keep for ever.

use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex};

use ort::AsPointer;
use ort::session::{RunOptions, SharedSessionInner};

/// Those on the CPU, each with the name of an output.
static SESSIONS: Mutex<Vec<(Arc<SharedSessionInner>, CString)>> = Mutex::new(Vec::new());

pub fn note(session: &ort::session::Session) {
    let output = session.outputs().first().and_then(|output| CString::new(output.name()).ok());
    SESSIONS.lock().unwrap().extend(output.map(|output| (session.inner(), output)));
}

/// An arena shrinks only at the end of a run, so this makes one that is stopped before it starts.
fn shrink_arena((session, output): &(Arc<SharedSessionInner>, CString)) -> ort::Result<()> {
    let mut options = RunOptions::new()?;
    options.set("memory.enable_memory_arena_shrinkage", "cpu:0")?;
    options.terminate()?;
    let (session, outputs, mut results) = (session.ptr().cast_mut(), [output.as_ptr()], [ptr::null_mut()]);
    // SAFETY: the lists have the stated lengths, and the CPU provider allows concurrent runs.
    unsafe {
        let run = ort::api().Run;
        let status =
            run(session, options.ptr(), ptr::null(), ptr::null(), 0, outputs.as_ptr(), 1, results.as_mut_ptr());
        (ort::api().ReleaseValue)(results[0]);
        ort::Error::result_from_status(status)
    }
}

/// For any thread, at any time. mimalloc gives up only what is this thread's or nobody's.
pub fn give_back() {
    SESSIONS.lock().unwrap().iter().for_each(|session| drop(shrink_arena(session)));
    mimalloc::collect(true);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(keep: usize) -> i32;
        }
        malloc_trim(0);
    }
}
