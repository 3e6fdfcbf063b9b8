"""Prints each case of a JUnit file as junitparser reads it: `junit.py FILE`."""

import sys

from junitparser import JUnitXml

for suite in JUnitXml.fromfile(sys.argv[1]):
    stated = (suite.tests, suite.failures, suite.skipped)
    suite.update_statistics()  # type: ignore[no-untyped-call]
    assert stated == (suite.tests, suite.failures, suite.skipped)
    for case in suite:
        print("passed" if case.is_passed else "skipped" if case.is_skipped else "failed", case.name)
