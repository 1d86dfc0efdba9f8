//! Polynomials of lengths. Each has one spelling, so equal ones compare equal.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;

/// Past this many factors in all, an expression is given up.
const MAX_FACTORS: usize = 24;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Factor {
    Named(usize),
    Opaque(usize),
    /// A quotient that is rounded down. The divisor is above 1.
    Floor(Box<Expr>, i64),
    Least(BTreeSet<Expr>),
    /// The one that is not 1, of lengths that broadcast.
    Broadcast(BTreeSet<Expr>),
}

impl Factor {
    fn parts(&self) -> Vec<&Expr> {
        match self {
            Self::Named(_) | Self::Opaque(_) => Vec::new(),
            Self::Floor(expr, _) => vec![expr],
            Self::Least(all) | Self::Broadcast(all) => all.iter().collect(),
        }
    }

    fn value(&self, lengths: &[usize]) -> Option<i64> {
        let parts = || self.parts().iter().map(|x| x.value(lengths)).collect::<Option<Vec<_>>>();
        match self {
            Self::Named(index) => lengths[*index].try_into().ok(),
            Self::Opaque(_) => None,
            Self::Floor(expr, divisor) => Some(expr.value(lengths)?.div_euclid(*divisor)),
            Self::Least(_) => parts()?.into_iter().min(),
            Self::Broadcast(_) => parts()?.into_iter().find(|&length| length != 1).or(Some(1)),
        }
    }

    fn is_never_negative(&self) -> bool {
        matches!(self, Self::Broadcast(_)) || self.parts().iter().all(|part| part.is_at_least(0))
    }
}

/// A sum of terms, each a sorted list of factors with a coefficient that is not 0.
///
/// Arithmetic gives `None` where the result overflows, or has no short form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Expr(BTreeMap<Vec<Factor>, i64>);

impl From<Factor> for Expr {
    fn from(factor: Factor) -> Self {
        Self([(vec![factor], 1)].into())
    }
}

impl Expr {
    pub fn number(value: i64) -> Self {
        Self((value != 0).then_some((Vec::new(), value)).into_iter().collect())
    }

    fn of_terms(terms: impl IntoIterator<Item = Option<(Vec<Factor>, i64)>>) -> Option<Self> {
        let mut sum = Self::default();
        for term in terms {
            let (mut factors, coefficient) = term?;
            factors.sort();
            let total = sum.0.entry(factors).or_default();
            *total = total.checked_add(coefficient)?;
        }
        sum.0.retain(|_, coefficient| *coefficient != 0);
        (sum.size() <= MAX_FACTORS).then_some(sum)
    }

    fn size(&self) -> usize {
        let size = |factor: &Factor| 1 + factor.parts().into_iter().map(Self::size).sum::<usize>();
        self.0.keys().flatten().map(size).sum()
    }

    /// Whether the lengths of the named dimensions decide its value.
    pub fn is_computable(&self) -> bool {
        let is_computable = |factor: &Factor| {
            !matches!(factor, Factor::Opaque(_))
                && factor.parts().into_iter().all(Self::is_computable)
        };
        self.0.keys().flatten().all(is_computable)
    }

    /// `lengths` are those of the named dimensions.
    pub fn value(&self, lengths: &[usize]) -> Option<i64> {
        self.0.iter().try_fold(0i64, |sum, (factors, &scale)| {
            sum.checked_add(
                factors.iter().try_fold(scale, |x, y| x.checked_mul(y.value(lengths)?))?,
            )
        })
    }

    fn terms(&self) -> impl Iterator<Item = (Vec<Factor>, i64)> {
        self.0.iter().map(|(factors, &coefficient)| (factors.clone(), coefficient))
    }

    pub fn as_number(&self) -> Option<i64> {
        self.0.keys().all(Vec::is_empty).then(|| self.0.values().sum())
    }

    pub(super) fn as_factor(&self) -> Option<&Factor> {
        let (factors, &coefficient) = self.0.first_key_value()?;
        factors.first().filter(|_| (self.0.len(), factors.len(), coefficient) == (1, 1, 1))
    }

    /// True only if that holds for all lengths.
    pub fn is_at_least(&self, least: i64) -> bool {
        let mut varying = self.0.iter().filter(|(factors, _)| !factors.is_empty());
        self.0.get(&Vec::new()).copied().unwrap_or(0) >= least
            && varying
                .all(|(factors, &scale)| scale > 0 && factors.iter().all(Factor::is_never_negative))
    }

    pub fn plus(&self, other: &Self) -> Option<Self> {
        Self::of_terms(self.terms().chain(other.terms()).map(Some))
    }

    pub fn minus(&self, other: &Self) -> Option<Self> {
        self.plus(&other.times(&Self::number(-1))?)
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        let pairs = self.0.iter().flat_map(|own| other.0.iter().map(move |theirs| (own, theirs)));
        Self::of_terms(
            pairs.map(|((a, x), (b, y))| Some(([&a[..], b].concat(), x.checked_mul(*y)?))),
        )
    }

    /// The quotient, if no length leaves a remainder. The divisor is taken not to be 0.
    pub fn exactly_over(&self, divisor: &Self) -> Option<Self> {
        let (factors, &scale) = divisor.0.first_key_value()?;
        let divided = |(mut own, coefficient): (Vec<Factor>, i64)| {
            for factor in factors {
                own.remove(own.iter().position(|x| x == factor)?);
            }
            (coefficient.checked_rem(scale)? == 0).then(|| (own, coefficient / scale))
        };
        // The first term of the divisor proposes a quotient, and multiplying checks it.
        let proposed: Vec<_> = self.terms().filter_map(divided).collect();
        let one_term = proposed.iter().map(|term| Self::of_terms([Some(term.clone())]));
        let all = Self::of_terms(proposed.iter().cloned().map(Some));
        let mut candidates = std::iter::once(all).chain(one_term).flatten();
        candidates.find(|quotient| quotient.times(divisor).as_ref() == Some(self))
    }

    /// The quotient, rounded down.
    pub fn floor_over(&self, divisor: i64) -> Option<Self> {
        (divisor > 0).then_some(())?;
        let part = |of: fn(i64, i64) -> i64| {
            Self::of_terms(self.terms().map(|(factors, x)| Some((factors, of(x, divisor)))))
        };
        let (whole, rest) = (part(i64::div_euclid)?, part(i64::rem_euclid)?);
        match rest.as_number() {
            Some(_) => Some(whole),
            None => whole.plus(&Factor::Floor(Box::new(rest), divisor).into()),
        }
    }

    pub fn least(&self, other: &Self) -> Option<Self> {
        let parts = |x: &Self| match x.as_factor() {
            Some(Factor::Least(all)) => all.clone(),
            _ => [x.clone()].into(),
        };
        let mut all = &parts(self) | &parts(other);
        for part in all.clone() {
            let is_above = |x: &Self| *x != part && part.minus(x).is_some_and(|x| x.is_at_least(0));
            if all.iter().any(is_above) {
                all.remove(&part);
            }
        }
        Self::one_of(all, Factor::Least)
    }

    pub(super) fn broadcast(&self, other: &Self) -> Option<Self> {
        let parts = |x: &Self| match x.as_factor() {
            Some(Factor::Broadcast(all)) => all.clone(),
            _ => [x.clone()].into(),
        };
        // A table that is cut to a length broadcasts with that length only if it was long enough.
        let all = &parts(self) | &parts(other);
        let is_cut = |x: &Self| match x.as_factor() {
            Some(Factor::Least(bounds)) => {
                let mut short = bounds.iter().filter(|x| !x.is_at_least(2));
                short.next().is_some_and(|x| all.contains(x)) && short.next().is_none()
            }
            _ => false,
        };
        Self::one_of(all.iter().filter(|x| !is_cut(x)).cloned().collect(), Factor::Broadcast)
    }

    fn one_of(mut all: BTreeSet<Self>, choice: fn(BTreeSet<Self>) -> Factor) -> Option<Self> {
        if all.len() == 1 {
            all.pop_first()
        } else {
            Self::of_terms([Some((vec![choice(all)], 1))])
        }
    }

    /// `None` if it has no simple spelling.
    pub(super) fn show(&self, names: &IndexSet<String>) -> Option<String> {
        let factor = |factor: &Factor| match factor {
            Factor::Named(index) => Some(names[*index].clone()),
            Factor::Floor(expr, divisor) => Some(format!("(({})//{divisor})", expr.show(names)?)),
            _ => None,
        };
        let term = |(factors, &scale): (&Vec<Factor>, &i64)| {
            let number = (scale != 1 || factors.is_empty()).then(|| Some(scale.to_string()));
            let parts = number.into_iter().chain(factors.iter().map(factor));
            Some(parts.collect::<Option<Vec<_>>>()?.join("*"))
        };
        let terms = self.0.iter().rev().map(term).collect::<Option<Vec<_>>>()?;
        Some(terms.join("+").replace("+-", "-"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expressions_have_the_values_of_the_arithmetic_that_made_them() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let lengths = [random.usize(..9), random.usize(..9)];
            let mut made =
                Vec::from([0, 1].map(|at| (Factor::Named(at).into(), lengths[at] as i64)));
            made.extend([-3, 2].map(|number| (Expr::number(number), number)));
            for _ in 0..5 {
                let [(a, x), (b, y)] = [(); 2].map(|()| made[random.usize(..made.len())].clone());
                let (expr, expected) = match random.u8(..6) {
                    0 => (a.plus(&b), x + y),
                    1 => (a.minus(&b), x - y),
                    2 => (a.times(&b), x * y),
                    3 if y != 0 => (a.exactly_over(&b), x / y),
                    4 => (a.least(&b), x.min(y)),
                    _ => (a.floor_over(3), x.div_euclid(3)),
                };
                let Some(expr) = expr else { continue };
                assert_eq!(expr.value(&lengths), Some(expected));
                assert!(!expr.is_at_least(1) || expected >= 1);
                made.push((expr, expected));
            }
        }
    }

    #[test]
    fn a_strided_convolution_has_a_shape_that_can_be_read() {
        let n = Expr::from(Factor::Named(0));
        let output =
            n.minus(&Expr::number(3)).and_then(|x| x.floor_over(2)?.plus(&Expr::number(1)));
        assert_eq!(output.unwrap().show(&["n".to_owned()].into()).unwrap(), "((n+1)//2)-1");
        let sum = n.plus(&Factor::Opaque(0).into()).unwrap();
        assert_eq!(sum.times(&n).unwrap().exactly_over(&sum), Some(n));
    }
}
