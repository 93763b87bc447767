"""The database schema. Migration N upgrades format version N to N + 1; released migrations never change."""

MIGRATIONS = [
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;

    -- The replica. `seq` numbers this node's stream; each run of the node is an epoch of it.
    CREATE TABLE ops (
        seq INTEGER PRIMARY KEY, key TEXT NOT NULL, id TEXT NOT NULL, retire_at INTEGER, body BLOB NOT NULL
    );
    CREATE UNIQUE INDEX ops_by_key ON ops (key, id);
    CREATE TABLE epochs (number INTEGER PRIMARY KEY, epoch TEXT NOT NULL UNIQUE, after_seq INTEGER NOT NULL);
    CREATE TABLE cursors (peer TEXT PRIMARY KEY, epoch TEXT NOT NULL, seq INTEGER NOT NULL) WITHOUT ROWID;
    -- Valid ops from a clock that runs ahead, waiting for ours to reach them.
    CREATE TABLE early_ops (key TEXT, id TEXT, due INTEGER NOT NULL, body BLOB NOT NULL, UNIQUE (key, id));
    CREATE INDEX early_ops_by_due ON early_ops (due);

    -- Derived from ops: each live key's canonical value, or NULL for a set.
    CREATE TABLE document (key TEXT PRIMARY KEY, text BLOB) WITHOUT ROWID;

    -- `is_event` rows wake agents, except the local seat that caused them. All rows are audited.
    CREATE TABLE journal (
        seq INTEGER PRIMARY KEY, is_event INTEGER NOT NULL, local_seat TEXT NOT NULL, body BLOB NOT NULL
    );

    CREATE TABLE seats (name TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE holds (task_id TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE addresses (peer TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;

    -- Mail, whole, under the journal's number for it. An inbox row with no seat waits for the next to attach.
    CREATE TABLE mail (
        seq INTEGER PRIMARY KEY, at INTEGER NOT NULL, sender TEXT, id TEXT, question TEXT, answered_by TEXT,
        body BLOB NOT NULL, UNIQUE (sender, id)
    );
    CREATE INDEX mail_by_question ON mail (question) WHERE question IS NOT NULL;
    CREATE TABLE inbox (seat TEXT, seq INTEGER, read INTEGER NOT NULL, PRIMARY KEY (seat, seq)) WITHOUT ROWID;
    CREATE INDEX unread ON inbox (seat, seq) WHERE NOT read;
    CREATE TABLE outbox (
        peer TEXT, seq INTEGER, addressed INTEGER NOT NULL, to_seat TEXT NOT NULL, PRIMARY KEY (peer, seq)
    ) WITHOUT ROWID;

    -- The hub tasks that seats hold or lately held, with results that the hub has yet to get.
    CREATE TABLE hub_work (seat TEXT, task_id TEXT, body BLOB NOT NULL, UNIQUE (seat, task_id));
    """,
    """
    -- Version 1 set aside ops from a clock that ran ahead, although their author had merged them.
    UPDATE early_ops SET due = due - 1000 * 365 * 86400000;
    """,
    """
    -- Earlier versions kept deleted tasks, removed set elements and the bytes of deleted rows.
    INSERT INTO meta SELECT 'needs_purge', 1 WHERE EXISTS (SELECT 1 FROM ops);
    """,
]
