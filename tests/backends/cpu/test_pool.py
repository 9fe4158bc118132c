import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

import tilewright as tw

PRELUDE = """
import os, signal, threading, time, numpy as np, tilewright as tw
a = np.ones((512, 512), np.float32)
assert (tw.matmul(a, a) == 512).all()
"""


def test_eight_callers_at_once():
    def work(seed):
        a = np.random.default_rng(seed).integers(-3, 4, (200 + seed, 300)).astype(np.float32)
        return all(np.array_equal(tw.matmul(a, a.T), a @ a.T) for _ in range(20))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_call_after_fork():
    script = """
if os.fork() == 0:
    os._exit(7 if (tw.matmul(a, a, activation="relu") == 512).all() else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", PRELUDE + script).stdout.strip() == "7"


def test_ctrl_c_stops_a_long_call_and_the_next_works():
    script = """
long = np.broadcast_to(np.float32(1), (20000, 4096, 4096))
out = np.zeros((20000, 1, 4096), np.float32)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    tw.matmul(long[:, :1], np.lib.stride_tricks.sliding_window_view(np.ones((24095, 4096), "f4"), 4096, 0), out=out)
except KeyboardInterrupt:
    print(out[-1].any(), (tw.matmul(a, a) == 512).all())
"""
    assert run_python("-c", PRELUDE + script).stdout.strip() == "False True"


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "TILEWRIGHT_NUM_THREADS"])
def test_a_limit_of_one_starts_no_thread(variable):
    assert run_python("-c", PRELUDE + "print(threading.active_count())", **{variable: "1"}).stdout.strip() == "1"


def test_the_affinity_mask_limits_threads():
    pin = f"import os; os.sched_setaffinity(0, {{{min(os.sched_getaffinity(0))}}})"
    assert run_python("-c", pin + PRELUDE + "print(threading.active_count())").stdout.strip() == "1"


def test_a_signal_handler_may_call_in_the_middle_of_a_call():
    script = """
big, results = np.ones((2048, 2048), np.float32), []
signal.signal(signal.SIGALRM, lambda *_: results.append((tw.matmul(a, a) == 512).all()))
tw.matmul(big, big)
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.05)
product = tw.matmul(np.broadcast_to(big, (3, 2048, 2048)), big)
signal.setitimer(signal.ITIMER_REAL, 0)
print((product == 2048).all(), set(map(bool, results)))
"""
    assert run_python("-c", PRELUDE + script).stdout.strip() == "True {True}"
