"""The plugin behind `--gpu`: it keeps the tests that use the card, and loses nothing if the run is cut short."""

import json
from pathlib import Path

from tests.support import Mode, keep_only


def uses_the_card(item):
    # With the `cupy` fixture, a test needs the double's counters or faults.
    if "cupy" in item.fixturenames or item.get_closest_marker("cpu_only"):
        return False
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return "gpu" in item.fixturenames or any(map(_names_a_gpu, params))


def _names_a_gpu(param):
    return param.on_gpu if isinstance(param, Mode) else isinstance(param, str) and param in ("gpu", "gpus", "mixed")


class Reporter:
    """Prints each failure as it happens, and adds a line of JSON to `path` for each outcome."""

    def __init__(self, config, path):
        self.config, self.path = config, Path(path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.note(report, seconds=round(report.duration, 3))

    def pytest_collectreport(self, report):
        if not report.passed:
            self.note(report)

    def note(self, report, **more):
        entry = {"test": report.nodeid, "outcome": report.outcome, **more}
        if not report.passed:
            entry["detail"] = report.longreprtext
        with self.path.open("a") as file:
            print(json.dumps(entry), file=file)
        if report.failed:
            errors = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write("\n".join([f"\nFAILED {report.nodeid}", *errors[:4], ""]), flush=True)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that use a GPU on a real one, or fail")
    parser.addoption("--results", metavar="FILE", help="write each outcome there as it happens, and print failures")


def pytest_configure(config):
    if config.getoption("--results") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config, config.getoption("--results")))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        keep_only(config, items, filter(uses_the_card, items))
