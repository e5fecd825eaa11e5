-- Why a wake that its sender was entitled to was not granted: `quiet_hours` or `rate_limit`.
ALTER TABLE messages ADD COLUMN held_back TEXT;
UPDATE messages SET held_back = iif(wake_reason = 'quiet hours', 'quiet_hours', 'rate_limit')
WHERE wake_reason = 'quiet hours' OR wake_reason LIKE 'rate limit%';

-- The duty to run an adapter, and how that went. It is made anew so that `due_at` may be NULL.
ALTER TABLE wakes RENAME TO old_wakes;
CREATE TABLE wakes (
    seq             INTEGER PRIMARY KEY,
    agent           TEXT NOT NULL,
    state           TEXT NOT NULL,
    adapter         TEXT NOT NULL,
    attempts        INTEGER NOT NULL DEFAULT 0,
    tries_left      INTEGER NOT NULL,
    by_hand         INTEGER NOT NULL DEFAULT 0, -- `tailpost wake` asked for it
    due_at          INTEGER,                    -- as `due.rs` writes it
    waits_out_quiet INTEGER NOT NULL DEFAULT 0, -- `due_at` is the end of quiet hours
    at              INTEGER NOT NULL,
    error           TEXT,
    receipt         TEXT                        -- what a bridge's program gave for the marker
) STRICT;
INSERT INTO wakes SELECT seq, agent, state, adapter, attempts, tries_left, by_hand, nullif(due_at, -1),
    error IS 'quiet hours', at, error, receipt
FROM old_wakes;
DROP TABLE old_wakes;
CREATE INDEX wakes_by_state ON wakes (state, due_at);

-- `mail` or `responses`.
ALTER TABLE lines RENAME COLUMN lane TO kind;

-- The chat that a greeting goes to, which is not its source's own.
ALTER TABLE outbox ADD COLUMN chat INTEGER;
UPDATE outbox SET
    chat = CAST(envelope ->> 'agent' AS INTEGER),
    strand = coalesce(CAST(envelope ->> 'agent' AS TEXT), ''),
    envelope = json_remove(envelope, '$.agent')
WHERE line IN (SELECT id FROM lines WHERE target LIKE 'source:%' AND kind = 'responses')
    AND iif(json_valid(envelope), envelope ->> 'kind', '') = 'greeting';

-- The latest changes to mail, for live views. A message that arrives needs no row: its `seq` tells of it.
CREATE TABLE changes (
    n      INTEGER PRIMARY KEY,
    folder TEXT NOT NULL, -- `inbox` or `outbox`
    id     TEXT NOT NULL,
    agent  TEXT           -- whose it was, if it has gone
) STRICT;
CREATE TRIGGER changes_bounded AFTER INSERT ON changes WHEN new.n % 256 = 0 BEGIN
    DELETE FROM changes WHERE n <= new.n - 4096;
END;
CREATE TRIGGER message_changed AFTER UPDATE OF lane ON messages WHEN new.lane != old.lane BEGIN
    INSERT INTO changes (folder, id) VALUES ('inbox', new.id);
END;
CREATE TRIGGER wake_changed AFTER UPDATE OF state ON wakes WHEN new.state != old.state BEGIN
    INSERT INTO changes (folder, id) SELECT 'inbox', id FROM messages WHERE seq = new.seq;
END;
CREATE TRIGGER entry_changed AFTER UPDATE OF state ON outbox WHEN new.state != old.state BEGIN
    INSERT INTO changes (folder, id) VALUES ('outbox', new.id);
END;
CREATE TRIGGER entry_removed AFTER DELETE ON outbox BEGIN
    INSERT INTO changes (folder, id, agent)
    VALUES ('outbox', old.id, iif(json_valid(old.envelope), CAST(old.envelope ->> 'from_agent' AS TEXT), NULL));
END;
CREATE TRIGGER entry_pruned AFTER UPDATE OF pruned ON outbox WHEN new.pruned > old.pruned BEGIN
    INSERT INTO changes (folder, id, agent)
    VALUES ('outbox', old.id, iif(json_valid(old.envelope), CAST(old.envelope ->> 'from_agent' AS TEXT), NULL));
END;
CREATE TRIGGER request_changed AFTER UPDATE OF progress ON requests WHEN new.progress != old.progress BEGIN
    INSERT INTO changes (folder, id) VALUES (iif(new.direction = 'incoming', 'inbox', 'outbox'), new.id);
END;
