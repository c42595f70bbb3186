import threading

import pytest
import torch

from cabkgc_hf.runtime import parallel
from cabkgc_hf.runtime.cpu_backend import linear, threads


@pytest.fixture(params=["openmp", "python_threads"])
def two_threads(request, monkeypatch):
    if request.param == "python_threads":
        monkeypatch.setattr(threads, "_openmp", None)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize("row_count", [1, 4, 7, 20, 21])
def test_linear_matches_matmul_for_small_batches(row_count, two_threads):
    torch.manual_seed(row_count)
    inputs, weight = torch.randn(row_count, 72), torch.randn(20_001, 72)
    with torch.no_grad():
        assert torch.allclose(linear(inputs, weight), inputs @ weight.T, atol=1e-4)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_linear_matches_matmul_and_gradient_for_large_batches(requires_grad):
    torch.manual_seed(0)
    inputs, weight = torch.randn(72, 100).T, torch.randn(72, 4001).T.requires_grad_(requires_grad)
    product = linear(inputs, weight)
    assert torch.allclose(product, inputs @ weight.T, atol=1e-4)
    if requires_grad:
        product.sum().backward()
        assert torch.allclose(weight.grad, inputs.sum(0).expand_as(weight), atol=1e-4)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_slice_exception_propagates_to_caller(error, two_threads):
    def process_slice(rows):
        if rows.start == 40:
            raise error
        return rows.start

    assert parallel.map_slices(process_slice, 40, 10) == [0, 10, 20, 30]
    with pytest.raises(error):
        parallel.map_slices(process_slice, 100, 10)


def test_nested_calls_run_on_the_thread_of_their_job(two_threads):
    def get_nested_thread_ids():
        return {threading.get_ident(), *threads.run_parallel([threading.get_ident] * 4)}

    assert list(map(len, threads.run_parallel([get_nested_thread_ids] * 6))) == [1] * 6


def test_thread_pool_is_released_after_exception(two_threads):
    with pytest.raises(ZeroDivisionError):
        threads.run_parallel([lambda: 1 / 0] * 2)
    barrier = threading.Barrier(2, timeout=60)
    assert sorted(threads.run_parallel([barrier.wait] * 2)) == [0, 1]
