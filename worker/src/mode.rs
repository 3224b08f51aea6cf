//! Whether a worker takes jobs.

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Ready,
    Draining,
    /// Draining because the process is ending, so there is no way back.
    Stopping,
}

#[derive(Default)]
pub struct Mode(watch::Sender<Stage>);

impl Mode {
    /// Never goes back a stage.
    pub fn advance(&self, to: Stage) {
        self.0.send_modify(|stage| *stage = to.max(*stage));
    }

    /// False if the worker is stopping.
    pub fn resume(&self) -> bool {
        let resumes = *self.0.borrow() != Stage::Stopping;
        if resumes {
            self.0.send_replace(Stage::Ready);
        }
        resumes
    }

    pub fn is_draining(&self) -> bool {
        *self.0.borrow() != Stage::Ready
    }

    pub async fn until_draining_is(&self, wanted: bool) {
        // It cannot fail while this holds the sender.
        let _ = self.0.subscribe().wait_for(|stage| (*stage != Stage::Ready) == wanted).await;
    }

    /// Gives `work` up when a drain begins. Work that need not wait is done regardless.
    pub async fn unless_draining<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.until_draining_is(true) => None,
        }
    }
}
