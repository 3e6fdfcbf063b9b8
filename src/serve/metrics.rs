//! Counters, in Prometheus's text format.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

#[derive(Default)]
pub struct Metrics {
    pub size: AtomicU64,
    pub requests: AtomicU64,
    pub refused: AtomicU64,
    pub deferred: AtomicU64,
    appended: AtomicU64,
    commits: AtomicU64,
    commit_micros: AtomicU64,
}

impl Metrics {
    pub fn commit(&self, events: u64, time: Duration) {
        self.appended.fetch_add(events, Relaxed);
        self.commits.fetch_add(1, Relaxed);
        self.commit_micros.fetch_add(time.as_micros() as u64, Relaxed);
    }

    pub fn text(&self) -> String {
        let number = |counter: &AtomicU64| counter.load(Relaxed) as f64;
        let rows = [
            ("log_events", number(&self.size), "Events in the log."),
            ("appended_events_total", number(&self.appended), "Events that this process has appended."),
            ("commits_total", number(&self.commits), "Groups of parcels that it has synced."),
            ("commit_seconds_total", number(&self.commit_micros) / 1e6, "The time that those took."),
            ("requests_total", number(&self.requests), "Requests."),
            ("refused_requests_total", number(&self.refused), "Requests that were bad, or lacked the token."),
            ("deferred_requests_total", number(&self.deferred), "Requests that were told to come again."),
        ];
        let row = |(name, value, help): (&str, f64, &str)| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            format!("# HELP stagelog_{name} {help}\n# TYPE stagelog_{name} {kind}\nstagelog_{name} {value}\n")
        };
        rows.map(row).concat()
    }
}
