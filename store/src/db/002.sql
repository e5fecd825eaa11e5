-- The port of the sender's own daemon, if it said.
ALTER TABLE messages ADD COLUMN reply_port INTEGER;
-- Nobody here has dealt with it, so it counts against its sender as if it were pending.
ALTER TABLE messages ADD COLUMN unheeded INTEGER;
CREATE INDEX lanes_by_state ON lanes (state);

-- What each sender makes us keep. `account.rs` defines the columns, and fills them after a migration.
DROP TABLE backlogs;
CREATE TABLE accounts (
    sender  TEXT PRIMARY KEY,
    waiting INTEGER NOT NULL,
    files   INTEGER NOT NULL,
    kept    INTEGER NOT NULL
) WITHOUT ROWID, STRICT;

-- How often an agent's older mail has become ready again. Until then, a search for work need not look back.
CREATE TABLE returns (agent TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID, STRICT;

-- Rows that cannot be read or advanced.
CREATE TABLE set_aside (
    id    TEXT NOT NULL,
    kind  TEXT NOT NULL,
    why   TEXT NOT NULL,
    acked INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (id, kind)
) WITHOUT ROWID, STRICT;

-- Messages that have gone, and whose files are still to be removed.
CREATE TABLE litter (id TEXT PRIMARY KEY) WITHOUT ROWID, STRICT;

-- Entries of one strand keep their order. It is the recipient agent, or for a response its request.
ALTER TABLE outbox ADD COLUMN strand TEXT NOT NULL DEFAULT '';
UPDATE outbox SET strand = coalesce(
    CAST(envelope ->> iif(envelope -> 'response' IS NULL, 'agent', 'reply_to') AS TEXT), '')
WHERE state != 'delivered' AND json_valid(envelope);
-- Responses used to wait for ever.
UPDATE outbox SET expires_at = (unixepoch() + 7 * 86400) * 1000 WHERE state != 'delivered' AND expires_at IS NULL;
-- When the offer of its files ends, unless the addressee is known to have them.
ALTER TABLE outbox ADD COLUMN files_lapse_at INTEGER;

-- All of a response line's entries have been pruned, so its port no longer counts against the peer.
ALTER TABLE lines ADD COLUMN retired INTEGER NOT NULL DEFAULT 0;

-- Set while an overdue request's peer is still to be asked: when to stop trying.
ALTER TABLE requests ADD COLUMN ask_until INTEGER;
CREATE INDEX requests_to_ask ON requests (poll) WHERE ask_until IS NOT NULL;

-- The bytes that are reserved, and have not arrived.
ALTER TABLE staging ADD COLUMN missing INTEGER NOT NULL DEFAULT 0;
UPDATE staging SET missing = bytes;

-- How long the offer goes on once the addressee has the files. NULL leaves it at `ttl`.
ALTER TABLE offers ADD COLUMN linger INTEGER;
-- The places of the files that the addressee has.
ALTER TABLE offers ADD COLUMN taken TEXT NOT NULL DEFAULT '[]';

-- What the files count against their sender.
ALTER TABLE downloads ADD COLUMN charged INTEGER NOT NULL DEFAULT 0;
UPDATE downloads SET charged = (
    SELECT CAST(min(total(file.value ->> 'size'), 1e15) AS INTEGER) FROM messages m,
        json_each(coalesce(m.envelope -> '$.request.uploads', m.envelope -> 'fetch')) file
    WHERE m.seq = downloads.seq)
WHERE fetched AND sender LIKE 'node:%' AND (SELECT json_valid(envelope) FROM messages WHERE seq = downloads.seq);
-- The sender no longer offers them.
ALTER TABLE downloads ADD COLUMN lapsed INTEGER NOT NULL DEFAULT 0;

-- Every node that has been seen, so that one which gets another's id is not taken for it.
CREATE TABLE holders (
    node     TEXT PRIMARY KEY,
    turn     INTEGER NOT NULL, -- highest for the one last seen behind an id
    dns_name TEXT NOT NULL,
    user     TEXT NOT NULL,
    tags     TEXT NOT NULL,
    created  INTEGER,
    machine  TEXT,
    met_at   INTEGER
) WITHOUT ROWID, STRICT;
INSERT INTO holders SELECT node, 0, coalesce(json ->> 'dns_name', ''), coalesce(json ->> 'user', ''),
    coalesce(json -> 'tags', '[]'), NULL, NULL, NULL
FROM peers WHERE json_valid(json);
-- Those that have left are known by their mail.
INSERT OR IGNORE INTO holders SELECT sender, 0, coalesce(identity ->> '$.peer.dns_name', ''),
    coalesce(identity ->> '$.peer.user', ''), coalesce(identity -> '$.peer.tags', '[]'), NULL, NULL, NULL
FROM origins WHERE sender LIKE 'node:%' AND json_valid(identity) ORDER BY id DESC;
INSERT OR IGNORE INTO holders SELECT target, 0, '', '', '[]', NULL, NULL, NULL FROM lines WHERE target LIKE 'node:%';
UPDATE holders SET met_at = used.at FROM (
    SELECT node, min(at) AS at FROM (
        SELECT target AS node, created_at AS at FROM outbox JOIN lines ON lines.id = outbox.line
        UNION ALL SELECT sender, received_at FROM messages JOIN origins ON origins.id = messages.origin)
    GROUP BY node) AS used
WHERE used.node = holders.node;
