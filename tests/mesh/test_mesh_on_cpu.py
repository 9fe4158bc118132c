"""Calls that a mapping's printed kernels cannot take, which the CPU computes."""

import numpy as np
import pytest
from models import save
from small_models import error_of

import tilewright as tw

SMALL = np.arange(-80, 80).reshape(4, 40)


def integer_model(folder, operator):
    return save(folder, f"(int64[4,40] a, int64[4,40] b) => (int64[4,40] y) {{ y = {operator}(a, b) }}")


def why_cpu(model):
    return model.plan.explain().partition("computed on the CPU, not by the printed kernels: ")[2].partition("\n")[0]


@pytest.mark.parametrize(("scale", "reason"), [(2**40 + 1, "a holds integers past 2^24"), (2**16 + 1, "tile holds")])
def test_large_integers_are_exact_whether_given_or_computed(tmp_path, scale, reason):
    model = tw.compile(integer_model(tmp_path, "Mul"), machine="n150")
    np.testing.assert_array_equal(model(a=SMALL * scale, b=SMALL)["y"], SMALL * scale * SMALL)
    assert reason in why_cpu(model)
    np.testing.assert_array_equal(model(a=SMALL, b=SMALL)["y"], SMALL * SMALL)
    assert not why_cpu(model)


def test_bitwise_operations_between_tensors_run_but_are_not_printed(tmp_path):
    model = tw.compile(integer_model(tmp_path, "BitwiseXor"), machine="n150")
    np.testing.assert_array_equal(model(a=SMALL, b=SMALL * 7)["y"], SMALL ^ SMALL * 7)
    assert "no `xor`" in why_cpu(model)
    with pytest.raises(tw.PlanError, match="no `xor`"):
        model.plan._sources()


def test_a_call_too_long_to_simulate(tmp_path):
    rng = np.random.default_rng(0)
    text = "(float[1,3,448,448] x) => (float[1,8,448,448] y) { y = Conv<pads=[2,2,2,2]>(x, w) }"
    path = save(tmp_path, text, {"w": rng.standard_normal((8, 3, 5, 5), np.float32)})
    inputs = {"x": rng.standard_normal((1, 3, 448, 448), np.float32)}
    model = tw.compile(path, machine="n150", overrides={"policy": "window"})
    assert error_of(model(**inputs).values(), path, inputs) < 0.01
    assert "instructions" in why_cpu(model)


@pytest.mark.parametrize("overrides", [{"weight_format": "bfp8_b"}, {"precision": "LoFi"}])
def test_the_cpu_never_stands_in_for_cheaper_arithmetic(tmp_path, overrides):
    text = "(float[4,40] x, int64[4,40] a) => (float[4,40] y, int64[4,40] z) { y = MatMul(x, w)  z = Neg(a) }"
    model = tw.compile(save(tmp_path, text, {"w": np.eye(40, dtype=np.float32)}), machine="n150", overrides=overrides)
    with pytest.raises(tw.InputError, match=r"past 2\^24"):
        model(x=np.ones((4, 40), np.float32), a=SMALL << 30)
