use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is wrong, or could not be carried out.
    Failed,
    /// The request is valid, but not implemented.
    Unsupported,
}

/// Cheap to clone, because one failure reaches every waiter.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    #[cold]
    pub fn new(message: impl Display) -> Self {
        Self { kind: ErrorKind::Failed, message: message.to_string().into() }
    }

    #[cold]
    pub fn unsupported(message: impl Display) -> Self {
        Self { kind: ErrorKind::Unsupported, ..Self::new(message) }
    }

    #[cold]
    pub fn io(action: &str, path: &Path, cause: impl Display) -> Self {
        Self::new(format_args!("cannot {action} {}: {cause}", path.display()))
    }

    /// Says where the error happened.
    #[cold]
    pub fn within(self, place: impl Display) -> Self {
        Self { kind: self.kind, ..Self::new(format_args!("{place}: {self}")) }
    }

    /// Passes on the failure of a run whose results were needed. Passing it on again adds nothing.
    #[cold]
    pub fn of_earlier_run(self) -> Self {
        const PLACE: &str = "this needs a tensor from an earlier run, which failed";
        if self.message.starts_with(PLACE) { self } else { self.within(PLACE) }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Returns an error with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::Error::new(format_args!($($message)+)).into())
    };
}

/// Returns an error with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)+);
        }
    };
}
