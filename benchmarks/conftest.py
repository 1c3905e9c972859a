import os

from .contenders import CONTENDERS, CPU_ONLY, OURS, enters
from .workloads import NAMES, select


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="time PyTorch and JAX too")
    parser.addoption("--odd", action="store_true", help="use nearby odd sizes")


def pytest_configure():
    os.environ.update(CPU_ONLY)


def pytest_generate_tests(metafunc):
    odd = metafunc.config.getoption("odd")
    contenders = CONTENDERS if metafunc.config.getoption("peers") else [OURS]
    workloads = [select(name, odd=odd) for name in NAMES]
    pairs = [(w, contender) for w in workloads for contender in contenders if enters(contender, w)]
    # Saved runs are matched by id, and odd sizes must not be compared with standard ones.
    ids = [f"{w.name}{'-odd' if odd else ''}-{contender}" for w, contender in pairs]
    metafunc.parametrize(("workload", "contender"), pairs, ids=ids)
