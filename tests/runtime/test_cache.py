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
