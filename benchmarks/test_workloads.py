"""Tracks regressions: `pytest benchmarks --benchmark-autosave`, then `--benchmark-compare`.

With `--peers` all contenders share this process, so quote ratios from `python -m benchmarks` instead.
"""

from functools import partial

import pytest

from . import checking
from .contenders import build
from .worker import Worker


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_workload(benchmark, workload, contender):
    # The reference runs elsewhere, to keep PyTorch's thread pool out of the timed process.
    with Worker("torch", workload) as reference:
        expected = reference.ask(partial(checking.results, calls=workload.checked_calls))
    case = build(contender, workload, workload.make_inputs())
    checking.check(workload, checking.results(case, workload.checked_calls), expected)
    benchmark.group = workload.name
    benchmark(case.run)
