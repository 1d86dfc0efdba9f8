use std::any::Any;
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

/// What the user's own code raised, which only the bindings look inside.
pub type Cause = Arc<dyn Any + Send + Sync>;

/// Cheap to clone, because one failure reaches every waiter.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    reason_len: usize,
    cause: Option<Cause>,
    /// An `op::Subject`, if an operator could not be set up.
    subject: Option<Cause>,
    /// The name and path of the operator that failed when it ran.
    operator: Option<[String; 2]>,
    task: Option<usize>,
    /// The file and line that the message names, if a node could not be added to a graph.
    line: Option<String>,
    /// Whether it is another run's failure, which has failed this one.
    is_passed_on: bool,
    is_of_earlier_run: bool,
}

impl Error {
    #[cold]
    pub fn new(message: impl Display) -> Self {
        let (kind, message) = (ErrorKind::Failed, message.to_string());
        Self(Arc::new(Details {
            kind,
            reason_len: message.len(),
            message,
            cause: None,
            subject: None,
            operator: None,
            task: None,
            line: None,
            is_passed_on: false,
            is_of_earlier_run: false,
        }))
    }

    fn changed(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    #[cold]
    pub fn unsupported(message: impl Display) -> Self {
        Self::new(message).changed(|details| details.kind = ErrorKind::Unsupported)
    }

    #[cold]
    pub fn caused_by(self, cause: Cause) -> Self {
        self.changed(|details| details.cause = Some(cause))
    }

    #[cold]
    pub fn about(self, subject: impl Any + Send + Sync) -> Self {
        self.changed(|details| details.subject = Some(Arc::new(subject)))
    }

    /// Says which task of the failed run is to blame, with its operator's name and path.
    #[cold]
    pub fn at_task(self, task: usize, operator: [String; 2]) -> Self {
        self.changed(|details| {
            (details.task, details.operator) = (Some(task), Some(operator));
            details.is_passed_on = false;
        })
    }

    #[cold]
    pub fn at_line(self, line: impl Display) -> Self {
        self.changed(|details| details.line = Some(line.to_string()))
    }

    /// Makes one run's failure that of another, which is not to blame.
    #[cold]
    pub fn passed_on(self, how: &str) -> Self {
        self.within(how).changed(|details| (details.task, details.is_passed_on) = (None, true))
    }

    #[cold]
    pub fn io(action: &str, path: &Path, cause: impl Display) -> Self {
        Self::new(format_args!("cannot {action} {}: {cause}", path.display()))
    }

    /// Says where the error happened.
    #[cold]
    pub fn within(self, place: impl Display) -> Self {
        self.changed(|details| details.message = format!("{place}: {}", details.message))
    }

    /// Passes on the failure of a run whose results were needed. Passing it on again adds nothing.
    #[cold]
    pub fn of_earlier_run(self) -> Self {
        if self.0.is_of_earlier_run {
            return self;
        }
        let passed = self.passed_on("this needs a tensor from an earlier run, which failed");
        passed.changed(|details| details.is_of_earlier_run = true)
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn cause(&self) -> Option<&Cause> {
        self.0.cause.as_ref()
    }

    pub fn is_passed_on(&self) -> bool {
        self.0.is_passed_on
    }

    pub fn task(&self) -> Option<usize> {
        self.0.task
    }

    pub fn line(&self) -> Option<&str> {
        self.0.line.as_deref()
    }

    pub fn subject<T: Any>(&self) -> Option<&T> {
        self.0.subject.as_deref()?.downcast_ref()
    }

    pub fn operator(&self) -> Option<&[String; 2]> {
        self.0.operator.as_ref()
    }

    /// What went wrong, without the places that [`Error::within`] has added.
    pub fn reason(&self) -> &str {
        &self.0.message[self.0.message.len() - self.0.reason_len..]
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
