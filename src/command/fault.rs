//! Something that is wrong, and what to do about it.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{cause}")]
pub struct Fault {
    pub cause: String,
    pub remedy: String,
}

impl Fault {
    pub fn new(cause: impl ToString, remedy: impl ToString) -> Self {
        Self { cause: cause.to_string(), remedy: remedy.to_string() }
    }
}
