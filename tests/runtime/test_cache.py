import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from tilewright.runtime.cache import compiled


def test_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    assert compiled("source", "target", lambda: b"first") == b"first"
    assert compiled("source", "target", lambda: b"second") == b"first"
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiled("source", "target", lambda: b"third") == b"third"
    assert compiled("source", "another target", lambda: b"fourth") == b"fourth"


def test_an_unusable_folder_costs_no_result(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiled("source", "target", lambda: b"binary") == b"binary"


def test_a_second_process_compiles_nothing(tmp_path, device):
    script = f"""
import torch, tilewright as tw
a = torch.ones(256, 256, dtype=torch.bfloat16, device="{device}")
assert (tw.matmul(a, a) == 256).all()
"""
    first, second = (run_python("-c", script, TILEWRIGHT_CACHE_DIR=str(tmp_path), TILEWRIGHT_DEBUG="2") for _ in "12")
    assert (first.returncode, second.returncode) == (0, 0)
    assert "compiled" in first.stderr
    assert "compiled" not in second.stderr


CHECKED_CALL = """
import numpy as np, tilewright as tw
a = np.ones((64, 64), np.float32)
assert (tw.matmul(a, a) == 64).all()
"""


def test_eight_processes_on_one_empty_cache(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        runs = pool.map(lambda _: run_python("-c", CHECKED_CALL, TILEWRIGHT_CACHE_DIR=str(tmp_path)), range(8))
    assert [run.returncode for run in runs] == [0] * 8
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed while it writes", "folder full"])
def test_a_write_that_stops_halfway(tmp_path, action):
    # Past this limit on a file's size a write raises SIGXFSZ or, if that is ignored, fails as on a full disk.
    limit = f"""
import resource, signal, sys
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
"""
    first = run_python("-c", limit + CHECKED_CALL, TILEWRIGHT_CACHE_DIR=str(tmp_path))
    assert first.returncode == (-signal.SIGXFSZ if action == "SIG_DFL" else 0)
    assert not list(tmp_path.glob("[0-9a-f]*"))
    assert run_python("-c", CHECKED_CALL, TILEWRIGHT_CACHE_DIR=str(tmp_path)).returncode == 0


def test_a_read_only_folder_is_read_and_left_alone(tmp_path):
    # Root may write anywhere. It becomes another user once the first call has imported all that calls need.
    script = """
import os
os.chdir(os.environ["TILEWRIGHT_CACHE_DIR"])
os.environ["TILEWRIGHT_CACHE_DIR"] = "."
os.chmod(".", 0o555)
if os.getuid() == 0:
    os.setuid(65534)
assert not os.access(".", os.W_OK)
assert (tw.matmul(a, a, activation="relu") == 64).all()
assert (tw.matmul(a, a, alpha=2) == 128).all()
"""
    warm = CHECKED_CALL + 'tw.matmul(a, a, activation="relu")'
    assert run_python("-c", warm, TILEWRIGHT_CACHE_DIR=str(tmp_path)).returncode == 0
    entries = sorted(tmp_path.iterdir())
    result = run_python("-c", CHECKED_CALL + script, TILEWRIGHT_CACHE_DIR=str(tmp_path), TILEWRIGHT_DEBUG="2")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("compiled") == 1
    assert sorted(tmp_path.iterdir()) == entries
