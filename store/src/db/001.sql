-- Times are milliseconds since 1970. A sender or target is `localhost`, `node:HEX` or `source:NAME`.

CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID, STRICT;

-- Each distinct WhoIs answer, stored once for all its messages.
CREATE TABLE origins (
    id INTEGER PRIMARY KEY,
    sender TEXT NOT NULL,
    identity TEXT NOT NULL,
    receiver TEXT NOT NULL,
    UNIQUE (identity, receiver)
) STRICT;

-- Everything received. No row ever goes away, so `seq` is never reused and an id is known forever.
CREATE TABLE messages (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    lane INTEGER NOT NULL,
    wake_reason TEXT, -- NULL for "as requested"
    wake_rule TEXT,
    agent_status TEXT NOT NULL,
    origin INTEGER NOT NULL,
    received_at INTEGER NOT NULL,
    acked_at INTEGER,
    envelope TEXT NOT NULL
) STRICT;

-- Every listing merges lanes of this one index. A second index would cost each commit another page.
CREATE INDEX messages_by_lane ON messages (lane);

-- The messages of one agent, in one state, at one wake level.
CREATE TABLE lanes (
    id INTEGER PRIMARY KEY,
    agent TEXT NOT NULL, -- '' when none was named and there was no default
    state TEXT NOT NULL,
    wake TEXT NOT NULL,
    count INTEGER NOT NULL,
    UNIQUE (agent, state, wake)
) STRICT;

-- Bytes of pending mail, for the quota.
CREATE TABLE backlogs (sender TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID, STRICT;

-- The duty to run an adapter, and how that went.
CREATE TABLE wakes (
    seq INTEGER PRIMARY KEY,
    agent TEXT NOT NULL,
    state TEXT NOT NULL,
    adapter TEXT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    tries_left INTEGER NOT NULL,
    by_hand INTEGER NOT NULL DEFAULT 0, -- `tailpost wake` asked for it
    due_at INTEGER NOT NULL,
    at INTEGER NOT NULL,
    error TEXT,
    receipt TEXT -- what a bridge's program gave for the marker
) STRICT;
CREATE INDEX wakes_by_state ON wakes (state, due_at);

-- Wakes granted in the last hour, numbered so that the rate limit is one look-up.
CREATE TABLE wake_grants (
    sender TEXT NOT NULL,
    agent TEXT NOT NULL,
    n INTEGER NOT NULL,
    at INTEGER NOT NULL,
    PRIMARY KEY (sender, agent, n)
) WITHOUT ROWID, STRICT;

-- One ordered queue to one destination.
CREATE TABLE lines (
    id INTEGER PRIMARY KEY,
    target TEXT NOT NULL,
    port INTEGER NOT NULL,
    lane TEXT NOT NULL,
    kicks INTEGER NOT NULL DEFAULT 0, -- grows when someone wants an attempt now
    queued INTEGER NOT NULL DEFAULT 0,
    error TEXT,
    failed_at INTEGER,
    UNIQUE (target, port, lane)
) STRICT;

CREATE TABLE outbox (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    line INTEGER NOT NULL,
    state TEXT NOT NULL,
    maybe_delivered INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    error TEXT,
    wake TEXT, -- what the receiver said of waking
    created_at INTEGER NOT NULL,
    expires_at INTEGER,
    ended_at INTEGER,
    keyed INTEGER NOT NULL DEFAULT 0, -- a request key refers to it, so a prune leaves its receipt
    pruned INTEGER NOT NULL DEFAULT 0,
    envelope TEXT NOT NULL
) STRICT;
CREATE INDEX outbox_by_state ON outbox (state);
CREATE INDEX outbox_queue ON outbox (line) WHERE state = 'queued';
CREATE INDEX outbox_expiry ON outbox (expires_at) WHERE state = 'queued';

-- `enqueue` counts a new entry itself, as a trigger would make every insert copy its pages for an undo.
-- No entry is deleted while it is queued.
CREATE TRIGGER outbox_moved AFTER UPDATE OF state ON outbox BEGIN
    UPDATE lines SET queued = queued + (new.state = 'queued') - (old.state = 'queued') WHERE id = new.line;
END;

-- What happened to a message that no other row shows.
CREATE TABLE history (
    id TEXT NOT NULL,
    at INTEGER NOT NULL,
    event TEXT NOT NULL,
    detail TEXT NOT NULL,
    times INTEGER NOT NULL DEFAULT 1
) STRICT;
CREATE INDEX history_by_id ON history (id);

-- The last known nodes, so that mail can be addressed while Tailscale is down.
CREATE TABLE peers (
    node TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    label TEXT NOT NULL,
    json TEXT NOT NULL
) WITHOUT ROWID, STRICT;
CREATE INDEX peers_by_label ON peers (label);

CREATE TABLE refusals (
    node TEXT PRIMARY KEY,
    at INTEGER NOT NULL,
    json TEXT NOT NULL
) WITHOUT ROWID, STRICT;

-- A request made on this machine to one of its own agents has a row in each direction.
CREATE TABLE requests (
    id TEXT NOT NULL,
    direction TEXT NOT NULL,
    deadline INTEGER NOT NULL,
    progress TEXT NOT NULL,
    latest TEXT,
    notes TEXT NOT NULL,
    due_at INTEGER,
    poll INTEGER, -- the line whose peer is asked for news
    UNIQUE (id, direction)
) STRICT;
CREATE INDEX requests_due ON requests (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX requests_polled ON requests (poll) WHERE poll IS NOT NULL;

-- How many requests have a `due_at`, so that `status` need not count them. `save_request` adds new ones.
CREATE TABLE open_requests (direction TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID, STRICT;
INSERT INTO open_requests VALUES ('incoming', 0), ('outgoing', 0);
CREATE TRIGGER request_moved AFTER UPDATE OF due_at ON requests WHEN (new.due_at IS NULL) != (old.due_at IS NULL) BEGIN
    UPDATE open_requests SET count = count + iif(new.due_at IS NULL, -1, 1) WHERE direction = new.direction;
END;
CREATE TRIGGER request_removed AFTER DELETE ON requests WHEN old.due_at IS NOT NULL BEGIN
    UPDATE open_requests SET count = count - 1 WHERE direction = old.direction;
END;

-- Pull requests that are prepared, but not yet committed.
CREATE TABLE staging (
    id TEXT PRIMARY KEY,
    sender TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    uploaded TEXT NOT NULL,
    envelope TEXT NOT NULL
) STRICT;

CREATE TABLE offers (
    token TEXT PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    target TEXT NOT NULL,
    snapshot TEXT NOT NULL,
    files TEXT NOT NULL,
    ttl INTEGER,
    expires_at INTEGER
) STRICT;
CREATE INDEX offers_by_snapshot ON offers (snapshot);
CREATE INDEX offers_expiry ON offers (expires_at) WHERE expires_at IS NOT NULL;

-- One row for each received message that has files.
CREATE TABLE downloads (
    seq INTEGER PRIMARY KEY,
    sender TEXT NOT NULL,
    fetched INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    due_at INTEGER
) STRICT;
CREATE INDEX downloads_due ON downloads (due_at) WHERE due_at IS NOT NULL;

-- One row for each message that has been claimed or has an outcome. The other columns index `record`.
CREATE TABLE work (
    seq INTEGER PRIMARY KEY,
    token TEXT,
    due_at INTEGER,
    resource TEXT,
    marker TEXT,
    worker TEXT,
    record TEXT NOT NULL
) STRICT;
CREATE INDEX work_due ON work (due_at) WHERE due_at IS NOT NULL;
CREATE UNIQUE INDEX work_resource ON work (resource) WHERE resource IS NOT NULL;
CREATE UNIQUE INDEX work_marker ON work (marker) WHERE marker IS NOT NULL;
CREATE INDEX work_running ON work (worker) WHERE worker IS NOT NULL;

CREATE TABLE workers (id TEXT PRIMARY KEY, json TEXT NOT NULL) WITHOUT ROWID, STRICT;

CREATE TABLE request_keys (
    agent TEXT NOT NULL,
    key TEXT NOT NULL,
    digest TEXT NOT NULL,
    ids TEXT NOT NULL,
    PRIMARY KEY (agent, key)
) WITHOUT ROWID, STRICT;

-- What sources have sent. `key` is what makes a redelivery the same event.
CREATE TABLE events (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    source TEXT NOT NULL,
    key TEXT NOT NULL,
    received_at INTEGER NOT NULL,
    state TEXT NOT NULL,
    routing TEXT NOT NULL,
    event TEXT NOT NULL,
    UNIQUE (source, key)
) STRICT;
CREATE INDEX events_by_state ON events (state);

-- Apart, so that routing an event does not rewrite up to 25 MB.
CREATE TABLE event_payloads (seq INTEGER PRIMARY KEY, payload TEXT NOT NULL) STRICT;

-- The chats that have been told their id.
CREATE TABLE strangers (source TEXT NOT NULL, chat INTEGER NOT NULL, PRIMARY KEY (source, chat)) WITHOUT ROWID, STRICT;
