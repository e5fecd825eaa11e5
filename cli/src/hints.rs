//! Each next step, in the words of the command line.

use tailpost_protocol::Hint;

pub fn words(hint: &Hint) -> String {
    match hint {
        Hint::Words(words) | Hint::ForOwner(words) => words.clone(),
        Hint::ListMail => {
            "`tailpost inbox` lists what was received, and `tailpost outbox` what was sent".into()
        }
        Hint::ListRequests => "see `tailpost request list`".into(),
        Hint::Why(id) => format!("see `tailpost why {id}`"),
        Hint::UseResultId(Some(id)) => format!("`show` and `fetch` take its result's id, {id}"),
        Hint::UseResultId(None) => {
            "a request's result has an id of its own, which `request status` gives".into()
        }
        Hint::Dismiss(id) => format!("it is set aside; `tailpost ack {id}` dismisses it"),
        Hint::Reply(id) => format!("answer it with `tailpost reply {id} TEXT`"),
        Hint::Respond(id) => format!("answer it with `tailpost request respond {id} TEXT`"),
        Hint::OnlyForRequests => "use `tailpost request send`, or add --kind request".into(),
        Hint::NewKey => "use a new key, or `--on-conflict keep` to get the first receipt".into(),
        Hint::SendRequest => "use `tailpost request send`".into(),
        Hint::LeaveOutOptions => {
            "leave out --agent, --as, --port, --kind, --wake, --title, --payload and --tag".into()
        }
        Hint::FetchAgain(id) => format!("`tailpost fetch {id}` tries again"),
        Hint::GiveToken => "pass the claim's --token, or overrule it with `tailpost resolve`".into(),
        Hint::ClaimFirst => "give the --token that `tailpost claim` printed".into(),
        Hint::SettleDispatch => "record `dispatched`, or use `resolve`".into(),
        Hint::WaitOn(id) => format!("`tailpost request wait {id}` goes on"),
        Hint::LookForLateResult(id) => {
            format!("a late result would still show in `tailpost request status {id} --refresh`")
        }
        Hint::AskAgain(id) => {
            format!("once that is put right, `tailpost request wait {id}` asks for it again")
        }
    }
}
