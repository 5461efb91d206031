import sqlite3
import subprocess
import sys

import numpy as np
import pytest

from fedq.errors import FedqError
from fedq.protocol.node import Commit
from fedq.runtime.exports import set_aside_if_ahead
from fedq.runtime.store import Store

LARGE = np.arange(100_000, dtype=np.float32)


def test_what_is_committed_is_there_after_reopening(tmp_path):
    values = {"a/small": np.eye(2), "a/large": LARGE, "a/none": np.zeros(0, np.uint8)}
    with Store(tmp_path) as store:
        store.commit(Commit({**values, "b": b"x" * 500_000, "gone": b""}, [("log", b"one\n")]))
        store.commit(Commit({"gone": None}, [("other", b"-"), ("log", b"two\n")]))
    with Store(tmp_path) as store:
        assert store.keys("a/") == sorted(values)
        for key, value in values.items():
            np.testing.assert_array_equal(store.array(key), value, strict=True)
        assert (store.record("b"), store.record("gone")) == (b"x" * 500_000, None)
        assert list(store.lines("log")) == [b"one\n", b"two\n"]


def test_disk_use_stays_flat(tmp_path):
    with Store(tmp_path) as store:
        for version in range(300):
            store.commit(Commit({f"v{version}": LARGE + version, f"v{version - 1}": None}, []))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 6 * LARGE.nbytes


@pytest.mark.parametrize("writes_before_death", [1, 2])
def test_dying_between_two_writes_leaves_the_last_commit_whole(tmp_path, writes_before_death):
    script = f"""
import os, sys, numpy as np
from pathlib import Path
from fedq.protocol.node import Commit
from fedq.runtime.exports import set_aside_if_ahead
from fedq.runtime.store import Store

store = Store(Path(sys.argv[1]))
def commit(n):
    store.commit(Commit({{"a": np.full(99_999, n), "b": np.full(99_999, n)}}, [("log", b"line")]))
commit(1), commit(2)
left, sync = [{writes_before_death}], os.fdatasync
def dying(descriptor):
    sync(descriptor)
    left[0] -= 1
    left[0] or os._exit(9)
os.fdatasync = dying
commit(3)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    with Store(tmp_path) as store:
        assert {*store.array("a"), *store.array("b")} == {2}
        assert len(list(store.lines("log"))) == 2
        assert len(list(tmp_path.glob("*.bin"))) == 2


def test_damage_is_never_read_as_data(tmp_path):
    with Store(tmp_path) as store:
        store.commit(Commit({"array": LARGE, "record": bytes(500_000)}, []))
    for path in tmp_path.glob("*.bin"):
        path.write_bytes(b"\x01" + path.read_bytes()[1:])
    with Store(tmp_path) as store:
        assert store.array("array") is None
        with pytest.raises(FedqError, match="is damaged"):
            store.record("record")


def test_a_folder_in_use_or_from_a_newer_release_is_refused(tmp_path):
    with Store(tmp_path), pytest.raises(FedqError, match="Another fedq process"):
        Store(tmp_path)
    database = sqlite3.connect(tmp_path / "state.db")
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(FedqError, match="newer fedq"):
        Store(tmp_path)


@pytest.mark.parametrize(
    ("on_disk", "kept"), [(b"1\n", 0), (b"1\n2", 0), (b"1\n2\n3\n", 1), (b"9\n", 1)]
)
def test_a_log_is_set_aside_only_if_the_state_lacks_some_of_it(tmp_path, on_disk, kept):
    (path := tmp_path / "audit.jsonl").write_bytes(on_disk)
    set_aside_if_ahead(path, iter([b"1\n", b"2\n"]))
    assert [each.read_bytes() for each in tmp_path.glob("audit-until-*.jsonl")] == [on_disk] * kept
