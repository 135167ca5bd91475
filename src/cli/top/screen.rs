//! The dashboard's layout. It is whole at 80 by 24, and a larger terminal gets longer lists.

use std::cmp::Reverse;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};
use strum::IntoEnumIterator;

use crate::cli::table::{endpoint, scaled};
use crate::daemon::overview::Overview;
use crate::model::printable;
use crate::offload::Action;

/// A title that starts with `>` is aligned to the right. A column of no width takes what is left.
type Column = (&'static str, u16);

fn table<const N: usize>(
    frame: &mut Frame,
    area: Rect,
    columns: [Column; N],
    rows: impl Iterator<Item = [String; N]>,
) {
    let row = |cells: [String; N]| {
        Row::new(cells.iter().zip(columns).map(|(text, (title, _))| {
            let line = Line::from(printable(text).into_owned());
            if title.starts_with('>') { line.right_aligned() } else { line }
        }))
    };
    let header =
        row(columns.map(|(title, _)| title.trim_start_matches('>').into())).style(Style::new().reversed());
    let widths = columns.map(|(_, width)| if width == 0 { Fill(1) } else { Length(width) });
    frame.render_widget(Table::new(rows.map(row), widths).header(header), area);
}

pub fn draw(frame: &mut Frame, overview: &Overview, trouble: Option<&str>) {
    let [summary, rates, flows, alerts, rules] =
        Layout::vertical([Length(2), Length(7), Fill(6), Fill(5), Fill(4)]).areas(frame.area());
    let [paths, workers] = Layout::horizontal([Fill(3), Fill(5)]).spacing(2).areas(rates);
    draw_summary(frame, summary, overview, trouble);
    draw_rates(frame, paths, workers, overview);

    let columns = [("BUSIEST FLOWS", 0), ("TO", 0), ("PROTO", 5), ("PATH", 7), (">PKT/S", 8), (">BIT/S", 8)];
    let rows = overview.busiest_flows.iter().map(|busy| {
        let (flow, rate) = (&busy.flow, busy.rate);
        let [from, to] = [(flow.src_ip, flow.src_port), (flow.dest_ip, flow.dest_port)]
            .map(|(ip, port)| endpoint(ip, flow.has_ports().then_some(port)).to_string());
        [from, to, flow.proto.clone(), flow.path.to_string(), scaled(rate.pps), scaled(rate.bps)]
    });
    table(frame, flows, columns, rows);

    let zone = jiff::tz::TimeZone::system();
    let width =
        overview.latest_alerts.iter().map(|alert| alert.from.ip().to_string().len()).max().unwrap_or(0);
    let width = (width as u16).clamp(4, frame.area().width.max(20) / 4);
    let columns = [("ALERTS", 8), (">SID", 8), ("", 4), ("FROM", width), ("SIGNATURE", 0)];
    let rows = overview.latest_alerts.iter().map(|alert| {
        let time = zone.to_datetime(alert.timestamp).strftime("%H:%M:%S").to_string();
        let action = if alert.blocked { "drop" } else { "" };
        [time, alert.sid.to_string(), action.into(), alert.from.ip().to_string(), alert.signature.clone()]
    });
    table(frame, alerts, columns, rows);

    let rows = overview.costliest_rules.iter();
    let rows =
        rows.map(|rule| [format!("{:.1}", rule.seconds * 1e3), rule.sid.to_string(), rule.signature.clone()]);
    table(frame, rules, [(">CPU MS", 8), (">SID", 8), ("COSTLIEST RULES", 0)], rows);
}

fn draw_summary(
    frame: &mut Frame,
    area: Rect,
    Overview { status, drop_rate, .. }: &Overview,
    trouble: Option<&str>,
) {
    let [first, second] = Layout::vertical([Length(1); 2]).areas(area);
    let [health, hint] = Layout::horizontal([Fill(1), Length(8)]).areas(first);
    let line = match (trouble, status.healthy) {
        (Some(trouble), _) => format!("xskfw: {}", printable(trouble)).red(),
        (None, false) => "xskfw: NOT every queue is forwarding; see `xskfw status`".red(),
        (None, true) => {
            format!("xskfw: {} forwarding, {} rules", status.forwarding.kind, status.rules.loaded).green()
        }
    };
    frame.render_widget(line.bold(), health);
    frame.render_widget(Line::from("q quits").right_aligned(), hint);
    let (flows, alerts) = (&status.flows, scaled(status.alerts.raised));
    let percent = 100.0 * flows.active as f64 / f64::from(flows.max);
    let fill = format!("{} of {} ({percent:.0}%)", flows.active, flows.max);
    frame.render_widget(
        format!("Flows {fill}   Alerts {alerts}   Worker drops/s {}", scaled(*drop_rate)),
        second,
    );
}

fn draw_rates(frame: &mut Frame, paths: Rect, workers: Rect, overview: &Overview) {
    let rows = Action::iter().filter_map(|action| overview.path_rates.get_key_value(<&str>::from(action)));
    let rows = rows.map(|(name, rate)| [name.clone(), scaled(rate.pps), scaled(rate.bps)]);
    table(frame, paths, [("PATH", 0), (">PKT/S", 8), (">BIT/S", 8)], rows);

    let mut all: Vec<_> = overview.status.workers.iter().zip(&overview.worker_rates).enumerate().collect();
    if all.len() >= workers.height.into() {
        all.sort_by_key(|(_, (worker, rate))| (worker.alive, Reverse(rate.pps)));
    }
    let rows = all.into_iter().map(|(number, (worker, rate))| {
        let ring = if worker.alive { format!("{}%", worker.ring_percent) } else { "hung".into() };
        [
            number.to_string(),
            worker.cpu.to_string(),
            scaled(rate.pps),
            scaled(rate.bps),
            ring,
            scaled(worker.flows),
        ]
    });
    let columns = [("WORKER", 0), (">CPU", 3), (">PKT/S", 8), (">BIT/S", 8), (">RING", 5), (">FLOWS", 8)];
    table(frame, workers, columns, rows);
}
