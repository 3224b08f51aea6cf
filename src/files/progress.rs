//! Rows done, their rate and the time left, on a terminal.

use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanFloatCount, ProgressBar, ProgressFinish, ProgressStyle};

const REDRAW: Duration = Duration::from_millis(200);

pub struct Progress {
    bar: ProgressBar,
    unit: &'static str,
    drawn: Instant,
}

impl Progress {
    /// Without a `total` there is no bar and no time left. Hide it when results go to the terminal too.
    pub fn new(total: Option<u64>, shown: bool) -> Self {
        let bar = if shown { ProgressBar::no_length() } else { ProgressBar::hidden() };
        total.into_iter().for_each(|total| bar.set_length(total));
        let template = if total.is_some() { "{wide_bar} {percent}% {msg}, {eta} left" } else { "{spinner} {msg}" };
        let style = ProgressStyle::with_template(template).expect("both templates are valid");
        bar.enable_steady_tick(REDRAW);
        Self {
            bar: bar.with_style(style).with_message("starting").with_finish(ProgressFinish::AndClear),
            unit: "rows",
            drawn: Instant::now(),
        }
    }

    pub fn of(unit: &'static str, total: usize) -> Self {
        Self { unit, ..Self::new(Some(total as u64), total > 0) }
    }

    /// `earlier` of the rows were done by an earlier run, and do not count in the rate.
    pub fn set(&mut self, position: u64, rows: usize, earlier: usize) {
        if self.drawn.elapsed() < REDRAW {
            return;
        }
        self.drawn = Instant::now();
        self.bar.set_position(position);
        if rows == earlier {
            self.bar.reset_eta();
            self.bar.reset_elapsed();
        }
        let rate = (rows - earlier) as f64 / self.bar.elapsed().max(REDRAW).as_secs_f64();
        self.bar.set_message(format!(
            "{} {}, {}/s",
            HumanCount(rows as u64),
            self.unit,
            HumanFloatCount((rate * 10.0).round() / 10.0)
        ));
    }
}
