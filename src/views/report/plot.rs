//! Draws a line chart. All lengths are in SVG units.

use std::collections::BTreeSet;

use maud::{Markup, html};

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 190.0;
const LEFT_MARGIN: f64 = 66.0;
const RIGHT_MARGIN: f64 = 14.0;
const TOP_MARGIN: f64 = 10.0;
const BOTTOM_MARGIN: f64 = 26.0;
/// The vertical axis has this many steps.
const TICKS: u32 = 4;
/// The style sheet has this many colours for lines.
pub const MOST_LINES: usize = 6;
pub const LINE_CLASSES: [&str; MOST_LINES] = ["s0", "s1", "s2", "s3", "s4", "s5"];
/// A longer line is cut into stretches, and keeps the highest point of each.
const MOST_POINTS: usize = 300;

pub struct PlotLine {
    pub name: String,
    pub points: Vec<PlotPoint>,
}

pub struct PlotPoint {
    pub x: f64,
    pub y: f64,
    pub dot: Option<PlotDot>,
}

/// A mark that makes one point stand out from its line.
pub struct PlotDot {
    /// The CSS class that gives the dot its colour.
    pub class: &'static str,
    /// What the dot says when it is pointed at.
    pub words: String,
}

/// A stretch of the horizontal axis that is tinted. One with no width is drawn as a line.
pub struct PlotBand {
    pub from: f64,
    pub to: f64,
    /// The CSS class that gives the band its colour.
    pub class: &'static str,
    /// What that colour stands for.
    pub legend: &'static str,
    /// What the band says when it is pointed at.
    pub words: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PlotShape {
    Lines,
    Dots,
}

impl PlotPoint {
    fn is_finite(&self) -> bool {
        self.x.is_finite() && self.y.is_finite()
    }
}

/// Turns the values of points into positions in the picture.
struct PlotScale {
    first_x: f64,
    last_x: f64,
    lowest_y: f64,
    /// The difference in value between two ticks of the vertical axis.
    tick_step: f64,
}

impl PlotScale {
    fn fitting(lines: &[PlotLine], bands: &[PlotBand]) -> Self {
        let mut first_x = f64::MAX;
        let mut last_x = f64::MIN;
        let mut highest_y = 0.0_f64;
        for point in lines.iter().flat_map(|line| &line.points).filter(|point| point.is_finite()) {
            first_x = first_x.min(point.x);
            last_x = last_x.max(point.x);
            highest_y = highest_y.max(point.y);
        }
        for band in bands {
            first_x = first_x.min(band.from);
            last_x = last_x.max(band.to);
        }
        Self { first_x, last_x, lowest_y: 0.0, tick_step: tick_step(highest_y) }
    }

    /// Returns a scale whose vertical axis starts at a round value just below the lowest point.
    fn close_to(lines: &[PlotLine]) -> Self {
        let heights = || {
            lines.iter().flat_map(|line| &line.points).filter(|point| point.is_finite()).map(|point| point.y)
        };
        let lowest = heights().reduce(f64::min).unwrap_or_default();
        let highest = heights().reduce(f64::max).unwrap_or_default();
        // One tick is spare, because the axis may start almost a whole tick below the lowest point.
        let tick_step = tick_step((highest - lowest) * f64::from(TICKS) / f64::from(TICKS - 1));
        Self { lowest_y: (lowest / tick_step).floor() * tick_step, tick_step, ..Self::fitting(lines, &[]) }
    }

    fn has_width(&self) -> bool {
        self.last_x > self.first_x
    }

    fn x(&self, value: f64) -> f64 {
        let share =
            if self.has_width() { (value - self.first_x) / (self.last_x - self.first_x) } else { 0.5 };
        LEFT_MARGIN + share * (WIDTH - LEFT_MARGIN - RIGHT_MARGIN)
    }

    fn y(&self, value: f64) -> f64 {
        let share = (value - self.lowest_y).max(0.0) / (f64::from(TICKS) * self.tick_step);
        HEIGHT - BOTTOM_MARGIN - share * (HEIGHT - TOP_MARGIN - BOTTOM_MARGIN)
    }
}

/// `x_label` and `y_label` put a value of their axis into words.
pub fn draw(
    title: &str,
    lines: &[PlotLine],
    x_label: impl Fn(f64) -> String,
    y_label: impl Fn(f64) -> String,
) -> Markup {
    draw_over(title, lines, &[], x_label, y_label)
}

/// Draws as [`draw`] does, over some `bands`. A later band covers an earlier one.
pub fn draw_over(
    title: &str,
    lines: &[PlotLine],
    bands: &[PlotBand],
    x_label: impl Fn(f64) -> String,
    y_label: impl Fn(f64) -> String,
) -> Markup {
    let scale = PlotScale::fitting(lines, bands);
    let ends = if scale.has_width() { vec![scale.first_x, scale.last_x] } else { Vec::new() };
    let x_ticks = ends.into_iter().map(|x| (x, x_label(x))).collect();
    figure(title, lines, bands, &PlotAxes { scale, x_ticks, y_label: &y_label }, PlotShape::Lines)
}

/// Draws so that small differences show. `x_ticks` has the labels of the horizontal axis, by their values.
pub fn draw_close(title: &str, lines: &[PlotLine], x_ticks: Vec<(f64, String)>, shape: PlotShape) -> Markup {
    let y_label = |y: f64| match y as f32 {
        y if (1e-4..1e7).contains(&y.abs()) => y.to_string(),
        y => format!("{y:e}"),
    };
    figure(
        title,
        lines,
        &[],
        &PlotAxes { scale: PlotScale::close_to(lines), x_ticks, y_label: &y_label },
        shape,
    )
}

struct PlotAxes<'a> {
    scale: PlotScale,
    x_ticks: Vec<(f64, String)>,
    y_label: &'a dyn Fn(f64) -> String,
}

fn figure(
    title: &str,
    lines: &[PlotLine],
    bands: &[PlotBand],
    axes: &PlotAxes<'_>,
    shape: PlotShape,
) -> Markup {
    let PlotAxes { scale, x_ticks, y_label } = axes;
    let legends: BTreeSet<_> = bands.iter().map(|band| (band.legend, band.class)).collect();
    html! {
        figure.card {
            figcaption { (title) }
            svg.plot viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for band in bands { (draw_band(band, scale)) }
                @for tick in 0..=TICKS {
                    @let level = scale.lowest_y + f64::from(tick) * scale.tick_step;
                    @let y = scale.y(level);
                    line.grid x1=(LEFT_MARGIN) x2=(WIDTH - RIGHT_MARGIN) y1=(rounded(y)) y2=(rounded(y)) {}
                    text x=(LEFT_MARGIN - 8.0) y=(rounded(y + 4.0)) text-anchor="end" {
                        @if level.abs() > scale.tick_step / 2.0 { (y_label(level)) } @else { "0" }
                    }
                }
                @for (x, label) in x_ticks {
                    @let anchor = if *x <= scale.first_x { "start" } else if *x >= scale.last_x { "end" } else { "middle" };
                    text x=(rounded(scale.x(*x))) y=(HEIGHT - 7.0) text-anchor=(anchor) { (label) }
                }
                @for (number, line) in lines.iter().enumerate() {
                    (draw_line(number, line, scale, shape))
                }
            }
            @if !legends.is_empty() {
                p.legend { @for (legend, class) in legends { span class=(class) { (legend) } } }
            }
            @if lines.len() > 1 {
                p.legend {
                    @for (number, line) in lines.iter().enumerate() {
                        span class={ "s" (number) } { (line.name) }
                    }
                }
            }
        }
    }
}

fn draw_band(band: &PlotBand, scale: &PlotScale) -> Markup {
    let left = scale.x(band.from);
    let bottom = HEIGHT - BOTTOM_MARGIN;
    html! {
        @if band.to > band.from {
            rect class={ "band " (band.class) } x=(rounded(left)) y=(TOP_MARGIN)
                width=(rounded((scale.x(band.to) - left).max(1.0))) height=(bottom - TOP_MARGIN) {
                title { (band.words) }
            }
        } @else {
            line class={ "mark " (band.class) } x1=(rounded(left)) x2=(rounded(left)) y1=(TOP_MARGIN) y2=(bottom) {
                title { (band.words) }
            }
        }
    }
}

/// `number` chooses the line's colour.
fn draw_line(number: usize, line: &PlotLine, scale: &PlotScale, shape: PlotShape) -> Markup {
    let points = thinned(&line.points);
    let coordinates: String = points
        .iter()
        .map(|point| format!("{},{} ", rounded(scale.x(point.x)), rounded(scale.y(point.y))))
        .collect();
    html! {
        @if shape == PlotShape::Lines { polyline class={ "series s" (number) } points=(coordinates) {} }
        @for point in points {
            @if let Some(dot) = &point.dot {
                circle class=(dot.class) cx=(rounded(scale.x(point.x))) cy=(rounded(scale.y(point.y))) r="4" {
                    title { (dot.words) }
                }
            }
        }
    }
}

/// Returns at most [`MOST_POINTS`] finite points, among which are all the peaks.
fn thinned(points: &[PlotPoint]) -> Vec<&PlotPoint> {
    let stretch_length = points.len().div_ceil(MOST_POINTS).max(1);
    let mut kept = Vec::new();
    for stretch in points.chunks(stretch_length) {
        let finite = stretch.iter().filter(|point| point.is_finite());
        kept.extend(finite.max_by(|a, b| a.y.total_cmp(&b.y)));
    }
    kept
}

fn rounded(position: f64) -> String {
    format!("{position:.1}")
}

/// Returns a round step, of which [`TICKS`] reach `highest`.
fn tick_step(highest: f64) -> f64 {
    let least = if highest > 0.0 { highest / f64::from(TICKS) } else { 1.0 };
    let power_of_ten = 10_f64.powf(least.log10().floor());
    for factor in [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.5] {
        if factor * power_of_ten >= least {
            return factor * power_of_ten;
        }
    }
    10.0 * power_of_ten
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_ticks_reach_the_highest_value() {
        assert_eq!(tick_step(100.0), 25.0);
        assert_eq!(tick_step(101.0), 30.0);
        assert_eq!(tick_step(35.0), 10.0);
        assert_eq!(tick_step(0.0), 1.0);
    }

    #[test]
    fn a_thinned_line_keeps_its_peak_and_drops_what_is_not_a_number() {
        let mut points: Vec<_> =
            (0..3000).map(|x| PlotPoint { x: f64::from(x), y: 1.0, dot: None }).collect();
        points[1234].y = 9.0;
        points[2000].y = f64::NAN;
        let kept = thinned(&points);
        assert_eq!(kept.len(), MOST_POINTS);
        assert!(kept.iter().any(|point| point.y == 9.0));
        assert!(kept.iter().all(|point| point.is_finite()));
    }
}
