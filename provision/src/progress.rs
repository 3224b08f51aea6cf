//! Progress on stderr: a bar on a terminal, one line elsewhere.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// Smaller transfers are over before anyone could read of them.
const WORTH_SHOWING: u64 = 1 << 20;

pub fn bytes_bar(doing: String, total: u64) -> ProgressBar {
    if total < WORTH_SHOWING {
        return ProgressBar::hidden();
    }
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}").expect("the template is valid");
    let bar = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        tracing::info!("{doing} ({})", HumanBytes(total));
    }
    bar.with_message(doing)
}
