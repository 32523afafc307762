"""`kvferry bench`: run a suite, from whichever package has it."""

from kvferry.cli.plugins import load_plugin
from kvferry.cli.report import Report
from kvferry.config.bench import SUITES, BenchSettings


def run(settings: BenchSettings) -> Report:
    return load_plugin("kvferry.benchmarks", settings.suite, SUITES[settings.suite])(settings)
