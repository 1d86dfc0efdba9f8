//! Judges a pair of tensors of which at least one has only its statistics.

use ar_core::{DType, Result};
use ar_formats::stored::{Figures, Stored};

use crate::judgement::{FromStatistics, Judgement, Verdict, short};
use crate::number::Number;
use crate::summary::{Tally, elements};
use crate::tiles::Readable;
use crate::tolerance::{Overrides, Tolerance, step_between};
use crate::{Progress, drift, scale};

/// `statistic.csv` has six decimals, and two figures may have been rounded apart.
const PRINTED: f64 = 1.000_001e-6;
/// A spreadsheet that saves the file again keeps nine digits of a long fraction.
const RESAVED: f64 = 1e-8;

fn figures_of(stored: &Stored, progress: &Progress) -> Result<Option<Figures>> {
    if stored.data.is_none() {
        return Ok(stored.figures);
    }
    // As in the files that it is compared with, padding counts.
    Ok(Tally::of(&Readable::as_stored(stored)?, progress)?
        .statistics
        .figures()
        .map(|(figures, _)| figures))
}

pub(crate) fn by_statistics(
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
    let scale = scale::of_figures(golden, elements(&pair[0].dims));
    let printed = if pair.iter().all(|x| x.measured.is_some()) { 0.0 } else { PRINTED };
    let (rtol, atol) = (tolerance.rtol.max(1e-12), tolerance.atol(scale) + printed);
    let own = |x: &Stored| x.measured.filter(|_| x.data.is_none()).map_or(4, |x| x.figures);
    let known = own(pair[0]).min(own(pair[1]));
    let checksums =
        pair.map(|x| x.measured.and_then(|x| x.checksum).filter(|_| dtypes[0] == dtypes[1]));
    let has_checksums = checksums.iter().all(Option::is_some);
    if known == 0 && !has_checksums {
        return Ok(Judgement::because(Verdict::Unchecked, "it has no statistics"));
    }
    let has_other_checksum = has_checksums && checksums[0] != checksums[1];
    // Zeros of padding leave only the norm as it was.
    let is_comparable = |figure: usize| {
        figure < known && (figure == 3 || elements(&pair[0].dims) == elements(&pair[1].dims))
    };
    let diffs: [_; 4] = std::array::from_fn(|figure| {
        let (g, t) = (golden[figure], target[figure]);
        is_comparable(figure)
            .then(|| if g == t || (g.is_nan() && t.is_nan()) { 0.0 } else { t - g })
    });
    let size = |figure: usize| {
        diffs[figure].map_or(0.0, |diff| if diff.is_nan() { f64::INFINITY } else { diff.abs() })
    };
    let rtols = [rtol, rtol, rtol.max(RESAVED), rtol.max(RESAVED)];
    let outside = (0..4).find(|&at| size(at) > atol + rtols[at] * finite(golden[at]));
    let relative =
        |figure: usize| (size(figure) - printed).max(0.0) / (finite(golden[figure]) + scale);
    let [max_diff, min_diff, mean_diff, norm_diff] = diffs.map(|diff| diff.map(Number::from));
    let usual =
        if has_other_checksum { "the checksums differ" } else { "only statistics were compared" };
    let reason = outside.map_or(usual.to_owned(), |figure| {
        let name = ["max", "min", "mean", "norm"][figure];
        format!("its {name} is {} against {}", short(target[figure]), short(golden[figure]))
    });
    Ok(Judgement {
        rtol: Some(rtol),
        atol: Some(atol),
        error: Some((0..4).map(relative).fold(0.0, f64::max)),
        has_other_checksum,
        drift: Some(drift::of_figures(
            [golden, target],
            [0, 1, 2, 3].map(is_comparable),
            elements(&pair[0].dims),
            printed,
            step_between(dtypes).0,
        )),
        statistics: Some(FromStatistics { max_diff, min_diff, mean_diff, norm_diff }),
        ..Judgement::because(
            if outside.is_some() || has_other_checksum { Verdict::Differs } else { Verdict::Match },
            reason,
        )
    })
}
