//! The length of an axis before setup: a number, a name, or a small expression of names.

mod expr;

pub use expr::Expr;

use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::sync::{LazyLock, Mutex};

use indexmap::IndexSet;

use crate::sync::lock;
use expr::Factor;

/// The length of an axis, as far as it is known. At setup every one is `Known`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Dim {
    Known(usize),
    /// An index into the graph's dimension names.
    Named(usize),
    /// A length with no formula. Equal numbers stand for equal lengths.
    Opaque(usize),
    /// Such as `2 * n + 1`.
    Derived(Interned),
    #[default]
    Unknown,
}

/// The one lasting copy of an expression, so that a `Dim` is cheap to copy and compare.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Interned(&'static Expr);

impl Interned {
    fn new(expr: Expr) -> Self {
        static ALL: LazyLock<Mutex<HashSet<&'static Expr>>> = LazyLock::new(Mutex::default);
        let mut all = lock(&ALL);
        let lasting = all.get(&expr).copied().unwrap_or_else(|| Box::leak(Box::new(expr)));
        all.insert(lasting);
        Self(lasting)
    }
}

impl PartialEq for Interned {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Hash for Interned {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.0, state);
    }
}

impl From<Option<Expr>> for Dim {
    fn from(expr: Option<Expr>) -> Self {
        let Some(expr) = expr else { return Self::Unknown };
        match (expr.as_number(), expr.as_factor()) {
            (Some(number), _) => number.try_into().map_or(Self::Unknown, Self::Known),
            (_, Some(&Factor::Named(index))) => Self::Named(index),
            (_, Some(&Factor::Opaque(number))) => Self::Opaque(number),
            _ => Self::Derived(Interned::new(expr)),
        }
    }
}

impl Dim {
    pub fn known(self) -> Option<usize> {
        match self {
            Self::Known(length) => Some(length),
            _ => None,
        }
    }

    pub fn expr(self) -> Option<Expr> {
        match self {
            Self::Known(length) => Some(Expr::number(length.try_into().ok()?)),
            Self::Named(index) => Some(Factor::Named(index).into()),
            Self::Opaque(number) => Some(Factor::Opaque(number).into()),
            Self::Derived(Interned(expr)) => Some(expr.clone()),
            Self::Unknown => None,
        }
    }

    /// Whether the two are equal in every run.
    pub fn equals(self, other: Self) -> bool {
        self == other && self != Self::Unknown
    }

    /// The best description of two lengths that must be equal, or `None` if they cannot be.
    pub fn unify(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Known(a), Self::Known(b)) => (a == b).then_some(self),
            (_, Self::Known(_)) | (Self::Unknown, _) => Some(other),
            _ => Some(self),
        }
    }

    /// NumPy's broadcasting rule for one axis.
    pub fn broadcast(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Known(1), dim) | (dim, Self::Known(1)) => Some(dim),
            (Self::Known(_), _) | (_, Self::Known(_)) => self.unify(other),
            _ if self == other => Some(self),
            // Either may turn out to be 1.
            _ => Some(self.expr().zip(other.expr()).and_then(|(a, b)| a.broadcast(&b)).into()),
        }
    }

    pub fn show(self, names: &IndexSet<String>) -> String {
        match self {
            Self::Known(length) => length.to_string(),
            _ => self.expr().and_then(|expr| expr.show(names)).unwrap_or_else(|| "?".to_owned()),
        }
    }
}
