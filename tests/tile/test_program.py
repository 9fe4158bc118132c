import json
import shutil
import subprocess

import numpy as np
import pytest

from tilewright.errors import InputError, SimulationError
from tilewright.tile import cpp
from tilewright.tile.engine import Actor, Channel, Counter, Engine
from tilewright.tile.interpreter import run
from tilewright.tile.memory import CheckedMemory, Region, misplacement
from tilewright.tile.routine import Writer
from tilewright.tile.trace import Trace
from tilewright.tile.values import NamedConstant, equal, instruction, maximum, minimum


@instruction("show({0})", 'void show(int64_t value) { printf("%lld ", (long long)value); }')
def show(shown, value):
    shown.append(int(value))


def arithmetic():
    code = Writer("arithmetic")
    with code.loop("i", code.parameter("count"), start=-7, step=NamedConstant("STEP", 2)) as i:
        x = code.let("i", 3 - (i - 4) * 5)
        code.do(show(x // 4), show(x % 4), show(i - (x - 1)), show(i * (x // 3)), show(maximum(minimum(i, 2), -3)))
        with code.when(equal(i % 3, 0) | ((i > 2) & (x < 0))):
            code.do(show(1))
        with code.otherwise(), code.when(0):
            code.do(show(2))
    return code.routine()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_printed_program_does_what_the_simulated_one_does(tmp_path):
    routine, shown = arithmetic(), []
    list(run(routine, shown, {"count": 9}))
    includes = [f"#include <{name}>" for name in ("algorithm", "cstdint", "cstdio")]
    main = cpp.function(routine, "int main()", ["const int64_t count = 9;"])
    (tmp_path / "a.cpp").write_text("\n".join([*includes, *cpp.constants(routine), *cpp.definitions(routine), main]))
    subprocess.run(["g++", "a.cpp"], cwd=tmp_path, check=True)
    assert list(map(int, subprocess.check_output(tmp_path / "a.out").split())) == shown
    assert len(shown) > 40


def test_a_value_outside_its_cpp_type_is_a_fault():
    code = Writer("wrap", "uint32_t")
    code.let("left", code.parameter("count") - 5)
    with pytest.raises(SimulationError, match="left = -1 does not fit uint32_t"):
        list(run(code.routine(), None, {"count": 4}))


def test_text_stays_text():
    code = Writer("text")
    with pytest.raises(InputError, match="cannot be a name in C"):
        code.parameter("x; exit()")
    code.comment("one\nexit(); \\")
    assert cpp.function(code.routine(), "void f()") == "void f() {\n    // one\n    // exit();\n}"


def pipeline(produced, consumed):
    engine, full = Engine(Trace(1e6)), Counter("full")
    producer, consumer = Actor(engine, "core", "producer"), Actor(engine, "core", "consumer")

    def produce():
        for _ in range(produced):
            producer.spend(10, "load")
            full.add(1, producer.now)
            yield from producer.catch_up(15)

    def consume():
        for count in range(consumed):
            yield from consumer.wait(full, count + 1)
            consumer.spend(3, "use")

    engine.start(consumer, consume())
    engine.start(producer, produce())
    return engine


def test_actors_that_run_ahead_keep_exact_time():
    engine = pipeline(4, 4)
    assert engine.run() == 43
    events = json.loads(engine.trace.to_json())["traceEvents"]
    assert [(e["ts"], e["dur"]) for e in events if e["name"] == "use"] == [(10, 3), (20, 3), (30, 3), (40, 3)]
    assert [(e["ts"], e["dur"]) for e in events if e["name"] == "load"] == [(0, 40)]


def test_a_deadlock_says_who_waits_for_what():
    with pytest.raises(SimulationError, match="consumer of core waits for full to reach 4, but it stays at 3"):
        pipeline(3, 4).run()


def test_a_channel_serves_one_at_a_time():
    link = Channel("link")
    assert [link.book(0, 5), link.book(2, 5), link.book(20, 1)] == [5, 10, 21]


def test_memory_catches_overruns_and_unwritten_reads():
    memory, half = CheckedMemory("L1", 64), np.dtype(np.float16)
    memory.scatter(8, np.array([0, 2]), np.array([1, 2], half))
    memory.write(56, np.arange(4, dtype=half))
    assert memory.gather(8, np.array([[2], [0]]), half).tolist() == [[2], [1]]
    with pytest.raises(SimulationError, match="unwritten data at 0xa in L1"):
        memory.read(8, 6)
    with pytest.raises(SimulationError, match="overrun"):
        memory.write(60, np.arange(4, dtype=half))
    memory.forget(58, 2)
    with pytest.raises(SimulationError, match="unwritten data at 0x3a"):
        memory.gather(56, np.arange(4), half)


def test_regions_must_fit_side_by_side():
    first, second = Region("a", 0, 32), Region("b", 32, 32)
    assert misplacement([second, first], "L1", 64) is None
    assert "overflows" in misplacement([first, second], "L1", 63)
    assert "a at 0x0..0x20 overlaps b" in misplacement([first, second._replace(address=31)], "L1", 64)
