//! Engines' counts, under the names of their metrics.

use crate::counted::{family, histogram};
use kvferry::{Direction, Engine, Path};
use prometheus::proto::{Counter, LabelPair, Metric, MetricFamily, MetricType};
use std::collections::{BTreeMap, HashSet};

#[derive(Default)]
pub(super) struct Families {
    /// The metrics, by their name and help.
    metrics: BTreeMap<(&'static str, &'static str), Vec<Metric>>,
    engines: HashSet<String>,
}

const LATENCY: (&str, &str) = ("kvferry_transfer_seconds", "From a transfer's call to its outcome");

impl Families {
    /// Adds an engine's counts, unless one of that name was added.
    pub(super) fn add(&mut self, engine: &Engine) {
        if !self.engines.insert(engine.name().into()) {
            return;
        }
        let (stats, name) = (engine.stats(), ("engine", engine.name()));
        for (way, len) in
            [("read", stats.bytes_read_by_peers), ("write", stats.bytes_written_by_peers)]
        {
            let family = ("kvferry_served_bytes_total", "Payload that peers moved");
            self.count(family, &[name, ("direction", way)], len);
        }
        for row in engine.traffic() {
            let way = if row.direction == Direction::Read { "read" } else { "write" };
            let path = row.path.map_or("none", Path::name);
            let labels = [name, ("peer", &row.peer), ("path", path), ("direction", way)];
            for (family, value) in [
                (
                    ("kvferry_transfer_bytes_total", "Payload of successful transfers"),
                    row.byte_count,
                ),
                (
                    ("kvferry_transfer_errors_total", "Failed or cancelled transfers"),
                    row.error_count,
                ),
                (
                    ("kvferry_transfer_retries_total", "Slices that were sent again"),
                    row.retry_count,
                ),
            ] {
                self.count(family, &labels, value);
            }
            let buckets = row.latency_counts().map(|(bound, count)| (bound.as_secs_f64(), count));
            self.push(
                LATENCY,
                &labels,
                histogram(buckets, row.transfer_count, row.time.as_secs_f64()),
            );
        }
    }

    pub(super) fn finish(self) -> Vec<MetricFamily> {
        let gather = |((name, help), metrics): ((&str, &str), _)| {
            let kind = if name == LATENCY.0 { MetricType::HISTOGRAM } else { MetricType::COUNTER };
            family(name, help, kind, metrics)
        };
        self.metrics.into_iter().map(gather).collect()
    }

    fn count(&mut self, family: (&'static str, &'static str), labels: &[(&str, &str)], value: u64) {
        let (mut counter, mut metric) = (Counter::default(), Metric::default());
        counter.set_value(value as f64);
        metric.set_counter(counter);
        self.push(family, labels, metric);
    }

    fn push(
        &mut self,
        family: (&'static str, &'static str),
        labels: &[(&str, &str)],
        mut metric: Metric,
    ) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        self.metrics.entry(family).or_default().push(metric);
    }
}
