"""A pytest plugin that writes a line of JSON as each test is collected, begins and ends."""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="the file to add the lines to")
    parser.addoption("--listed", type=Path, help="a JSON list of the only tests to run")


def pytest_configure(config):
    config.pluginmanager.register(_Writer(config.option.outcomes))


def pytest_collection_modifyitems(config, items):
    if config.option.listed:
        listed = set(json.loads(config.option.listed.read_text()))
        items[:] = [item for item in items if item.nodeid in listed]


class _Writer:
    def __init__(self, path):
        self._path, self._problem = path, None

    def _write(self, test, status, text=""):
        with self._path.open("a") as file:
            file.write(json.dumps({"test": test, "status": status, "text": text}) + "\n")

    def pytest_collectreport(self, report):
        if not report.passed:  # a module that skips itself would hide its tests
            self._write(report.nodeid, report.outcome, _text(report))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session):
        for item in session.items if session.config.option.collectonly else ():
            self._write(item.nodeid, "collected")

    def pytest_runtest_logstart(self, nodeid):
        self._problem = None
        self._write(nodeid, "running")

    def pytest_runtest_logreport(self, report):
        if not report.passed and self._problem is None:  # an expected failure is a skip
            self._problem = report.outcome, _text(report)

    def pytest_runtest_logfinish(self, nodeid):
        self._write(nodeid, *self._problem or ["passed"])


def _text(report):
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
