//! What can be told of a route's jq without running it.

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Term};
use jaq_core::ops::Cmp;
use jaq_core::path::Part;

/// The fields that every event has. None is ever null or false, and jq takes even `""` and `[]` as true.
pub(crate) const FIELDS: [&str; 10] =
    ["source", "kind", "action", "author", "repo", "branch", "title", "text", "url", "tags"];

type Jq<'a> = Term<&'a str>;

pub(crate) struct Condition<'a>(Jq<'a>);

/// A field of the event that is compared, with the string that it is compared to, if it is one.
pub(super) type Comparison<'a> = (&'a str, Option<&'a str>);

impl<'a> Condition<'a> {
    pub fn parse(expr: &'a str) -> Option<Self> {
        jaq_core::load::parse(expr, |parser| parser.term()).map(Self)
    }

    /// Whether an assignment stands where a test should.
    pub fn assigns(&self) -> bool {
        assigns(&self.0, true)
    }

    /// `false` where that cannot be told.
    pub fn always_matches(&self) -> bool {
        is_always_true(&self.0)
    }

    /// Whether it plainly says that it takes everything.
    pub fn is_catch_all(&self) -> bool {
        matches!(self.0, Term::Id | Term::Call("true", _))
    }

    pub fn comparisons(&self) -> Vec<Comparison<'a>> {
        comparisons(&self.0)
    }
}

/// `is_tested` is false for what only feeds a pipe, where an assignment is a proper step.
fn assigns(term: &Jq<'_>, is_tested: bool) -> bool {
    match term {
        Term::BinOp(left, operator, right) => match operator {
            BinaryOp::Assign => is_tested,
            BinaryOp::And | BinaryOp::Or => assigns(left, true) || assigns(right, true),
            BinaryOp::Comma | BinaryOp::Alt => assigns(left, is_tested) || assigns(right, is_tested),
            BinaryOp::Pipe(_) => {
                assigns(left, matches!(**right, Term::Call("not", _))) || assigns(right, is_tested)
            }
            _ => false,
        },
        Term::Call("select" | "any" | "all", arguments) => {
            arguments.last().is_some_and(|it| assigns(it, true))
        }
        Term::Call(_, arguments) => arguments.iter().any(|it| assigns(it, false)),
        Term::IfThenElse(branches, otherwise) => {
            branches.iter().any(|(test, then)| assigns(test, true) || assigns(then, is_tested))
                || otherwise.as_ref().is_some_and(|it| assigns(it, is_tested))
        }
        Term::Arr(Some(items)) => assigns(items, false),
        Term::Def(_, inner) | Term::TryCatch(inner, _) => assigns(inner, is_tested),
        _ => false,
    }
}

fn is_always_true(term: &Jq<'_>) -> bool {
    match term {
        Term::Id | Term::Path(..) => {
            matches!(term, Term::Id) || field(term).is_some_and(|it| FIELDS.contains(&it))
        }
        Term::BinOp(left, operator, right) => match operator {
            BinaryOp::Or => is_always_true(left) || is_always_true(right) || excludes_nothing(left, right),
            BinaryOp::Alt => is_always_true(left) || is_always_true(right),
            BinaryOp::And => is_always_true(left) && is_always_true(right),
            BinaryOp::Comma => is_always_true(left),
            BinaryOp::Pipe(None) => field(left).is_some() && is_value(right),
            BinaryOp::Update | BinaryOp::UpdateMath(_) | BinaryOp::UpdateAlt => true,
            _ => false,
        },
        _ => is_value(term),
    }
}

/// It gives something other than false or null, whatever it is given.
fn is_value(term: &Jq<'_>) -> bool {
    matches!(
        term,
        Term::Num(_) | Term::Str(..) | Term::Arr(_) | Term::Obj(_) | Term::Call("true" | "length" | "map", _)
    )
}

/// As in `.kind != "a" or .kind != "b"`.
fn excludes_nothing<'a>(left: &Jq<'a>, right: &Jq<'a>) -> bool {
    let unequal = |term: &Jq<'a>| match term {
        Term::BinOp(name, BinaryOp::Cmp(Cmp::Ne), value) => field(name).zip(string(value)),
        _ => None,
    };
    unequal(left).zip(unequal(right)).is_some_and(|(left, right)| left.0 == right.0 && left.1 != right.1)
}

/// After a pipe, `.` is no longer known to be the event.
fn comparisons<'a>(term: &Jq<'a>) -> Vec<Comparison<'a>> {
    match term {
        Term::BinOp(left, BinaryOp::Cmp(Cmp::Eq | Cmp::Ne), right) => {
            let sides = [(left, right), (right, left)];
            sides.into_iter().filter_map(|(name, value)| Some((field(name)?, string(value)))).collect()
        }
        Term::BinOp(left, BinaryOp::And | BinaryOp::Or, right) => {
            [comparisons(left), comparisons(right)].concat()
        }
        Term::BinOp(left, BinaryOp::Pipe(_), _) => comparisons(left),
        Term::Call("select", arguments) => arguments.iter().flat_map(comparisons).collect(),
        _ => field(term).map(|name| (name, None)).into_iter().collect(),
    }
}

/// The name in `.name`.
fn field<'a>(term: &Jq<'a>) -> Option<&'a str> {
    match term {
        Term::Path(start, path) if matches!(**start, Term::Id) => match path.0.as_slice() {
            [(Part::Index(name), _)] => string(name),
            _ => None,
        },
        _ => None,
    }
}

fn string<'a>(term: &Jq<'a>) -> Option<&'a str> {
    match term {
        Term::Str(None, parts) => match parts.as_slice() {
            [StrPart::Str(whole)] => Some(whole),
            _ => None,
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assignment_is_a_fault_only_where_it_is_tested() {
        for (expr, expected) in [
            (r#".kind = "ping""#, true),
            (r#".kind == "ci" and .action = "failed""#, true),
            (r#"(.kind = "ci") and .action == "failed""#, true),
            (r#".kind = "ci" | not"#, true),
            (r#"select(.kind = "ci") | .title"#, true),
            (r#".tags | any(. = "bug")"#, true),
            (r#"[.tags[] | select(. = "bug")] | length > 0"#, true),
            (r#"if .kind = "ci" then true else false end"#, true),
            (r#".title == "a = b" # c = d"#, false),
            (r#".title = (.title | ascii_downcase) | .title == "a""#, false),
            ("(.a = 1 | .b = 2) | .a >= .b", false),
        ] {
            assert_eq!(Condition::parse(expr).unwrap().assigns(), expected, "{expr}");
        }
    }

    #[test]
    fn only_what_can_never_be_false_always_matches() {
        for (expr, expected) in [
            ("true", true),
            (".branch", true),
            (r#""issue""#, true),
            (r#".kind == "issue" or "ci""#, true),
            (r#".kind != "issue" or .kind != "ci""#, true),
            (r#".tags | map(. == "bug")"#, true),
            (".tags | length", true),
            (".lane", false),
            (".payload.draft", false),
            (".tags | length > 0", false),
            (r#".kind == "issue" and .title"#, false),
            (r#".kind != "issue" or .action != "closed""#, false),
            (r#"select(.kind == "ci") | true"#, false),
        ] {
            assert_eq!(Condition::parse(expr).unwrap().always_matches(), expected, "{expr}");
        }
    }
}
