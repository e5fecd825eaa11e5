//! Who may end a piece of work.

/// Whose word ends a piece of work.
#[derive(Clone, Debug)]
pub enum Authority {
    /// The holder of this token, or with `None` anyone, as long as it is not claimed.
    Token(Option<String>),
    Person,
}
