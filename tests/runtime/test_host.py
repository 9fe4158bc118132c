"""Hosts that differ from this one: containers, other systems, old processors and old GPUs; and forks."""

import os
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from support import run_python

from tilewright.hardware import system
from tilewright.hardware.catalog import load_machine
from tilewright.runtime.cuda import driver
from tilewright.runtime.machines import find_machine


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, groups, files, cores):
    for name, text in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert system.usable_cores() == cores


def test_a_system_with_no_proc_and_a_processor_with_no_f16c():
    script = """
import os, pathlib, llvmlite.binding as llvm, numpy as np, tilewright as tw
from tilewright.hardware import system
del os.sched_getaffinity
system._CPU = system._CPU_INFO = system._OWN_CGROUPS = pathlib.Path("/absent")
llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "nehalem", lambda: llvm.FeatureMap(f16c=False)
halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
np.testing.assert_array_equal(tw.matmul(halves, np.ones((1, 1), np.float16), out_dtype="f32"), halves)
singles = np.arange(0, 2**32, 2**12, dtype=np.uint32).view(np.float32)[:, None]
np.testing.assert_array_equal(tw.matmul(singles, np.ones((1, 1), "f"), out_dtype="f16"), singles.astype(np.float16))
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


def test_a_child_forked_while_another_thread_plans_can_plan():
    script = """
import faulthandler, itertools, os, threading, time, tilewright as tw
def plan_for_ever():
    for m in itertools.count(100):
        tw.plan(f"{m}x300x200", machine="cpu").explain()
threading.Thread(target=plan_for_ever, daemon=True).start()
for attempt in range(12):
    time.sleep(0.01)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(20, exit=True)
        tw.plan("77x301x201", machine="cpu").explain()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


def test_a_child_forked_during_an_import_makes_it_again(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__ as main\nmain.inside.set()\nmain.forked.wait()\nwhole = True")
    script = f"""
import faulthandler, os, sys, threading, tilewright
sys.path.append({str(tmp_path)!r})
inside, forked = threading.Event(), threading.Event()
threading.Thread(target=__import__, args=["slow"]).start()
inside.wait()
child = os.fork()
forked.set()
faulthandler.dump_traceback_later(20, exit=True)
from slow import whole
assert not child or os.waitpid(child, 0)[1] == 0
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


def test_the_default_machine_passes_over_a_gpu_that_is_too_old(monkeypatch):
    monkeypatch.setattr(driver, "is_available", lambda: True)
    monkeypatch.setattr(driver, "detect", lambda _: replace(load_machine("l4"), name="Tesla T4", capability=75))
    with pytest.warns(UserWarning, match="using the CPU: the Tesla T4 has compute capability 7.5"):
        assert find_machine(None).kind == "cpu"


@pytest.mark.parametrize(("name", "bandwidth"), [("NVIDIA L40S", 0.9 * 864e9), ("NVIDIA L4", 0.27e12)])
def test_a_gpu_outside_the_catalogue_is_priced_by_its_own_bus(monkeypatch, name, bandwidth):
    facts = {"COMPUTE_CAPABILITY_MAJOR": 8, "COMPUTE_CAPABILITY_MINOR": 9}
    facts |= {"MEMORY_CLOCK_RATE": 9_000_000, "GLOBAL_MEMORY_BUS_WIDTH": 384}

    class Keys:
        def __getattr__(self, key):
            return key.removeprefix("CU_DEVICE_ATTRIBUTE_")

    cuda = SimpleNamespace(
        CUdevice_attribute=Keys(),
        cuDeviceGet=lambda number: (0, number),
        cuDeviceGetName=lambda *_: (0, name.encode()),
        cuDeviceGetAttribute=lambda key, _: (0, facts.get(key, 64)),
    )
    monkeypatch.setattr(driver, "api", lambda: cuda)
    assert driver.detect.__wrapped__(0).memory_bandwidth == pytest.approx(bandwidth)
