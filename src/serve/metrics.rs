//! The server's counters, and their text in Prometheus's format.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use axum::http::StatusCode;

use crate::host::http;

#[derive(Default)]
pub struct Metrics {
    /// The number of events in the log.
    pub size: AtomicU64,
    requests: AtomicU64,
    refused: AtomicU64,
    deferred: AtomicU64,
    appended: AtomicU64,
    commits: AtomicU64,
    commit_micros: AtomicU64,
}

impl Metrics {
    /// Counts a request by the status of its answer.
    pub fn count_request(&self, status: StatusCode) {
        self.requests.fetch_add(1, Relaxed);
        if http::is_passing(status) {
            self.deferred.fetch_add(1, Relaxed);
        } else if status.is_client_error() && status != StatusCode::NOT_FOUND {
            // It is no fault to ask for what is absent: a client does so before it uploads an object.
            self.refused.fetch_add(1, Relaxed);
        }
    }

    pub fn count_commit(&self, events: u64, time: Duration) {
        self.appended.fetch_add(events, Relaxed);
        self.commits.fetch_add(1, Relaxed);
        self.commit_micros.fetch_add(time.as_micros() as u64, Relaxed);
    }

    pub fn text(&self) -> String {
        let number = |counter: &AtomicU64| counter.load(Relaxed) as f64;
        [
            metric("log_events", number(&self.size), "Events in the log."),
            metric("appended_events_total", number(&self.appended), "Events that this process has appended."),
            metric("commits_total", number(&self.commits), "Groups of parcels that it has synced."),
            metric("commit_seconds_total", number(&self.commit_micros) / 1e6, "The time that those took."),
            metric("requests_total", number(&self.requests), "Requests."),
            metric(
                "refused_requests_total",
                number(&self.refused),
                "Requests that were bad, or lacked the token.",
            ),
            metric(
                "deferred_requests_total",
                number(&self.deferred),
                "Requests that were told to come again.",
            ),
        ]
        .concat()
    }
}

fn metric(name: &str, value: f64, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP stagelog_{name} {help}\n# TYPE stagelog_{name} {kind}\nstagelog_{name} {value}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_refused_or_deferred_but_never_both() {
        let metrics = Metrics::default();
        for status in [200, 404, 401, 429, 503] {
            metrics.count_request(StatusCode::from_u16(status).unwrap());
        }
        let text = metrics.text();
        for line in ["requests_total 5", "refused_requests_total 1", "deferred_requests_total 2"] {
            assert!(text.contains(&format!("\nstagelog_{line}\n")), "{line}");
        }
    }
}
