//! Judges one pair of tensors.

use ar_core::{DType, Error, Format, Result};
use ar_formats::stored::{Element, Figures, Stored};
use ar_kernels::difference::MASKED;
use serde::Serialize;

use crate::Progress;
use crate::metrics::{self, Metrics};
use crate::number::Number;
use crate::summary::{Tally, elements};
use crate::tiles::{Source, unravel};
use crate::tolerance::{Overrides, Tolerance};
use crate::values::{is_exact, parts};

/// `statistic.csv` has six decimals, and two figures may have been rounded apart.
const PRINTED: f64 = 1.000_001e-6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Match,
    Differs,
    Unpaired,
    #[default]
    Unchecked,
}

#[derive(Clone, Debug, Serialize)]
pub struct FromData {
    cosine: Option<Number>,
    euclidean_distance: Number,
    max_absolute_error: Number,
    max_relative_error: Number,
    within_thousandth: f64,
    within_five_thousandths: f64,
    golden_nans: u64,
    target_nans: u64,
    golden_infinities: u64,
    target_infinities: u64,
    worst_index: Option<Vec<usize>>,
    worst_golden: Option<Number>,
    worst_target: Option<Number>,
}

/// The target's figures less the golden ones.
#[derive(Clone, Debug, Serialize)]
pub struct FromStatistics {
    max_diff: Option<Number>,
    min_diff: Option<Number>,
    mean_diff: Option<Number>,
    norm_diff: Option<Number>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Judgement {
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub unreadable: bool,
    pub rtol: Option<f64>,
    pub atol: Option<f64>,
    /// The worst element's error, relative to its golden value plus the tensor's typical one.
    #[serde(serialize_with = "as_number")]
    pub error: Option<f64>,
    #[serde(flatten)]
    pub data: Option<FromData>,
    #[serde(flatten)]
    pub statistics: Option<FromStatistics>,
}

pub(crate) fn as_number<S: serde::Serializer>(
    value: &Option<f64>,
    to: S,
) -> Result<S::Ok, S::Error> {
    value.map(Number::from).serialize(to)
}

impl Judgement {
    pub(crate) fn because(verdict: Verdict, reason: impl ToString) -> Self {
        let error = (verdict == Verdict::Differs).then_some(f64::INFINITY);
        Self { verdict, reason: Some(reason.to_string()), error, ..Self::default() }
    }

    pub(crate) fn unreadable(error: &Error) -> Self {
        Self { unreadable: true, ..Self::because(Verdict::Unchecked, error) }
    }
}

/// How a plain format's axes are ordered so that channels come second, as in the blocked ones.
fn channels_second(stored: &Stored) -> Option<&'static [usize]> {
    match (stored.format, stored.dims.len()) {
        (Format::NHWC, 4) => Some(&[0, 3, 1, 2]),
        (Format::HWCN, 4) => Some(&[3, 2, 0, 1]),
        (Format::NDHWC, 5) => Some(&[0, 4, 1, 2, 3]),
        _ => None,
    }
}

/// ATB spells an NZ matrix with a batch of one, and GE with none.
fn as_matrix(stored: &Stored) -> Option<[usize; 2]> {
    let [1, c1, rows, c0] = stored.dims[..] else { return None };
    stored.format.is_fractal_nz().then_some([rows, c1.checked_mul(c0)?])
}

/// Both tensors in one logical shape, or `None` if there is none that suits both.
pub(crate) fn in_common_shape<'a>(pair: [&'a Stored; 2]) -> Option<[Source<'a>; 2]> {
    // ND says nothing about the order of its axes, so it is not one to convert to.
    let names_axes =
        pair[0].format != pair[1].format && pair.iter().all(|x| x.format != Format::ND);
    let read =
        |stored: &'a Stored, shape: Option<&[usize]>, reorder: bool| match channels_second(stored)
            .filter(|_| reorder)
        {
            Some(order) => Source::of(stored, None)
                .and_then(|x| Ok(Source { layout: x.layout.permuted(order)?, ..x }))
                .ok(),
            None => Source::of(
                stored,
                stored.logical.as_deref().filter(|_| !stored.format.is_plain()).or(shape),
            )
            .ok(),
        };
    // A side that knows its logical shape goes first, and says how much of the other is padding.
    let knows = |side: &usize| pair[*side].format.is_plain() || pair[*side].logical.is_some();
    let mut leaders =
        (0..2).filter(knows).chain((0..2).filter(|side| !knows(side) && !knows(&(1 - side))));
    let converted = leaders.find_map(|leader| {
        let readings = [(None, names_axes), (None, false), (as_matrix(pair[leader]), false)];
        readings.into_iter().find_map(|(shape, reorder)| {
            let first = read(pair[leader], shape.as_ref().map(|x| &x[..]), reorder)?;
            let second = read(pair[1 - leader], Some(first.shape()), reorder)
                .filter(|x| x.shape() == first.shape())?;
            Some(if leader == 0 { [first, second] } else { [second, first] })
        })
    });
    let is_alike = (pair[0].format, pair[0].dims) == (pair[1].format, pair[1].dims);
    let as_stored = || Some([Source::as_stored(pair[0]).ok()?, Source::as_stored(pair[1]).ok()?]);
    converted.or_else(|| (is_alike && !(0..2).all(|side| knows(&side))).then(as_stored)?)
}

fn no_common_shape([golden, target]: [&Stored; 2]) -> Judgement {
    let is_understood =
        |stored: &&Stored| stored.format == Format::FRACTAL_Z || Source::of(stored, None).is_ok();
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
    [golden, target]: &[Source; 2],
    overrides: Overrides,
    progress: &Progress,
) -> Result<Judgement> {
    let tolerance = Tolerance::between(golden.dtype(), target.dtype(), overrides);
    let metrics = Metrics::between(golden, target, tolerance.rtol, progress)?;
    let (sums, scale) = (metrics.difference, metrics.scale());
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
    Ok(Judgement {
        verdict: if reason.is_some() { Verdict::Differs } else { Verdict::Match },
        reason,
        rtol: Some(rtol),
        atol: Some(atol),
        error: Some(if metrics.mismatches > 0 {
            f64::INFINITY
        } else {
            candidates.map(relative).fold(0.0, f64::max)
        }),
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

/// With no more digits than its own type has.
fn short(value: f64) -> String {
    match value {
        _ if value.fract() == 0.0 && value.abs() < 1e19 => format!("{value}"),
        _ if f64::from(value as f32) == value => format!("{:?}", value as f32),
        _ => format!("{value:?}"),
    }
}

fn figures_of(stored: &Stored, progress: &Progress) -> Result<Option<Figures>> {
    if stored.data.is_none() {
        return Ok(stored.figures);
    }
    // As in the files that it is compared with, padding counts.
    Ok(Tally::of(&Source::as_stored(stored)?, progress)?
        .statistics
        .figures()
        .map(|(figures, _)| figures))
}

fn by_statistics(
    pair: [&Stored; 2],
    dtypes: [DType; 2],
    overrides: Overrides,
    progress: &Progress,
) -> Result<Judgement> {
    let (Some(golden), Some(target)) =
        (figures_of(pair[0], progress)?, figures_of(pair[1], progress)?)
    else {
        return Ok(Judgement::because(Verdict::Unchecked, "it has no statistics"));
    };
    let tolerance = Tolerance::between(dtypes[0], dtypes[1], overrides);
    let finite = |figure: f64| if figure.is_finite() { figure.abs() } else { 0.0 };
    let [max, min, _, norm] = golden;
    let scale = match min <= MASKED {
        // A mask swamps the norm, and only the max says how large the real values are.
        true if max > MASKED => finite(max),
        _ => finite(norm) / (elements(&pair[0].dims).max(1) as f64).sqrt(),
    };
    let (rtol, atol) = (tolerance.rtol.max(1e-12), tolerance.atol(scale) + PRINTED);
    // Zeros of padding leave only the norm as it was.
    let is_comparable =
        |figure: usize| figure == 3 || elements(&pair[0].dims) == elements(&pair[1].dims);
    let diffs: [_; 4] = std::array::from_fn(|figure| {
        let (g, t) = (golden[figure], target[figure]);
        is_comparable(figure)
            .then(|| if g == t || (g.is_nan() && t.is_nan()) { 0.0 } else { t - g })
    });
    let size = |figure: usize| {
        diffs[figure].map_or(0.0, |diff| if diff.is_nan() { f64::INFINITY } else { diff.abs() })
    };
    let outside = (0..4).find(|&figure| size(figure) > atol + rtol * finite(golden[figure]));
    let relative =
        |figure: usize| (size(figure) - PRINTED).max(0.0) / (finite(golden[figure]) + scale);
    let [max_diff, min_diff, mean_diff, norm_diff] = diffs.map(|diff| diff.map(Number::from));
    let reason = outside.map_or("only statistics were compared".to_owned(), |figure| {
        let name = ["max", "min", "mean", "norm"][figure];
        format!("its {name} is {} against {}", short(target[figure]), short(golden[figure]))
    });
    Ok(Judgement {
        rtol: Some(rtol),
        atol: Some(atol),
        error: Some((0..4).map(relative).fold(0.0, f64::max)),
        statistics: Some(FromStatistics { max_diff, min_diff, mean_diff, norm_diff }),
        ..Judgement::because(
            if outside.is_some() { Verdict::Differs } else { Verdict::Match },
            reason,
        )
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
    let sources = [Source::as_stored(golden)?, Source::as_stored(target)?];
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

/// For tensors with no data to convert: whether their stored shapes could hold the same one.
fn shapes_may_agree([golden, target]: [&Stored; 2]) -> bool {
    let fits = |blocked: &Stored, plain: &Stored| {
        blocked
            .desc()
            .is_ok_and(|desc| ar_core::layout::Layout::of(&desc, Some(&plain.dims)).is_ok())
    };
    match (golden.format.is_plain(), target.format.is_plain()) {
        _ if golden.dims == target.dims => true,
        (true, false) if target.format.is_fractal_nz() => fits(target, golden),
        (false, true) if golden.format.is_fractal_nz() => fits(golden, target),
        (false, false) if golden.format == target.format => {
            elements(&golden.dims) == elements(&target.dims)
        }
        _ => {
            golden.format != target.format
                && (![golden, target].iter().all(|x| x.format.is_plain())
                    || elements(&golden.dims) == elements(&target.dims))
        }
    }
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
