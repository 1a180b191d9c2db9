//! `--metrics`: Prometheus metrics at `/metrics`, and whether the pipeline is running at `/health`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tidewell_dataflows::{Control, Progress};
use tidewell_model::record::{Files, LakeState, Part, Table};
use tidewell_model::{Error, Result};
use tidewell_objects::Request;
use tiny_http::{Header, Response, Server};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// Answers requests until the process ends. Only the process that `commits` reports on the lake.
pub fn serve(address: &str, control: Arc<Control>, commits: bool) -> Result<()> {
    let server = Server::http(address).map_err(|error| {
        Error::usage(format!("could not serve metrics on {address}"))
            .detail(error)
            .hint("Give --metrics a HOST:PORT of this host that is free.")
    })?;
    tracing::info!("serving metrics at http://{}/metrics", server.server_addr());
    std::thread::Builder::new().name("metrics".into()).spawn(move || {
        for request in server.incoming_requests() {
            let progress = control.progress();
            let (status, kind, body) = match request.url().split('?').next() {
                Some("/metrics") => (200, OPEN_METRICS, metrics(&progress, control.bytes_sent(), commits)),
                Some("/health") if progress.is_running => (200, PLAIN_TEXT, "ok\n".into()),
                Some("/health") => (503, PLAIN_TEXT, progress.waiting.unwrap_or("starting".into()) + "\n"),
                _ => (404, PLAIN_TEXT, "Try /metrics or /health.\n".into()),
            };
            let kind = Header::from_bytes("Content-Type", kind).expect("the header is ASCII");
            _ = request.respond(Response::from_string(body).with_status_code(status).with_header(kind));
        }
    })?;
    Ok(())
}

fn metrics(progress: &Progress, bytes_sent: u64, commits: bool) -> String {
    let mut page = Page(Registry::with_prefix("tidewell"));
    let only = |value: f64| [(Vec::new(), value)];
    page.gauge("running", "Whether workers are running", only(f64::from(progress.is_running)));
    page.counter("restarts", "Outages that made the run start again", only(progress.restarts as f64));
    page.counter("read_messages", "Messages that this process has read", only(progress.messages as f64));
    page.counter("read_bytes", "Bytes that this process has read", only(progress.bytes_read as f64));
    page.counter("cluster_sent_bytes", "Bytes sent to other processes", only(bytes_sent as f64));
    let requests = Request::ALL.map(|request| (label("kind", request.name()), request.count() as f64));
    page.counter("store_requests", "Requests made of object stores", requests);

    let sources = || progress.sources.iter().map(|(name, source)| (label("source", name), source));
    let backlogs = sources().map(|(labels, source)| (labels, source.bytes_left as f64));
    page.gauge("source_backlog_bytes", "Input that this process has yet to read", backlogs);
    let watermarks = sources().filter_map(|(labels, source)| Some((labels, seconds(source.watermark_time?))));
    page.gauge("source_watermark_timestamp_seconds", "The source time of this process's watermark", watermarks);

    if commits {
        page.counter("commits", "Commits that this process has made", only(progress.commits as f64));
        page.counter("commit_seconds", "Time spent on those commits", only(progress.committing.as_secs_f64()));
        describe_lake(&mut page, &progress.lake);
    }
    let mut text = String::new();
    encode(&mut text, &page.0).expect("a string takes any text");
    text
}

fn describe_lake(page: &mut Page, lake: &LakeState) {
    page.gauge("last_commit", "The number of the last commit", [(Vec::new(), lake.commit as f64)]);
    let time = (lake.commit > 0).then(|| (Vec::new(), seconds(lake.time.timestamp_micros())));
    page.gauge("last_commit_timestamp_seconds", "When it was made", time);

    let lag = |source: &String| {
        let tables = lake.tables.values().filter(|table| table.schema.source == *source);
        let newest = tables.filter_map(|table| table.newest_time).max()?;
        Some((label("source", source), seconds(chrono::Utc::now().timestamp_micros().saturating_sub(newest).max(0))))
    };
    page.gauge("source_lag_seconds", "The age of the newest change in the lake", lake.sources.keys().filter_map(lag));
    let unreadable = lake.sources.iter().map(|(name, source)| (label("source", name), source.unreadable as f64));
    page.counter("source_unreadable_messages", "Rejected messages that named no table", unreadable);

    let tables = |figure: fn(&Table<Files>) -> u64| {
        lake.tables.iter().map(move |(name, table)| (label("table", name), figure(table) as f64))
    };
    page.counter("received_rows", "Changes received", tables(|table| table.ledger.received));
    page.counter("applied_rows", "Changes stored in history", tables(|table| table.ledger.applied));
    page.counter("duplicate_rows", "Changes dropped as repeats", tables(|table| table.ledger.duplicate));
    page.counter("late_rows", "Applied changes that came behind the watermark", tables(|table| table.ledger.late));
    page.counter("rejected_rows", "Changes stored in _rejects", tables(|table| table.ledger.rejected));
    page.gauge("held_rows", "Changes that wait for the watermark", tables(|table| table.ledger.held));
    page.gauge("state_keys", "Live keys in current state", tables(|table| table.current.live_rows()));
    page.gauge("state_tombstones", "Deleted keys that state remembers", tables(|table| table.tombstones.live_rows()));
    page.gauge("lake_files", "Data files in use", tables(|table| sizes(table).count() as u64));
    page.gauge("lake_bytes", "Their size", tables(|table| sizes(table).sum()));
}

fn sizes(table: &Table<Files>) -> impl Iterator<Item = u64> {
    Part::ALL.into_iter().flat_map(|part| table.part(part).iter()).map(|file| file.bytes)
}

fn seconds(micros: i64) -> f64 {
    micros as f64 / 1e6
}

type Labels = Vec<(&'static str, String)>;

fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.to_string())]
}

/// One scrape's metrics.
struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        samples.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        self.0.register(name, help, family);
    }

    fn counter(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        samples.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }
}
