import random
import sqlite3
import threading
from contextlib import closing

import pytest

from bus.embedded import MIGRATIONS
from moebus.core import scrubbing
from moebus.core.sqlite import open_database
from tests.e2e.erasure.support import find_files

INSERT = "INSERT INTO records VALUES (NULL, 'topic', 0, NULL, '{}', ?)"
SELECT = "SELECT position, value FROM records"


@pytest.fixture
def database(tmp_path):
    """A log with 300 live rows, whose deleted rows are still in its pages."""
    generator = random.Random(1)
    with closing(open_database(tmp_path / "log.db", MIGRATIONS)) as database:
        database.execute("PRAGMA secure_delete = OFF")
        for index in range(600):
            database.execute(INSERT, ((b"erasedtext" if index % 2 else b"kept") * generator.choice([1, 90, 2000]),))
        database.execute("DELETE FROM records WHERE position % 2 = 0")
        database.execute("PRAGMA secure_delete = ON")
        assert find_files(tmp_path, "erasedtext")
        yield database


def test_scrubbing_removes_deleted_bytes_and_keeps_concurrent_writes(database, tmp_path):
    expected, generator, write_count = dict(database.execute(SELECT)), random.Random(2), 0
    scrubber = threading.Thread(target=scrubbing.scrub_table, args=(tmp_path / "log.db", "records"))
    scrubber.start()
    while scrubber.is_alive():
        position, value = generator.choice(list(expected)), b"value %d" % write_count
        database.execute("UPDATE records SET value = ? WHERE position = ?", (value, position))
        expected[position] = expected[database.execute(INSERT, (value,)).lastrowid] = value
        database.execute("DELETE FROM records WHERE position = ?", (position := generator.choice(list(expected)),))
        del expected[position]
        write_count += 1
        scrubber.join(0.002)
    assert write_count > 5
    assert dict(database.execute(SELECT)) == expected
    assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert find_files(tmp_path, "erasedtext") == []


@pytest.mark.parametrize("step", ["_copy_table", "_replace_table", "_truncate_wal"])
def test_interrupted_scrub_loses_nothing_and_next_one_completes(database, tmp_path, monkeypatch, step):
    def fail_step(*_):
        raise sqlite3.OperationalError("disk I/O error")

    expected = dict(database.execute(SELECT))
    with monkeypatch.context() as patch:
        patch.setattr(scrubbing, step, fail_step)
        with pytest.raises(sqlite3.OperationalError):
            scrubbing.scrub_table(tmp_path / "log.db", "records")
    scrubbing.scrub_table(tmp_path / "log.db", "records")
    assert dict(database.execute(SELECT)) == expected
    assert find_files(tmp_path, "erasedtext") == []
    assert database.execute(INSERT, (b"",)).lastrowid == 601  # position 600 was deleted, and is not reused
    assert "USING COVERING INDEX" in str(
        database.execute("EXPLAIN QUERY PLAN SELECT max(position) FROM records WHERE topic = 'a'").fetchall()
    )


def test_second_scrub_waits_for_first(database, tmp_path, monkeypatch):
    expected, replace_table = dict(database.execute(SELECT)), scrubbing._replace_table  # noqa: SLF001 - fault injection
    second_scrub = threading.Thread(target=scrubbing.scrub_table, args=(tmp_path / "log.db", "records"))

    def replace_after_second_start(*arguments):
        if threading.current_thread() is not second_scrub:
            second_scrub.start()
            second_scrub.join(1)
        replace_table(*arguments)

    monkeypatch.setattr(scrubbing, "_replace_table", replace_after_second_start)
    scrubbing.scrub_table(tmp_path / "log.db", "records")
    second_scrub.join(30)
    assert dict(database.execute(SELECT)) == expected
