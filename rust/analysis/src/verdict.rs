//! Judges one pair of tensors.

use ar_core::{Format, Result};
use ar_formats::stored::{Element, Stored};

use crate::Progress;
use crate::by_statistics::by_statistics;
use crate::judgement::{FromData, Judgement, Verdict, short};
use crate::metrics::{self, Metrics};
use crate::number::Number;
use crate::shapes::{in_common_shape, named_axes_disagree, shapes_may_agree};
use crate::tiles::{Readable, unravel};
use crate::tolerance::{Overrides, Tolerance};
use crate::values::{is_exact, parts};

fn no_common_shape([golden, target]: [&Stored; 2]) -> Judgement {
    let is_understood =
        |stored: &&Stored| stored.format == Format::FRACTAL_Z || Readable::of(stored, None).is_ok();
    match [golden, target]
        .into_iter()
        .find(|stored| golden.format != target.format && !is_understood(stored))
    {
        Some(stored) => {
            Judgement::because(Verdict::Unchecked, format_args!("cannot convert {stored} to ND"))
        }
        None => shapes_differ([golden, target]),
    }
}

fn shapes_differ([golden, target]: [&Stored; 2]) -> Judgement {
    Judgement::because(Verdict::Differs, format_args!("the shapes differ: {golden} and {target}"))
}

fn by_data(
    [golden, target]: &[Readable; 2],
    overrides: Overrides,
    progress: &Progress,
) -> Result<Judgement> {
    let tolerance = Tolerance::between(golden.dtype(), target.dtype(), overrides);
    let mut metrics = Metrics::between(golden, target, tolerance.rtol, progress)?;
    let (sums, scale) = (metrics.difference, metrics.take_scale());
    let (rtol, atol) = (tolerance.rtol, tolerance.atol(scale));
    let is_outside = |x: &metrics::Element| x.error - rtol * x.golden.abs() > atol;
    let outside = metrics.farthest.filter(is_outside).or(metrics.most_excessive.filter(is_outside));
    let worst = metrics.first_mismatch.or(outside).or(metrics.farthest);
    let relative = |x: metrics::Element| {
        x.error / (x.golden.abs() + scale.max(if rtol > 0.0 { atol / rtol } else { 0.0 }))
    };
    let candidates = [metrics.farthest, metrics.most_excessive].into_iter().flatten();
    let index = worst.map(|x| unravel(x.place, golden.shape()).to_vec());

    let reason = worst.filter(|_| metrics.mismatches > 0 || outside.is_some()).map(|x| {
        let (index, (g, t)) = (index.as_deref().unwrap_or_default(), (x.golden, x.target));
        match metrics.mismatches {
            0 if is_exact(golden.dtype()) && is_exact(target.dtype()) && g == t => {
                format!("at {index:?}, they are {} apart", x.error)
            }
            0 => format!("at {index:?}, {} against {}", short(t), short(g)),
            count => format!(
                "NaN or infinity differs in {count} of {} values; at {index:?}, {} against {}",
                metrics.count,
                short(t),
                short(g)
            ),
        }
    });
    let share =
        |count: u64| if metrics.count == 0 { 1.0 } else { count as f64 / metrics.count as f64 };
    let error = if metrics.mismatches > 0 {
        f64::INFINITY
    } else {
        candidates.map(relative).fold(0.0, f64::max)
    };
    Ok(Judgement {
        verdict: if reason.is_some() { Verdict::Differs } else { Verdict::Match },
        reason,
        rtol: Some(rtol),
        atol: Some(atol),
        error: Some(error),
        drift: Some(metrics.drift.drift(error, scale)),
        data: Some(FromData {
            cosine: metrics.cosine().map(Number::from),
            euclidean_distance: sums.error_squares.sqrt().into(),
            max_absolute_error: sums.max_error.into(),
            max_relative_error: sums.max_relative.into(),
            within_thousandth: share(sums.within[0]),
            within_five_thousandths: share(sums.within[1]),
            golden_nans: metrics.nans[0],
            target_nans: metrics.nans[1],
            golden_infinities: metrics.infinities[0],
            target_infinities: metrics.infinities[1],
            worst_index: index,
            worst_golden: worst.map(|x| x.golden.into()),
            worst_target: worst.map(|x| x.target.into()),
        }),
        ..Judgement::default()
    })
}

/// Types whose packing is unknown can only be the same bytes, or not.
fn by_bytes(pair: [&Stored; 2], progress: &Progress) -> Result<Judgement> {
    let [golden, target] = pair;
    if (golden.element, golden.format) != (target.element, target.format) {
        return Ok(Judgement::because(
            Verdict::Unchecked,
            format_args!("cannot convert between {golden} and {target}"),
        ));
    }
    let sources = [Readable::as_stored(golden)?, Readable::as_stored(target)?];
    let sizes = [0, 1].map(|side| sources[side].data.len);
    if golden.dims != target.dims {
        return Ok(shapes_differ(pair));
    } else if sizes[0] != sizes[1] {
        return Ok(Judgement::because(
            Verdict::Differs,
            format_args!("they have {} and {} bytes", sizes[0], sizes[1]),
        ));
    }
    Ok(match Metrics::between(&sources[0], &sources[1], 0.0, progress)?.farthest {
        Some(byte) => Judgement::because(
            Verdict::Differs,
            format_args!(
                "byte {} differs, and {} is compared as bytes",
                byte.place, golden.element
            ),
        ),
        None => Judgement {
            error: Some(0.0),
            ..Judgement::because(Verdict::Match, "the bytes are the same")
        },
    })
}

pub(crate) fn judge(
    pair: [&Stored; 2],
    overrides: Overrides,
    progress: &Progress,
) -> Result<Judgement> {
    let has_data = pair.iter().all(|stored| stored.data.is_some());
    let lacking = ["golden", "target"]
        .into_iter()
        .zip(pair)
        .find(|(_, x)| x.data.is_none() && x.figures.is_none());
    Ok(match (pair.map(|stored| stored.element), lacking) {
        _ if named_axes_disagree(pair) => shapes_differ(pair),
        _ if !has_data && !shapes_may_agree(pair) => shapes_differ(pair),
        (_, Some((side, _))) => Judgement::because(
            Verdict::Unchecked,
            format_args!("the {side} one was saved without its data"),
        ),
        ([Element::Known(a), Element::Known(b)], _) => match (has_data, parts(a) == parts(b)) {
            (_, false) => Judgement::because(
                Verdict::Differs,
                format_args!("only one is complex: {a} and {b}"),
            ),
            (false, _) => by_statistics(pair, [a, b], overrides, progress)?,
            (true, _) => match in_common_shape(pair) {
                Some(sources) => by_data(&sources, overrides, progress)?,
                None => no_common_shape(pair),
            },
        },
        _ if has_data => by_bytes(pair, progress)?,
        _ => Judgement::because(Verdict::Unchecked, "its statistics are of an unknown type"),
    })
}
