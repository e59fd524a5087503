//! Ten times as many namespaces, peers, real nodes or Services must cost about ten times as much, or less.

use std::ops::Range;

use crate::figure::{Figure, progress};
use crate::meter;

/// What "about" allows.
const LIMIT: f64 = 1.2;

/// Has `add` make a tenth of `count` and then the rest. Gives the figures, and what `look` found at either size.
pub fn tenfold<T>(
    what: &str,
    count: usize,
    mut add: impl FnMut(Range<usize>),
    look: impl Fn() -> T,
) -> ([Figure; 2], [T; 2]) {
    meter::await_quiet();
    let (empty, mut cpu) = (meter::resident(), 0.0);
    let [few, many] = [0..count / 10, count / 10..count].map(|numbers| {
        let (total, before) = (numbers.end as f64, meter::operator_cpu_seconds());
        add(numbers);
        meter::await_quiet();
        cpu += meter::operator_cpu_seconds() - before;
        progress(&format!("{total} added"));
        (1000.0 * cpu / total, 1000.0 * (meter::resident() - empty) / total, look())
    });
    let figure = |cost: &str, unit, many, few| {
        let sizes = format!("{count} against {}", count / 10).replace("1000", "1,000");
        Figure::new(&format!("{cost} per {what}, {sizes}"), unit, [many]).against([few]).at_most(LIMIT)
    };
    ([figure("Operator CPU", "ms", many.0, few.0), figure("Memory", "kB", many.1, few.1)], [few.2, many.2])
}
