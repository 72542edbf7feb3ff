"""Each promise of Shoal has a test with real processes, marked `promise(n)`, that CI runs."""

import runpy

from support.jobs import ROOT

PROMISES = {
    1: "Faults do not change what is trained.",
    2: "Nothing is lost silently.",
    3: "Running the same command again resumes.",
    4: "Mistakes are caught before any machine is reserved.",
    5: "A laptop and a cluster share one code path.",
    6: "Tracking never slows or stops training.",
    7: "The local default is private.",
    8: "What is trained on is what the user meant.",
    9: "A run ends only when going on cannot help.",
}
LEFT_OUT = {"extended", "libtpu", "skip", "skipif", "xfail"}


def as_marks(given):
    """From a `pytestmark` or a parameter's `marks`."""
    listed = given if isinstance(given, list | tuple) else [given]
    return [getattr(mark, "mark", mark) for mark in listed]


def runs_in_ci(marks):
    def has_a_case_in_ci(cases):
        return any(runs_in_ci(as_marks(getattr(case, "marks", []))) for case in cases)

    return not LEFT_OUT & {mark.name for mark in marks} and all(
        has_a_case_in_ci(mark.args[1]) for mark in marks if mark.name == "parametrize"
    )


def promises_checked_in(file):
    module = runpy.run_path(str(file))
    for test in (value for name, value in module.items() if name.startswith("test_")):
        marks = as_marks(module.get("pytestmark", [])) + as_marks(getattr(test, "pytestmark", []))
        if runs_in_ci(marks):
            yield from (mark.args[0] for mark in marks if mark.name == "promise")


def test_every_promise_has_an_end_to_end_test_that_ci_runs():
    files = (ROOT / "tests/end_to_end").glob("test_*.py")
    checked = {number for file in files for number in promises_checked_in(file)}
    assert {number: text for number, text in PROMISES.items() if number not in checked} == {}
    assert checked <= PROMISES.keys()
