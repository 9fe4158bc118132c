"""Sharing a GPU with the caller's library."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw

pytestmark = pytest.mark.gpu


def integers(*shape):
    return torch.randint(-2, 3, shape, device="cuda").half()


def test_work_goes_on_the_current_stream():
    a = integers(256, 64)
    tw.matmul(a, a.T)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        a.fill_(1)
        assert (tw.matmul(a, a.T) == 64).all()


def test_new_threads():
    a = integers(256, 64)
    out = [torch.empty(256, 256, device="cuda").half() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: tw.matmul(a, a.T, out=each), out))
    assert all(torch.equal(result, a @ a.T) for result in results)


def test_capture_of_a_first_call_with_copies_replays_on_new_inputs():
    a = integers(77, 99)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = tw.matmul(a, a.T, alpha=2)
    a.copy_(integers(77, 99))
    graph.replay()
    assert torch.equal(result, 2 * a @ a.T)


def test_an_output_past_two_to_the_31_elements():
    a, b = integers(66_000, 16), integers(16, 33_001)
    for columns in (33_000, 33_001):
        result = tw.matmul(a, b[:, :columns])
        assert torch.equal(result[-300:], a[-300:] @ b[:, :columns])


def test_out_of_memory_is_clear_and_the_next_call_works():
    a = integers(1_000_000, 8)
    with pytest.raises(tw.DeviceError, match="out of memory on cuda:0"):
        tw.matmul(a, a.T)
    assert torch.equal(tw.matmul(a[:8], a[:8].T), a[:8] @ a[:8].T)


def test_mixed_devices_are_refused():
    with pytest.raises(tw.InputError, match="a is on cuda:0 but b is on cpu"):
        tw.matmul(integers(8, 8), integers(8, 8).cpu())


def test_cupy_arrays_with_negative_strides():
    cupy = pytest.importorskip("cupy")
    a = cupy.random.RandomState(0).randint(-2, 3, (70, 90)).astype(cupy.float16)
    result = tw.matmul(a[::-1], a.T[::-1])
    assert isinstance(result, cupy.ndarray)
    assert (result.get() == a.get()[::-1] @ a.get().T[::-1]).all()
