//! Patterns of operators, and finding one that ends at a value.
//!
//! A pattern reads like the formula that it matches: `any("x") * unary(Sigmoid, any("x"))`. Equal
//! names have to match equal values, and a commutative operator matches in either order.

use std::fmt;
use std::sync::Arc;

use ar_core::graph::ValueId;
use ar_core::op::{BinaryFn, UnaryFn};
use ar_core::{DType, Op};

use crate::draft::Draft;

type Name = &'static str;

#[derive(Clone)]
pub(crate) enum Pattern {
    Any,
    /// A constant float of one element, with this value if one is given.
    Scalar(Option<f64>),
    /// An operator that passes the test, on these inputs.
    Op(String, Arc<dyn Fn(&Op) -> bool + Send + Sync>, Vec<Pattern>),
    /// The first that leads to a match.
    Either(Vec<Pattern>),
    Named(Name, Box<Pattern>),
}

pub(crate) fn any(name: Name) -> Pattern {
    Pattern::Any.named(name)
}

pub(crate) fn scalar(name: Name) -> Pattern {
    Pattern::Scalar(None).named(name)
}

pub(crate) fn either<const N: usize>(choices: [Pattern; N]) -> Pattern {
    Pattern::Either(choices.into())
}

/// `op!(Softmax, x)` matches that operator on those inputs, whatever its parameters.
macro_rules! op {
    ($name:ident $(, $input:expr)+) => {
        Pattern::Op(stringify!($name).into(), std::sync::Arc::new(|op| matches!(op, ar_core::Op::$name(_))), vec![$($input),+])
    };
}
pub(crate) use op;

pub(crate) fn unary(function: UnaryFn, x: Pattern) -> Pattern {
    let test = move |op: &Op| matches!(op, Op::Unary(op) if op.function == function);
    Pattern::Op(format!("{function:?}"), Arc::new(test), vec![x])
}

pub(crate) fn binary(function: BinaryFn, x: impl Into<Pattern>, y: impl Into<Pattern>) -> Pattern {
    let test = move |op: &Op| matches!(op, Op::Binary(op) if op.function == function);
    Pattern::Op(format!("{function:?}"), Arc::new(test), vec![x.into(), y.into()])
}

/// The product of three, however they are grouped.
pub(crate) fn product(a: &Pattern, b: &Pattern, c: &Pattern) -> Pattern {
    either([[a, b, c], [a, c, b], [b, c, a]].map(|[x, y, z]| x.clone() * y.clone() * z.clone()))
}

impl Pattern {
    pub fn named(self, name: Name) -> Self {
        Self::Named(name, Box::new(self))
    }

    /// With or without a further step.
    pub fn maybe(self, step: impl FnOnce(Self) -> Self) -> Self {
        either([step(self.clone()), self])
    }

    /// Whether a match can end with this operator. It spares most nodes a search.
    pub fn may_end_with(&self, op: &Op) -> bool {
        match self {
            Self::Any | Self::Scalar(_) => false,
            Self::Op(_, test, _) => test(op),
            Self::Either(choices) => choices.iter().any(|choice| choice.may_end_with(op)),
            Self::Named(_, pattern) => pattern.may_end_with(op),
        }
    }
}

impl From<f64> for Pattern {
    fn from(value: f64) -> Self {
        Self::Scalar(Some(value))
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident $function:ident;)+) => {$(
        impl<T: Into<Pattern>> std::ops::$name<T> for Pattern {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                binary(BinaryFn::$function, self, other)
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

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any value"),
            Self::Scalar(None) => f.write_str("a constant number"),
            Self::Scalar(Some(value)) => write!(f, "the constant {value}"),
            Self::Op(name, ..) => f.write_str(name),
            Self::Either(choices) => choices[0].fmt(f),
            Self::Named(name, _) => write!(f, "the same {name} as elsewhere in the pattern"),
        }
    }
}

/// A match, or the part of one that has been found.
#[derive(Default)]
pub(crate) struct Found {
    named: Vec<(Name, ValueId)>,
    /// The matched nodes, last first. One that the pattern names twice is here twice.
    pub nodes: Vec<usize>,
    /// For the log: the most nodes that any failed attempt matched, and what it lacked.
    pub nearest: Option<(usize, String)>,
}

/// Says whether the search is over.
type Next<'a> = &'a mut dyn FnMut(&mut Found) -> bool;

/// Whether a constant is `wanted`, as nearly as its type and a model's author write it.
fn is_close(given: f64, wanted: f64, dtype: DType) -> bool {
    let tolerance = match dtype {
        DType::BF16 => 4e-3,
        DType::F16 => 5e-4,
        DType::F32 => 2e-7,
        _ => 1e-15,
    };
    (given - wanted).abs() <= tolerance * wanted.abs()
}

impl Found {
    pub fn get(&self, name: Name) -> Option<ValueId> {
        self.named.iter().find(|(own, _)| *own == name).map(|&(_, value)| value)
    }

    /// Calls `next` for each way in which `pattern` ends at `value`, until that returns true.
    pub fn search(&mut self, draft: &Draft, pattern: &Pattern, value: ValueId, next: Next) -> bool {
        match pattern {
            Pattern::Any => next(self),
            Pattern::Scalar(wanted) => {
                let fits =
                    |given| wanted.is_none_or(|x| is_close(given, x, draft.signature(value).dtype));
                if draft.scalar(value).is_some_and(fits) {
                    next(self)
                } else {
                    self.miss(draft, pattern, value)
                }
            }
            Pattern::Either(choices) => choices.iter().any(|x| self.search(draft, x, value, next)),
            Pattern::Named(name, inner) => match self.get(name) {
                Some(known) if known == value => next(self),
                Some(_) => self.miss(draft, pattern, value),
                None => {
                    self.named.push((name, value));
                    self.search(draft, inner, value, next) || self.named.pop().is_none()
                }
            },
            Pattern::Op(_, test, patterns) => {
                let fits = |&index: &usize| {
                    let node = draft.node(index);
                    // What a view does shows in the types.
                    let is_known =
                        !node.has_stand_ins() || (node.op.is_view() && node.late.is_empty());
                    test(&node.op) && node.inputs.len() == patterns.len() && is_known
                };
                let Some(index) = draft.maker(value).filter(fits) else {
                    return self.miss(draft, pattern, value);
                };
                let (op, inputs) = (&draft.node(index).op, &draft.node(index).inputs[..]);
                self.nodes.push(index);
                self.search_all(draft, patterns, inputs, next)
                    || (op.is_commutative()
                        && inputs[0] != inputs[1]
                        && self.search_all(draft, patterns, &[inputs[1], inputs[0]], next))
                    || self.nodes.pop().is_none()
            }
        }
    }

    fn search_all(
        &mut self,
        draft: &Draft,
        patterns: &[Pattern],
        values: &[ValueId],
        next: Next,
    ) -> bool {
        let Some((first, rest)) = patterns.split_first() else { return next(self) };
        self.search(draft, first, values[0], &mut |found| {
            found.search_all(draft, rest, &values[1..], next)
        })
    }

    fn miss(&mut self, draft: &Draft, expected: &Pattern, value: ValueId) -> bool {
        if draft.settings.keeps_log && self.nearest.as_ref().is_none_or(|x| x.0 < self.nodes.len())
        {
            let given = match (draft.scalar(value), draft.maker(value)) {
                (Some(number), _) => format!("the constant {number}"),
                (_, Some(node)) => format!("the result of {}", draft.label(node)),
                _ => "an input or a weight".to_owned(),
            };
            self.nearest = Some((self.nodes.len(), format!("it has {given}, expected {expected}")));
        }
        false
    }

    pub fn clear(&mut self) {
        self.named.clear();
        self.nodes.clear();
        self.nearest = None;
    }
}
