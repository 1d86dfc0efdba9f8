use std::fmt::Display;

use ar_core::ErrorKind;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(ascend_runner, Error, PyException, "Every error that this package raises.");
pyo3::create_exception!(
    ascend_runner,
    UnsupportedError,
    Error,
    "A valid request that is not implemented, refused before anything runs."
);

/// Lets `?` take both the engine's errors and Python's.
pub enum Failure {
    Engine(ar_core::Error),
    Python(PyErr),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    /// Says which argument an error is about. Exceptions that are not ours pass unchanged.
    pub fn within(self, py: Python, place: impl Display) -> Self {
        match self {
            Self::Engine(error) => Self::Engine(error.within(place)),
            Self::Python(error) if error.is_instance_of::<Error>(py) => Self::Python(
                PyErr::from_type(error.get_type(py), format!("{place}: {}", error.value(py))),
            ),
            other => other,
        }
    }
}

impl From<ar_core::Error> for Failure {
    fn from(error: ar_core::Error) -> Self {
        Self::Engine(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(error) => error,
            Failure::Engine(error) => match error.kind() {
                ErrorKind::Failed => Error::new_err(error.to_string()),
                ErrorKind::Unsupported => UnsupportedError::new_err(error.to_string()),
            },
        }
    }
}
