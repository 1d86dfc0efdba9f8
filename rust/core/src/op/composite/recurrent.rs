//! Recurrences: RNN, GRU and LSTM in ONNX's layout, and running products. They are unrolled at setup.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::Activation;
use super::window::padded;
use crate::op::BinaryFn::GreaterEqual;
use crate::op::inference::{axes, floats, has_dtype, indices, same, same_dims};
use crate::op::{Concat, Inference, MatMul, Operator, Outputs, Ports, Term, axis_index};
use crate::{DType, Dim, Result, Shape, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cell {
    Rnn,
    /// Its gates are update, reset and hidden.
    Gru,
    /// As PyTorch's, which resets after the product.
    GruLinearBeforeReset,
    /// Its gates are input, output, forget and cell.
    Lstm,
    /// The forget gate is 1 minus the input gate.
    CoupledLstm,
}

impl Cell {
    /// Its gates, its activations and its states.
    fn counts(self) -> [usize; 3] {
        match self {
            Self::Rnn => [1, 1, 1],
            Self::Gru | Self::GruLinearBeforeReset => [3, 2, 1],
            Self::Lstm | Self::CoupledLstm => [4, 3, 2],
        }
    }
}

/// One direction of one layer. `x` is `[steps, batch, size]`. It gives each step's hidden state,
/// and then the last states.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recurrent {
    pub cell: Cell,
    pub activations: Vec<Activation>,
    pub is_reversed: bool,
    /// A bound on what the gates' activations are given.
    pub clip: Option<f64>,
    pub has_lengths: bool,
    pub has_peepholes: bool,
}

impl Recurrent {
    /// The next states. `given` is the input's share of all gates.
    fn step<'a>(
        &self,
        given: Term<'a>,
        states: &[Term<'a>],
        weights: &Weights<'a>,
    ) -> Vec<Term<'a>> {
        let (hidden, size) = (states[0], states[0].shape()[1]);
        let gate = |all: Term<'a>, at: usize| all.slice(1, at * size..(at + 1) * size);
        let active = |which: usize, x: Term<'a>| {
            self.activations[which].of(self.clip.map_or(x, |bound| x.clamp(-bound, bound)))
        };
        let own = linear(hidden, weights.recurrence, weights.bias);
        match self.cell {
            Cell::Rnn => vec![active(0, given + own)],
            Cell::Gru | Cell::GruLinearBeforeReset => {
                let gates = active(0, (given + own).slice(1, 0..2 * size));
                let (update, reset) = (gate(gates, 0), gate(gates, 1));
                let kept = match weights.after_reset {
                    Some([weight, bias]) => linear(reset * hidden, weight, bias),
                    None => reset * gate(own, 2),
                };
                vec![(-update + 1.0) * active(1, gate(given, 2) + kept) + update * hidden]
            }
            Cell::Lstm | Cell::CoupledLstm => {
                let all = given + own;
                let peeping = |at: usize, cell: Term<'a>| {
                    active(
                        0,
                        weights.peepholes.map_or(gate(all, at), |x| x[at] * cell + gate(all, at)),
                    )
                };
                let input = peeping(0, states[1]);
                let forget =
                    if self.cell == Cell::Lstm { peeping(2, states[1]) } else { -input + 1.0 };
                let cell = forget * states[1] + input * active(1, gate(all, 3));
                vec![peeping(1, cell) * self.activations[2].of(cell), cell]
            }
        }
    }
}

struct Weights<'a> {
    recurrence: Term<'a>,
    bias: Term<'a>,
    /// The hidden gate's rows of the two, where they come after the reset.
    after_reset: Option<[Term<'a>; 2]>,
    peepholes: Option<[Term<'a>; 3]>,
}

fn linear<'a>(x: Term<'a>, weight: Term<'a>, bias: Term<'a>) -> Term<'a> {
    x.apply(MatMul { transpose_b: true }, &[x, weight, bias])
}

impl Operator for Recurrent {
    fn type_name(&self) -> &'static str {
        ["RNN", "GRU", "LSTM"][self.cell.counts()[1] - 1]
    }

    fn ports(&self) -> Ports {
        let ports = Ports::new(&["x", "weight", "recurrence", "bias", "hidden"]);
        let ports = ports.with("cell", self.cell.counts()[2] == 2);
        ports.with("peepholes", self.has_peepholes).with("lengths", self.has_lengths)
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let ([gates, activations, states], x) = (self.cell.counts(), &cx.inputs[0]);
        ensure!(self.activations.len() == activations, "expected {activations} activations");
        floats("x", x)?;
        let [steps, mut batch, width] = axes("x", x, "[steps, batch, size]")?;
        let [_, size] = axes("recurrence", &cx.inputs[2], "[gates * hidden size, hidden size]")?;
        let times = |count: usize| {
            size.known().map_or(Dim::Unknown, |size| Dim::Known(count.saturating_mul(size)))
        };
        for (&port, value) in self.ports().names().iter().zip(cx.inputs).skip(1) {
            if port == "lengths" {
                indices(port, value)?;
                batch = same(
                    "the batches of x and lengths",
                    batch,
                    axes::<1>(port, value, "[batch]")?[0],
                )?;
                continue;
            }
            let expected: &[Dim] = match port {
                "weight" => &[times(gates), width],
                "recurrence" => &[times(gates), size],
                "bias" => &[times(2 * gates)],
                "peepholes" => &[times(3)],
                _ => &[batch, size],
            };
            has_dtype(port, value, x.dtype)?;
            same_dims(
                &format!("the shape of {port} and the one that fits"),
                &value.dims,
                expected,
            )?;
        }
        let mut outputs: Outputs =
            smallvec![x.with_dims([steps, batch, size].into_iter().collect())];
        outputs.resize(1 + states, x.with_dims([batch, size].into_iter().collect()));
        Ok(outputs)
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (ports, dtype) = (self.ports(), inputs[0].dtype());
        let port = |name| ports.find(name, inputs).map(|x| x.widened());
        let (x, recurrence, biases) = (port("x")?, port("recurrence")?, port("bias")?);
        let ([steps, batch], [rows, size]) =
            (*x.shape().first_chunk()?, *recurrence.shape().first_chunk()?);
        let (given, bias) =
            (linear(x, port("weight")?, biases.slice(0, 0..rows)), biases.slice(0, rows..2 * rows));
        let weights = Weights {
            recurrence,
            bias,
            after_reset: (self.cell == Cell::Gru)
                .then(|| [recurrence, bias].map(|x| x.slice(0, 2 * size..rows))),
            peepholes: port("peepholes")
                .map(|x| [0, 1, 2].map(|at| x.slice(0, at * size..(at + 1) * size))),
        };
        let lengths = port("lengths").map(|x| x.reshape(&[batch, 1]));
        let mut states: Vec<_> = ["hidden", "cell"].into_iter().filter_map(port).collect();
        let mut all = vec![x.number(0.0).broadcast_to(&[0, batch, size]); steps.max(1)];
        for step in (0..steps).map(|at| if self.is_reversed { steps - 1 - at } else { at }) {
            let own = given.slice(0, step..step + 1).reshape(&[batch, rows]);
            let mut next = self.step(own, &states, &weights);
            let mut shown = next[0];
            if let Some(lengths) = lengths {
                let is_over = lengths.number(step as f64).binary(GreaterEqual, lengths);
                next.iter_mut()
                    .zip(&states)
                    .for_each(|(new, &old)| *new = new.unless(is_over, old));
                shown = shown.unless(is_over, 0.0);
            }
            (all[step], states) = (shown.reshape(&[1, batch, size]), next);
        }
        // A sequence of no steps has no last state.
        let is_empty = lengths.map(|x| x.number(0.0).binary(GreaterEqual, x));
        let last =
            states.into_iter().map(|x| is_empty.map_or(x, |is_empty| x.unless(is_empty, 0.0)));
        Some(
            [x.apply(Concat { axis: 0 }, &all)]
                .into_iter()
                .chain(last)
                .map(|y| y.cast(dtype))
                .collect(),
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CumProd {
    pub axis: i64,
}

impl Operator for CumProd {
    fn type_name(&self) -> &'static str {
        "Cumprod"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        ensure!(x.dtype != DType::Bool, "x must be a number, not bool");
        axis_index(self.axis, x.rank()).map(|_| smallvec![*x])
    }

    /// Each round doubles how many factors every element has.
    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let shape: Shape = inputs[0].shape();
        let axis = axis_index(self.axis, shape.len()).ok()?;
        let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|x| x.iter().product());
        let shifts = (0..).map(|round| 1 << round).take_while(|&shift| shift < shape[axis] as i64);
        let x = inputs[0].widened().reshape(&[outer, shape[axis], inner]);
        let y = shifts.fold(x, |y, shift| y * padded(y, &[[shift, -shift], [0, 0]], 1.0));
        Some(vec![y.cast(inputs[0].dtype()).reshape(&shape)])
    }
}
