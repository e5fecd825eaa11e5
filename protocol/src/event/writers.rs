//! Who wrote what in a forge's payload. Whoever sets off an event may bring along the words of others.

use serde_json::Value;

use super::{Event, found, post_pointer};

/// The keys that hold free text.
const PROSE: [&str; 15] = [
    "title",
    "display_title",
    "body",
    "content",
    "description",
    "note",
    "message",
    "summary",
    "text",
    "from",
    "diff_hunk",
    "commit_title",
    "commit_message",
    "payload",
    "event_payload",
];

/// What only those who run the repository can word.
const OWN: [&str; 6] = ["repository", "organization", "base", "labels", "category", "app"];

/// Text by someone other than the event's author.
pub(super) struct Passage {
    pub pointer: String,
    /// `None` if the payload does not say.
    pub writer: Option<String>,
}

/// Who wrote an event's `text`.
pub(super) fn of_text(event: &Event, payload: &Value) -> Option<String> {
    let author = Some(event.author.clone()).filter(|author| !author.is_empty());
    if let Some(pointer) = post_pointer(event) {
        // Gitea's reviews are unsigned, but whoever makes a thing has written it.
        let is_new = matches!(&*event.action, "opened" | "created" | "submitted" | "reviewed");
        return payload.pointer(pointer).and_then(signer).or(author.filter(|_| is_new));
    }
    match &*event.kind {
        "push" => match (&payload["head_commit"], payload["commits"].as_array().and_then(|all| all.last())) {
            (Value::Null, None) => author,
            (Value::Null, Some(commit)) | (commit, _) => signer(commit),
        },
        "ci" => of_run(&payload["workflow_run"], &event.repo).or(author),
        "check_run" => of_check(&payload["check_run"]),
        "check_suite" | "merge_group" => None,
        "deployment" | "deployment_status" => signer(&payload[&event.kind]).or(author),
        _ => author,
    }
}

fn signer(post: &Value) -> Option<String> {
    let login = |key| ["login", "username"].into_iter().find_map(|name| post[key][name].as_str());
    ["user", "author", "creator"]
        .into_iter()
        .find_map(login)
        .filter(|login| !login.is_empty())
        .map(Into::into)
}

/// A run is titled after a commit or a pull request, whoever has run it again since.
fn of_run(run: &Value, repo: &str) -> Option<String> {
    let fork = found(run, &["/head_repository/full_name"]).filter(|head| *head != repo);
    let owner = fork.and_then(|fork| fork.split('/').next());
    owner.or(found(run, &["/actor/login", "/trigger_user/login"])).map(Into::into)
}

fn of_check(check: &Value) -> Option<String> {
    found(check, &["/app/slug"]).map(|app| format!("{app}[bot]"))
}

impl Event {
    /// Asking someone to take on an issue or a pull request vouches for it. Closing it does not.
    pub(super) fn is_handed_over(&self) -> bool {
        matches!(&*self.kind, "issue" | "pull_request")
            && matches!(&*self.action, "assigned" | "review_requested")
    }
}

pub(super) fn passages(event: &Event, payload: &Value) -> Vec<Passage> {
    let mut search = Search { event, path: Vec::new(), found: Vec::new() };
    let post = post_pointer(event).and_then(|pointer| pointer.split('/').nth(1));
    let is_vouched_for =
        event.is_handed_over() || matches!(&*event.kind, "issue_comment" | "pr_comment" | "review");
    for (key, value) in payload.as_object().into_iter().flatten() {
        let author = Some(event.author.as_str());
        search.path = vec![Step::Key(key)];
        match key.as_str() {
            key if OWN.contains(&key) => {}
            "issue" | "pull_request" if is_vouched_for => search.within(value, author),
            // `changes` has what the post said before.
            key if post == Some(key) || (post.is_some() && key == "changes") => {
                search.at(key, value, event.writer())
            }
            key => search.at(key, value, author),
        }
    }
    search.found
}

enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

struct Search<'a> {
    event: &'a Event,
    path: Vec<Step<'a>>,
    found: Vec<Passage>,
}

impl<'a> Search<'a> {
    /// What names no writer of its own is by `outer`, the writer of what holds it.
    fn at(&mut self, key: &'a str, value: &'a Value, outer: Option<&str>) {
        match value {
            Value::String(text)
                if !text.is_empty() && outer != Some(&self.event.author) && self.is_prose(key) =>
            {
                self.found.push(Passage { pointer: self.pointer(), writer: outer.map(Into::into) });
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.path.push(Step::Index(index));
                    self.at(key, item, outer);
                    self.path.pop();
                }
            }
            Value::Object(object) if !object.contains_key("login") => {
                self.within(value, self.writer(key, value, outer).as_deref())
            }
            _ => {}
        }
    }

    fn within(&mut self, object: &'a Value, writer: Option<&str>) {
        for (key, value) in object.as_object().into_iter().flatten() {
            if !OWN.contains(&key.as_str()) {
                self.path.push(Step::Key(key));
                self.at(key, value, writer);
                self.path.pop();
            }
        }
    }

    fn writer(&self, key: &str, object: &Value, outer: Option<&str>) -> Option<String> {
        let outer = || outer.map(String::from);
        let holder = self.path.iter().rev().nth(1);
        match (holder, key) {
            (_, "workflow_run" | "run" | "last_run") => of_run(object, &self.event.repo).or_else(outer),
            (Some(Step::Key("workflow_run")), "head_commit") | (Some(Step::Key("commit")), "commit") => {
                outer()
            }
            (_, "head_commit" | "commits" | "commit") => signer(object),
            (_, "check_run") => of_check(object),
            // Its `user` owns the repository.
            (_, "head") => outer(),
            // These are never the author's just for being in the author's event.
            (None, "discussion" | "issue" | "pull_request")
                if post_pointer(self.event) != Some(&format!("/{key}")) =>
            {
                signer(object)
            }
            _ => {
                let has_lost_its_writer =
                    ["user", "author", "creator"].iter().any(|key| object.get(key).is_some());
                signer(object).or_else(|| outer().filter(|_| !has_lost_its_writer))
            }
        }
    }

    /// Git lets a commit's author and committer call themselves anything.
    fn is_prose(&self, key: &str) -> bool {
        PROSE.contains(&key)
            || matches!(self.path[..], [.., Step::Key("author" | "committer"), Step::Key("name")])
    }

    fn pointer(&self) -> String {
        let step = |step: &Step<'_>| match step {
            Step::Key(key) => format!("/{}", key.replace('~', "~0").replace('/', "~1")),
            Step::Index(index) => format!("/{index}"),
        };
        self.path.iter().map(step).collect()
    }
}
