//! Durations, counted by their first two decimal digits.
//!
//! One record serves both percentiles, to within 5%, and Prometheus, whose usual bounds such as
//! 2.5 ms fall exactly between these buckets.

/// Up to 1,000 s; longer durations share the last bucket.
const BUCKETS: usize = 100 + 10 * 90;

#[derive(Clone)]
pub(crate) struct Histogram {
    pub(crate) count: u64,
    pub(crate) total_nanos: u128,
    total_squares: f64,
    pub(crate) min_nanos: u64,
    pub(crate) max_nanos: u64,
    buckets: Box<[u64; BUCKETS]>,
}

impl Default for Histogram {
    fn default() -> Self {
        let buckets = Box::new([0; BUCKETS]);
        Histogram { count: 0, total_nanos: 0, total_squares: 0.0, min_nanos: u64::MAX, max_nanos: 0, buckets }
    }
}

/// A bucket includes its upper bound, as Prometheus's do.
#[inline]
fn bucket_of(nanos: u64) -> usize {
    let (mut digits, mut skipped) = (nanos.saturating_sub(1), 0);
    // A loop, because only short jobs notice the cost and they leave it first.
    while digits >= 100 {
        (digits, skipped) = (digits / 10, skipped + 90);
    }
    (skipped + digits as usize).min(BUCKETS - 1)
}

fn middle_of(bucket: usize) -> f64 {
    let zeros = bucket.saturating_sub(10) / 90;
    ((bucket - 90 * zeros) as f64 + 0.5) * 10f64.powi(zeros as i32)
}

impl Histogram {
    #[inline]
    pub(crate) fn record(&mut self, nanos: u64) {
        self.buckets[bucket_of(nanos)] += 1;
        self.count += 1;
        self.total_nanos += u128::from(nanos);
        self.total_squares += (nanos as f64).powi(2);
        self.min_nanos = self.min_nanos.min(nanos);
        self.max_nanos = self.max_nanos.max(nanos);
    }

    pub(crate) fn add(&mut self, other: &Histogram) {
        self.buckets.iter_mut().zip(other.buckets.iter()).for_each(|(count, more)| *count += more);
        self.count += other.count;
        self.total_nanos += other.total_nanos;
        self.total_squares += other.total_squares;
        self.min_nanos = self.min_nanos.min(other.min_nanos);
        self.max_nanos = self.max_nanos.max(other.max_nanos);
    }

    /// What has been recorded after `earlier`, as far as percentiles need it.
    pub(crate) fn since(&self, earlier: &Histogram) -> Histogram {
        let mut later = Histogram { count: self.count - earlier.count, ..self.clone() };
        later.buckets.iter_mut().zip(earlier.buckets.iter()).for_each(|(count, before)| *count -= before);
        later
    }

    /// Exact if `nanos` has two significant digits at most.
    pub(crate) fn count_up_to(&self, nanos: u64) -> u64 {
        self.buckets[..=bucket_of(nanos)].iter().sum()
    }

    pub(crate) fn mean_nanos(&self) -> f64 {
        self.total_nanos as f64 / self.count as f64
    }

    pub(crate) fn deviation_nanos(&self) -> f64 {
        (self.total_squares / self.count as f64 - self.mean_nanos().powi(2)).max(0.0).sqrt()
    }

    /// The histogram must not be empty.
    pub(crate) fn quantile_nanos(&self, quantile: f64) -> f64 {
        let (rank, mut so_far) = ((self.count as f64 * quantile).ceil() as u64, 0);
        let bucket = self.buckets.iter().position(|count| {
            so_far += count;
            so_far >= rank
        });
        let estimate = bucket.filter(|&bucket| bucket < BUCKETS - 1).map_or(f64::MAX, middle_of);
        estimate.clamp(self.min_nanos as f64, self.max_nanos as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_exact_figures_across_ten_decades() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut samples: Vec<u64> = (0..20_000).map(|_| 10f64.powf(1.5 + random.f64() * 10.0) as u64).collect();
        samples.extend([1000, 1001, 2_500_000, 2_500_001]);
        let mut halves = [Histogram::default(), Histogram::default()];
        samples.iter().enumerate().for_each(|(index, &nanos)| halves[index % 2].record(nanos));
        let [mut histogram, other] = halves;
        histogram.add(&other);
        samples.sort_unstable();

        for quantile in [0.01, 0.5, 0.9, 0.99, 0.999] {
            let exact = samples[(samples.len() as f64 * quantile).ceil() as usize - 1] as f64;
            assert!((histogram.quantile_nanos(quantile) / exact - 1.0).abs() <= 0.05, "{quantile}");
        }
        for bound in [1000, 2_500_000, 5_000_000_000] {
            assert_eq!(histogram.count_up_to(bound) as usize, samples.partition_point(|&nanos| nanos <= bound));
        }
        let mean = samples.iter().sum::<u64>() as f64 / samples.len() as f64;
        let variance = samples.iter().map(|&nanos| (nanos as f64 - mean).powi(2)).sum::<f64>() / samples.len() as f64;
        assert_eq!((histogram.min_nanos, histogram.max_nanos), (samples[0], samples[samples.len() - 1]));
        assert_eq!(histogram.mean_nanos(), mean);
        assert!((histogram.deviation_nanos() / variance.sqrt() - 1.0).abs() < 1e-9);
    }
}
