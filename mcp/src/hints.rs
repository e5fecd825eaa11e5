//! Each next step, in words that name tools. A model has no command line.

use tailpost_protocol::Hint;

pub(crate) fn words(hint: &Hint) -> String {
    match hint {
        Hint::Words(words) => words.clone(),
        Hint::ForOwner(step) => format!("for this machine's owner: {step}"),
        Hint::ListMail => "the inbox tool lists your mail".into(),
        Hint::ListRequests => "use the id that the request tool gave".into(),
        Hint::Why(id) => format!("this machine's owner can find out what has happened to {id}"),
        Hint::UseResultId(Some(id)) => format!("the read and fetch tools take its result's id, {id}"),
        Hint::UseResultId(None) => {
            "the result of a request has an id of its own, which request_status gives".into()
        }
        Hint::Dismiss(_) => "it is set aside; the ack tool dismisses it".into(),
        Hint::Reply(_) => "answer it with the reply tool".into(),
        Hint::Respond(_) => "answer it with the respond tool".into(),
        Hint::NewKey => "use a new key".into(),
        Hint::SendRequest | Hint::OnlyForRequests => "use the request tool".into(),
        Hint::LeaveOutOptions => "leave out wake".into(),
        Hint::FetchAgain(_) => "the fetch tool tries again".into(),
        Hint::GiveToken => {
            "another session holds its claim; leave it, or pass a handoff's token to the finish tool".into()
        }
        Hint::ClaimFirst => "use the claim tool first".into(),
        Hint::SettleDispatch => "record the state dispatched with the handoff tool".into(),
        Hint::WaitOn(_) => "request_status, with wait_seconds, goes on".into(),
        Hint::LookForLateResult(_) => "a late result would still show in request_status".into(),
        Hint::AskAgain(_) => "once that is put right, request_status asks for it again".into(),
    }
}
