//! A line chart whose vertical axis starts at zero.

use maud::{Markup, html};

const SIZE: (f64, f64) = (480.0, 190.0);
const LEFT: f64 = 66.0;
const RIGHT: f64 = 14.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 26.0;
/// As many as the style has colours.
pub const MOST_LINES: usize = 6;
/// A longer line keeps the highest point of each stretch.
const MOST_POINTS: usize = 300;

pub struct Line {
    pub name: String,
    pub points: Vec<Point>,
}

pub struct Point {
    pub x: f64,
    pub y: f64,
    /// Makes it a dot: its class, and what it says when pointed at.
    pub mark: Option<(&'static str, String)>,
}

/// `x_label` and `y_label` spell a value of their axis.
pub fn draw(
    title: &str,
    lines: &[Line],
    x_label: impl Fn(f64) -> String,
    y_label: impl Fn(f64) -> String,
) -> Markup {
    let is_finite = |point: &&Point| point.x.is_finite() && point.y.is_finite();
    let points = || lines.iter().flat_map(|line| &line.points).filter(is_finite);
    let (first, last) =
        points().fold((f64::MAX, f64::MIN), |(low, high), point| (low.min(point.x), high.max(point.x)));
    let step = tick(points().map(|point| point.y).fold(0.0, f64::max));
    let x = |value: f64| {
        LEFT + if last > first { (value - first) / (last - first) } else { 0.5 } * (SIZE.0 - LEFT - RIGHT)
    };
    let y = |value: f64| SIZE.1 - BOTTOM - value.max(0.0) / (4.0 * step) * (SIZE.1 - TOP - BOTTOM);
    let at = |value: f64| format!("{value:.1}");
    html! {
        figure.card {
            figcaption { (title) }
            svg.plot viewBox={ "0 0 " (SIZE.0) " " (SIZE.1) } role="img" aria-label=(title) {
                @for level in (0..=4).map(|ticks| f64::from(ticks) * step) {
                    line.grid x1=(LEFT) x2=(SIZE.0 - RIGHT) y1=(at(y(level))) y2=(at(y(level))) {}
                    text x=(LEFT - 8.0) y=(at(y(level) + 4.0)) text-anchor="end" { @if level > 0.0 { (y_label(level)) } @else { "0" } }
                }
                @if last > first {
                    text x=(LEFT) y=(SIZE.1 - 7.0) { (x_label(first)) }
                    text x=(SIZE.0 - RIGHT) y=(SIZE.1 - 7.0) text-anchor="end" { (x_label(last)) }
                }
                @for (number, line) in lines.iter().enumerate() {
                    @let stretches = line.points.chunks(line.points.len().div_ceil(MOST_POINTS).max(1));
                    @let kept: Vec<_> = stretches.filter_map(|stretch| stretch.iter().filter(is_finite).max_by(|a, b| a.y.total_cmp(&b.y))).collect();
                    polyline class={ "series s" (number) } points={ @for point in &kept { (at(x(point.x))) "," (at(y(point.y))) " " } } {}
                    @for point in kept {
                        @if let Some((class, words)) = &point.mark { circle class=(class) cx=(at(x(point.x))) cy=(at(y(point.y))) r="4" { title { (words) } } }
                    }
                }
            }
            @if lines.len() > 1 {
                p.legend { @for (number, line) in lines.iter().enumerate() { span class={ "s" (number) } { (line.name) } } }
            }
        }
    }
}

/// A round step, of which four reach `highest`.
fn tick(highest: f64) -> f64 {
    let least = if highest > 0.0 { highest / 4.0 } else { 1.0 };
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.5]
        .map(|factor| factor * power)
        .into_iter()
        .find(|&step| step >= least)
        .unwrap_or(10.0 * power)
}
