//! Writing a composite operator as a formula. It is done at setup, so every length is a number.

use std::cell::RefCell;
use std::ops::Range;

use super::*;
use crate::{DType, Shape};

/// One operator of an expansion. Tensors are indices into the expansion's list.
pub struct Step {
    pub op: Op,
    pub inputs: Vec<usize>,
    pub outputs: Range<usize>,
}

#[derive(Default)]
pub struct Expansion {
    /// The composite's inputs come first.
    pub tensors: Vec<TensorDesc>,
    pub steps: Vec<Step>,
    pub results: Vec<usize>,
    /// Kept to the end, so that formulas need no `?`.
    failure: Option<Error>,
}

impl Expansion {
    /// `None` if the operator is a primitive.
    pub fn of(op: &Op, inputs: &[TensorDesc]) -> Result<Option<Self>> {
        let draft = RefCell::new(Self { tensors: inputs.to_vec(), ..Self::default() });
        let terms: Vec<_> = (0..inputs.len()).map(|index| Term { draft: &draft, index }).collect();
        let Some(results) = op.expand(&terms) else { return Ok(None) };
        let results = results.iter().map(|term| term.index).collect();
        let expansion = Self { results, ..draft.take() };
        expansion.failure.clone().map_or(Ok(Some(expansion)), Err)
    }

    fn add(&mut self, op: Op, inputs: Vec<usize>) -> Result<usize> {
        let given: Vec<_> = inputs.iter().map(|&at| Signature::from(&self.tensors[at])).collect();
        let cx = Inference { inputs: &given, dim_names: &Default::default(), dim_lengths: None };
        let first = self.tensors.len();
        for output in cx.outputs_of(&*op)? {
            let shape = output.known_shape().expect("known inputs give known outputs");
            self.tensors.push(TensorDesc::new(output.dtype, &shape)?);
        }
        self.steps.push(Step { op, inputs, outputs: first..self.tensors.len() });
        Ok(first)
    }
}

/// A tensor in a formula.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    draft: &'a RefCell<Expansion>,
    index: usize,
}

/// A term, or a number that takes the type of the term beside it.
pub trait Operand<'a> {
    fn beside(self, other: Term<'a>) -> Term<'a>;
}

impl<'a> Operand<'a> for Term<'a> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, other: Term<'a>) -> Term<'a> {
        other.number(self)
    }
}

fn lengths(shape: &[usize]) -> Vec<DimSpec> {
    shape.iter().map(|&length| DimSpec::Length(length as i64)).collect()
}

impl<'a> Term<'a> {
    pub fn dtype(self) -> DType {
        self.draft.borrow().tensors[self.index].dtype()
    }

    pub fn shape(self) -> Shape {
        self.draft.borrow().tensors[self.index].shape().iter().copied().collect()
    }

    /// The first output of `op`, in the same formula as this term.
    pub fn apply(self, op: impl Into<Op>, inputs: &[Self]) -> Self {
        let mut draft = self.draft.borrow_mut();
        let added = draft.add(op.into(), inputs.iter().map(|term| term.index).collect());
        let index = added.unwrap_or_else(|error| {
            draft.failure.get_or_insert(error);
            self.index
        });
        Self { index, ..self }
    }

    /// One number of this term's type.
    pub fn number(self, value: f64) -> Self {
        self.apply(Fill { dtype: self.dtype(), value }, &[])
    }

    pub fn clamp(self, least: f64, most: f64) -> Self {
        self.binary(BinaryFn::Maximum, least).binary(BinaryFn::Minimum, most)
    }

    /// The second output of the operator whose first this is.
    pub fn second(self) -> Self {
        let has_failed = self.draft.borrow().failure.is_some();
        Self { index: self.index + usize::from(!has_failed), ..self }
    }

    pub fn then(self, op: impl Into<Op>) -> Self {
        self.apply(op, &[self])
    }

    pub fn unary(self, function: UnaryFn) -> Self {
        self.then(Unary { function })
    }

    pub fn binary(self, function: BinaryFn, other: impl Operand<'a>) -> Self {
        self.apply(Binary { function }, &[self, other.beside(self)])
    }

    /// `other` where `condition` holds, and this term elsewhere.
    pub fn unless(self, condition: Self, other: impl Operand<'a>) -> Self {
        self.apply(Where {}, &[condition, other.beside(self), self])
    }

    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.then(Cast { dtype }) }
    }

    /// Half types as float32, so that a formula rounds only once.
    pub fn widened(self) -> Self {
        self.cast(self.dtype().widened())
    }

    /// The axes stay, with length 1.
    pub fn reduce(self, function: ReduceFn, axis: &Option<Axes>) -> Self {
        self.then(Reduce::new(function, axis, true))
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        self.then(Reshape { shape: lengths(shape), copies_zeros: false })
    }

    pub fn broadcast_to(self, shape: &[usize]) -> Self {
        self.then(BroadcastTo { shape: lengths(shape), both_ways: false })
    }

    pub fn transpose(self, order: &[usize]) -> Self {
        if order.is_sorted() { self } else { self.then(Transpose::with_order(order)) }
    }

    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        let mut slices = vec![AxisSlice::Range(None, None, 1); self.shape().len()];
        slices[axis] = AxisSlice::Range(Some(range.start as i64), Some(range.end as i64), 1);
        self.then(Slice { slices })
    }

    /// `0, 1, ..., count - 1`
    pub fn positions(self, count: usize) -> Self {
        self.apply(Arange { count: count as i64 }, &[])
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident $function:ident;)+) => {$(
        impl<'a, T: Operand<'a>> std::ops::$name<T> for Term<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryFn::$function, other)
            }
        }
    )+};
}

arithmetic! {
    Add add Add;
    Sub sub Subtract;
    Mul mul Multiply;
    Div div Divide;
}

impl std::ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryFn::Negative)
    }
}
