"""With `--core` or `--gpu`, a test that needs a large package is skipped where that is missing. Otherwise it fails."""

import pytest

PACKAGES = {
    *("torch", "transformers", "tokenizers", "huggingface_hub", "PIL", "sklearn", "matplotlib", "mlxtend", "pandas"),
    *("ray", "moto", "s3fs", "gcsfs", "gcp_storage_emulator", "cupy", "cupy_backends", "cuda", "build"),
}


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="skip the tests whose optional packages are missing")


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
