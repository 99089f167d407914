//! Settlements by hour, as inline SVG. Widths are percentages, so it fits any screen without scaling its text.

use adcp_ledger_core::Overview;
use jiff::Timestamp;
use maud::{Markup, html};

use super::parts::number;

const HOURS: i64 = 24;
const PLOT_HEIGHT: f64 = 168.0;

/// The top of the scale: at least `most`, and twice a round number.
fn ceiling(most: u64) -> u64 {
    let steps = (0..18).flat_map(|power| [1, 2, 3, 4, 5].map(|digit| 2 * digit * 10_u64.pow(power)));
    steps.into_iter().find(|step| *step >= most).unwrap_or(most)
}

pub(super) fn settlements(overview: &Overview) -> Markup {
    let first = overview.now.as_second() / 3600 - (HOURS - 1);
    let bars: Vec<_> = (first..first + HOURS)
        .map(|hour| {
            let tally = overview.hours.iter().find(|it| it.hour.as_second() / 3600 == hour);
            let label = Timestamp::from_second(hour * 3600).unwrap_or_default().strftime("%H:%M").to_string();
            (hour, label, tally.map_or((0, 0), |it| (it.completed, it.without_effect)))
        })
        .collect();
    let top = ceiling(bars.iter().map(|(.., (done, not))| done + not).max().unwrap_or_default());
    // One failure among thousands still shows.
    let height = |n: u64| if n == 0 { 0.0 } else { (n as f64 / top as f64 * PLOT_HEIGHT).round().max(2.0) };
    let percent = |slots: f64| format!("{:.2}%", slots * 100.0 / HOURS as f64);
    html! {
        figure.chart {
            svg width="100%" height=(PLOT_HEIGHT + 24.0) role="img" aria-label="Settlements in each of the last 24 hours" {
                @for level in [0, top / 2, top] {
                    @let y = PLOT_HEIGHT - height(level);
                    line x1="0" x2="100%" y1=(y) y2=(y) {}
                    text x="-8" y=(y + 4.0) text-anchor="end" { (number(level)) }
                }
                @for (slot, (hour, label, (done, not))) in (0..).map(f64::from).zip(&bars) {
                    @let (x, width, base) = (percent(slot + 0.14), percent(0.72), PLOT_HEIGHT - height(*done));
                    g {
                        title { (label) " UTC: " (number(*done)) " completed, " (number(*not)) " without effect" }
                        rect.good x=(x) width=(width) y=(base) height=(height(*done)) {}
                        rect.plain x=(x) width=(width) y=(base - height(*not)) height=(height(*not)) {}
                    }
                    @if hour % 4 == 0 {
                        text x=(percent(slot + 0.5)) y=(PLOT_HEIGHT + 19.0) text-anchor="middle" { (label) }
                    }
                }
            }
            figcaption {
                span.key.good { "Completed" } span.key.plain { "Failed, rejected or canceled" } span.faint { "Hours in UTC" }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_scale_is_round_and_holds_the_tallest_bar() {
        assert_eq!([0, 2, 3, 11, 101, 780].map(super::ceiling), [2, 2, 4, 20, 200, 800]);
    }
}
