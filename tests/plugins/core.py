"""`--core`: the tests that need no large package, and nothing that stands in for a GPU.

With it or with `--gpu`, a test whose package is missing is skipped. Otherwise it fails.
"""

import pytest

from tests.plugins.on_card import uses_the_card
from tests.support import keep_only

PACKAGES = {
    *("torch", "transformers", "tokenizers", "huggingface_hub", "PIL", "sklearn", "matplotlib", "mlxtend", "pandas"),
    *("ray", "moto", "s3fs", "gcsfs", "gcp_storage_emulator", "cupy", "cupy_backends", "cuda", "build"),
}


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="run only the tests that need no Ray, PyTorch, moto or CuPy")


def _is_core(item):
    is_marked = item.get_closest_marker("not_core") or item.get_closest_marker("network")
    return not (is_marked or uses_the_card(item) or "cupy" in item.fixturenames)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--core"):
        keep_only(config, items, filter(_is_core, items))


def _skip_if_missing(report, node, error):
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    is_allowed = node.config.getoption("--core") or node.config.getoption("--gpu")
    if is_allowed and error is not None and error.name in PACKAGES:
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {error.name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_missing(report, collector, report.call.excinfo.value) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    return _skip_if_missing(report, item, call.excinfo.value) if report.failed and call.excinfo else report
