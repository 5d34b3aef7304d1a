"""The wording of `lab.verify`'s report."""

from attnkit.verify.cases import Shape
from attnkit.verify.matrix import Case
from attnkit.verify.report import Failure, Report
from attnkit.verify.trial import Outcome

RIGHT, WRONG = Outcome(), Outcome(("out is wrong",))
FAILURE = Failure(Shape(1, 1, 1, 1, 1, 8, 8), "float32", "plain", {}, WRONG.faults)


def lines_of(*outcomes, failure=None):
    cases = {Case(Shape(1, 1, 1, n + 1, 1, 8, 8), "float32", row): x for n, (row, x) in enumerate(outcomes)}
    return repr(Report("mine", cases, failure, "")).splitlines()


def test_a_pass_counts_what_passed_and_names_what_was_not_checked():
    no_mask, too_long = Outcome(skipped="it has no mask"), Outcome(skipped="it is too long")
    lines = lines_of(("plain", RIGHT), ("plain", too_long), *[("causal", no_mask)] * 70)
    assert lines[0] == "mine passes: right in 1 case"
    assert lines[-2:] == ["Not checked, as it has no mask: causal.", "Not checked, as it is too long: some of plain."]


def test_a_failure_counts_the_cases_that_ran_and_those_that_it_cut_off():
    lines = lines_of(("plain", RIGHT), ("plain", WRONG), *[("causal", None)] * 3, failure=FAILURE)
    assert lines[0] == "mine FAILS: wrong in 1 of 2 cases"
    assert "A failure ended the run, which left 3 cases untried." in lines


def test_a_stage_with_many_reasons_to_refuse_still_has_every_row_named():
    lines = lines_of(*[(row, Outcome(skipped=f"it has no {row}")) for row in "abcdef"])
    assert lines[0] == "mine took NO CASE, so nothing was checked"
    assert lines[-2:] == ["Not checked, as it has no d: d.", "Not checked, for other reasons: e, f."]
