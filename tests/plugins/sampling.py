"""`--sample`: a share of the costliest tests, with which `make test` stays within 15 minutes.

`@pytest.mark.sampled(n, only=..., without=...)` runs one in `n` of a test's cases, or with 0 none. `only` and `without`
first narrow the cases down by the ids of their parameters, such as "float32" or "sync".
"""

import zlib
from collections import defaultdict

import pytest

from tests.support import keep_only

# On each further Python, every core test runs, with one in so many of its other cases.
CORE_SHARE = 6


def _shuffled(items):
    return sorted(items, key=lambda item: zlib.crc32(item.name.encode()))


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _ids(item):
    return set(item.callspec.id.split("-"))


def _share(items, one_in=1, only=(), without=()):
    if only:
        items = [item for item in items if not _ids(item).isdisjoint(only)]
    if without:
        items = [item for item in items if _ids(item).isdisjoint(without)]
    return _shuffled(items)[: len(items) // one_in] if one_in else []


def _sample(items):
    for group in _grouped(items, lambda item: id(item.get_closest_marker("sampled"))):
        mark = group[0].get_closest_marker("sampled")
        yield from _share(group, *mark.args, **mark.kwargs) if mark else group


def _sample_of_the_core(items):
    for cases in _grouped(items, lambda item: item.nodeid.partition("[")[0]):
        yield from _shuffled(cases)[: 1 + len(cases) // CORE_SHARE]


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run only a share of the costliest tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample"):
        chosen = _sample(items)
        keep_only(config, items, _sample_of_the_core(chosen) if config.getoption("--core") else chosen)
