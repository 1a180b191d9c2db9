//! An experiment's results, as a CSV file and a plot.

use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use tidewell::Result;

/// These stay apart for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
];
const PANEL_HEIGHT: u32 = 300;
const WIDTH: u32 = 1100;

pub struct Chart {
    title: String,
    panels: Vec<Panel>,
}

struct Panel {
    /// What is measured, with its unit, and what it is measured against.
    measure: String,
    against: String,
    points: Vec<Point>,
}

struct Point {
    series: String,
    x: String,
    y: f64,
}

fn distinct<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    texts.fold(Vec::new(), |mut seen, text| {
        seen.extend((!seen.contains(&text)).then_some(text));
        seen
    })
}

/// About three significant digits.
fn short(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) };
    let text = format!("{value:.*}", decimals as usize);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_string() } else { text }
}

/// A count such as `10k` or `4M`.
pub fn count(number: u64) -> String {
    match number {
        1_000_000.. => format!("{}M", short(number as f64 / 1e6)),
        1000.. => format!("{}k", short(number as f64 / 1e3)),
        _ => number.to_string(),
    }
}

impl Chart {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), panels: Vec::new() }
    }

    /// Records one figure, and shows it on stderr as progress.
    pub fn add(&mut self, measure: &str, against: &str, series: &str, x: impl ToString, y: f64) {
        eprintln!("{measure} | {against} = {} | {series} | {}", x.to_string(), short(y));
        let found = self.panels.iter().position(|panel| panel.measure == measure && panel.against == against);
        let index = found.unwrap_or_else(|| {
            self.panels.push(Panel { measure: measure.to_string(), against: against.to_string(), points: Vec::new() });
            self.panels.len() - 1
        });
        self.panels[index].points.push(Point { series: series.to_string(), x: x.to_string(), y });
    }

    /// Writes `path` with each of the two extensions.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut csv = "measure,against,series,x,y\n".to_string();
        for Panel { measure, against, points } in &self.panels {
            csv.extend(
                points
                    .iter()
                    .map(|Point { series, x, y }| format!("{measure:?},{against:?},{series:?},{x:?},{}\n", short(*y))),
            );
        }
        std::fs::write(path.with_extension("csv"), csv)?;

        let across = if self.panels.iter().any(|panel| panel.points.len() > 14) { 1 } else { self.panels.len().min(2) };
        let (down, svg) = (self.panels.len().div_ceil(across), path.with_extension("svg"));
        let page = SVGBackend::new(&svg, (WIDTH, down as u32 * PANEL_HEIGHT + 40)).into_drawing_area();
        page.fill(&WHITE)?;
        let areas = page.titled(&self.title, ("sans-serif", 24))?.split_evenly((down, across));
        self.panels.iter().zip(&areas).try_for_each(|(panel, area)| panel.draw(area))?;
        Ok(page.present()?)
    }
}

impl Panel {
    /// Grouped bars, each with its value on top.
    fn draw(&self, area: &DrawingArea<SVGBackend, plotters::coord::Shift>) -> Result<()> {
        let (xs, series) = (
            distinct(self.points.iter().map(|point| &point.x)),
            distinct(self.points.iter().map(|point| &point.series)),
        );
        let top =
            self.points.iter().map(|point| point.y).fold(1e-9, f64::max) * if series.len() > 1 { 1.35 } else { 1.15 };
        let mut plot = ChartBuilder::on(area)
            .caption(&self.measure, ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(52)
            .build_cartesian_2d(0.0..xs.len() as f64, 0.0..top)?;
        let mut mesh = plot.configure_mesh();
        mesh.disable_x_mesh()
            .x_labels(0)
            .x_desc(&self.against)
            .y_labels(5)
            .y_label_formatter(&|y| short(*y))
            .light_line_style(WHITE);
        mesh.bold_line_style(BLACK.mix(0.08)).label_style(("sans-serif", 14)).draw()?;
        let text =
            |size, horizontal, vertical| TextStyle::from(("sans-serif", size)).pos(Pos::new(horizontal, vertical));
        let labels = xs.iter().enumerate().map(|(index, x)| {
            EmptyElement::at((index as f64 + 0.5, 0.0))
                + Text::new(x.to_string(), (0, 8), text(13, HPos::Center, VPos::Top))
        });
        plot.draw_series(labels)?;
        let width = 0.8 / series.len() as f64;
        for (number, name) in series.iter().enumerate() {
            let colour = COLOURS[number % COLOURS.len()].filled();
            for Point { x, y, .. } in self.points.iter().filter(|point| point.series == **name) {
                let left = xs.iter().position(|known| *known == x).unwrap_or(0) as f64 + 0.1 + width * number as f64;
                plot.draw_series([Rectangle::new([(left, 0.0), (left + width * 0.92, *y)], colour)])?;
                plot.draw_series([EmptyElement::at((left + width * 0.46, *y))
                    + Text::new(short(*y), (0, -3), text(13, HPos::Center, VPos::Bottom))])?;
            }
            if series.len() > 1 {
                let key = EmptyElement::at((xs.len() as f64 * (number as f64 + 0.1) / series.len() as f64, top * 0.95));
                plot.draw_series([key
                    + Rectangle::new([(0, -6), (12, 6)], colour)
                    + Text::new(name.to_string(), (16, 0), text(14, HPos::Left, VPos::Center))])?;
            }
        }
        Ok(())
    }
}
