"""The index file's tables, as the steps that lead from a blank file to each format."""

APPLICATION_ID = int.from_bytes(b"GPWI")

STEPS = (
    (
        "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
        """CREATE TABLE files (
            id INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE,
            size INTEGER NOT NULL, mtime_ns INTEGER NOT NULL, recipe TEXT NOT NULL, next_tick INTEGER
        )""",
        # AUTOINCREMENT never reuses an id, which lets a reader load only what is new.
        """CREATE TABLE entries (
            id INTEGER PRIMARY KEY AUTOINCREMENT, file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
            time REAL, label TEXT, x0 REAL, y0 REAL, x1 REAL, y1 REAL, vector BLOB NOT NULL
        )""",
        "CREATE INDEX entries_by_file ON entries (file)",
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
    # Adding a column rewrites no row, so this needs little room however many vectors there are.
    (
        "ALTER TABLE files ADD COLUMN digest BLOB",
        "ALTER TABLE files ADD COLUMN sound_only INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE files ADD COLUMN warning TEXT",
        "ALTER TABLE files ADD COLUMN frames_read INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE files ADD COLUMN frames_lost INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE files ADD COLUMN frames_blemished INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE entries ADD COLUMN confidence REAL",
        "CREATE INDEX files_by_size ON files (size)",
        "CREATE INDEX entries_by_label ON entries (label, file, time, confidence) WHERE label IS NOT NULL",
    ),
)
"""`STEPS[n]` takes format n to format n + 1. A step that has been released never changes."""

FORMAT_VERSION = len(STEPS)
