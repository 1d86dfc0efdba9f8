//! From the verdicts of tensors to the operator to blame.

use ar_core::device::Side;
use ar_formats::dump::Kind;
use serde::Serialize;

use crate::judgement::{Judgement, Verdict, as_number};
use crate::pairing::{Pairing, either};

/// An operator that multiplies its inputs' error by less than this only carries it on.
const JUMP: f64 = 4.0;

#[derive(Debug, Serialize)]
pub struct Growth {
    op: String,
    #[serde(serialize_with = "as_number")]
    input_error: Option<f64>,
    #[serde(serialize_with = "as_number")]
    output_error: Option<f64>,
}

#[derive(Debug, Default, Serialize)]
pub struct Findings {
    /// The first operator whose inputs match and whose outputs do not.
    first_divergence: Option<String>,
    /// The row of its first output that differs.
    divergent_row: Option<usize>,
    /// Whether most of that one's error was in its inputs already.
    gradual: bool,
    /// The operator that multiplies the error most, if anything differs.
    largest_growth: Option<Growth>,
    /// The row of the first tensor that differs.
    first_difference: Option<usize>,
}

pub(crate) fn worst_error<'a>(rows: impl IntoIterator<Item = &'a Judgement>) -> Option<f64> {
    rows.into_iter().filter_map(|row| row.error).reduce(f64::max)
}

pub(crate) fn find(pairing: &Pairing, rows: &[Judgement]) -> Findings {
    let differs = |row: &Judgement| row.verdict == Verdict::Differs;
    // Devices run side by side, so a later device's early operator comes before the first's late one.
    let when =
        |row: usize| (pairing.nodes[pairing.tensors[row].0].order.0, row_position(pairing, row));
    let Some(first_difference) =
        (0..rows.len()).filter(|&row| differs(&rows[row])).min_by_key(|&row| when(row))
    else {
        return Findings::default();
    };
    let mut operators: Vec<_> =
        pairing.nodes.iter().filter(|pair| pair.kind == Kind::Operator).collect();
    operators.sort_by_key(|pair| pair.order);
    let mut findings = Findings { first_difference: Some(first_difference), ..Findings::default() };
    let (mut has_differed, mut carried, mut most) = (false, 0.0, 0.0);
    for pair in operators {
        // An input that was saved afterwards too may have been updated in place by then.
        let is_early = |row: &usize| either(pairing.tensors[*row].1).slot.side == Side::Before;
        let has_early = pair.inputs.clone().any(|row| is_early(&row));
        let inputs =
            pair.inputs.clone().filter(|row| !has_early || is_early(row)).map(|row| &rows[row]);
        let outputs = &rows[pair.outputs.clone()];
        // What was not compared may be wrong, unless nothing has been so far.
        let are_known =
            !pair.inputs.is_empty() && inputs.clone().all(|row| row.verdict == Verdict::Match);
        let inputs_match = are_known || (!has_differed && !inputs.clone().any(differs));
        has_differed |= inputs.clone().chain(outputs).any(differs);
        let Some(output_error) = worst_error(outputs) else { continue };
        let input_error = worst_error(inputs).unwrap_or(carried);
        carried = output_error;
        // An error of less than one rounding says nothing of where it came from.
        let rounding =
            outputs.iter().filter_map(|row| row.rtol).fold(f64::MIN_POSITIVE, f64::max) / 8.0;
        let (op, is_wrong) = (&either(pair.nodes).path, outputs.iter().any(differs));
        if inputs_match && is_wrong && findings.first_divergence.is_none() {
            findings.divergent_row = pair.outputs.clone().find(|&row| differs(&rows[row]));
            (findings.first_divergence, findings.gradual) =
                (Some(op.clone()), output_error < JUMP * input_error);
        }
        let growth = output_error / input_error.max(rounding);
        if is_wrong && growth > most {
            let (input_error, output_error) = (Some(input_error), Some(output_error));
            (most, findings.largest_growth) =
                (growth, Some(Growth { op: op.clone(), input_error, output_error }));
        }
    }
    findings
}

/// How many nodes of its step had ended when the tensor was saved.
fn row_position(pairing: &Pairing, row: usize) -> usize {
    let node = pairing.tensors[row].0;
    let is_first_child =
        |&at: &usize| pairing.nodes.get(at + 1).is_some_and(|next| next.parent == Some(at));
    let first_to_end = (node..)
        .find(|at| !is_first_child(at))
        .filter(|_| pairing.nodes[node].inputs.contains(&row));
    pairing.nodes[first_to_end.unwrap_or(node)].order.1
}
