import numpy as np
import pytest

import opstep
from opstep.analysis.diagnose.diagnosis import Diagnosis
from opstep.analysis.findings import Finding
from opstep.inspection.results import store
from opstep.widgets import Findings
from opstep.widgets.workspace import workspace_of
from tests.widgets import models, programs
from tests.widgets.user import wait_until


def test_diagnose_fills_the_list_and_a_click_goes_to_the_element(show):
    session = programs.broken()
    user = show(session)
    assert user.open("findings")["rows"] == []
    user.do("findings", "diagnose")
    assert session.position == 0
    assert user.see("findings")["summary"] == "1 fault."
    user.do("findings", "show", number=0)
    assert user.see("op")["name"] == "sqrt"
    assert user.see("toolbar")["loops"][0]["iteration"] == 1
    part = user.see("tensor")["slice"]
    assert (part["name"], part["cursor"], user.values()[1][2]) == ("root", [1, 2], "NaN")
    assert workspace_of(session).finding.op.name == "sqrt"
    assert user.see("findings")["rows"][0]["selected"]
    user.do("tensor", "move", cursor=[0, 0])
    assert user.see("tensor")["slice"]["cursor"] == [0, 0]


def test_new_findings_bring_the_tab_forward_once(show):
    session = programs.broken()
    user = show(session)
    result = opstep.diagnose(session)
    assert user.see("tabs")["open"] == "findings"
    assert ".session" in result._repr_html_()
    user.do("findings", "show", number=0)
    user.open("scope")
    user.press("step")
    assert user.see("tabs")["open"] == "scope"
    opstep.diagnose(session)
    assert user.see("tabs")["open"] == "findings"
    assert workspace_of(session).finding is None


def test_findings_say_when_the_run_has_changed_and_outlast_a_restart(show):
    session = programs.broken()
    user = show(session, Findings)
    user.do("findings", "diagnose")
    session.set("x", np.full((2, 3), 900, np.float32))
    assert user.see("findings")["summary"] == "1 fault. The run has changed since."
    user.do("findings", "diagnose")
    assert user.see("findings")["summary"] == "Nothing was found."
    assert "have changed" in user.attempt("findings", "show", number=0)
    session.restart()
    assert user.see("findings")["summary"] == "Nothing was found. The run has changed since."


def test_a_comparison_leads_to_the_op_that_differs(show):
    session, reference = models.diamond(), models.diamond()
    reference.set_op("right", function=np.sin)
    opstep.compare(session, reference)
    user = show(session)
    assert user.see("tabs")["open"] == "findings"
    user.do("findings", "show", number=0)
    assert (user.see("op")["name"], user.see("tensor")["slice"]["name"]) == ("right", "b")


@pytest.mark.parametrize(
    ("inputs", "weight", "op", "feed"),
    [
        ("int64[3] bad", "float[2] good = {1, 2}", "Gather(good, bad)", [0, 7, 1]),
        ("float[2] good", "int64[3] bad = {0, 7, 1}", "Gather(good, bad)", [1, 2]),
        ("int64[3] good", "int64[3] bad = {2, 0, 1}", "Div(good, bad)", [1, 2, 3]),
    ],
)
def test_a_failure_shows_the_input_at_fault_and_not_the_healthy_one(show, inputs, weight, op, feed):
    kind = "int64" if op.startswith("Div") else "float"
    user = show(opstep.debug(models.parse(f'g ({inputs}) => ({kind}[3] y) <{weight}> {{ ["pick"] y = {op} }}'), feed))
    user.do("findings", "diagnose")
    user.do("findings", "show", number=0)
    assert (user.see("op")["name"], user.see("tensor")["slice"]["name"]) == ("pick", "bad")
    user.press("step")
    part = user.see("tensor")["slice"]
    assert (user.see("status")["reason"], part["name"], part["cursor"]) == ("error", "bad", [1])


def test_each_analysis_keeps_its_findings_through_another_and_a_restart(show):
    def listed():
        return {each["name"]: each["shown"] for each in user.see("findings")["analyses"]}

    session, reference = models.diamond(), models.diamond()
    reference.set_op("right", function=np.sin)
    user = show(session)
    opstep.compare(session, reference)
    cards = user.see("findings")["rows"]
    user.do("findings", "diagnose")
    assert (listed(), user.see("findings")["rows"]) == ({"compare": False, "diagnose": True}, [])
    user.press("restart")
    user.do("findings", "choose", analysis="compare")
    assert user.see("findings")["rows"] == cards != []


def test_a_card_leads_with_one_sentence_then_evidence_then_advice(show):
    session = models.diamond()
    finding = Finding("fault", "nan", None, 'Div "a. b" divides 0.5 by 0. It does so twice. Really.', advice="Add eps.")
    store(session, "diagnose", Diagnosis(None, [finding, Finding("note", "inf", None, "Only this.")], session))
    cards = [(row["lead"], row["evidence"], row["advice"]) for row in show(session, Findings).see("findings")["rows"]]
    assert cards == [('Div "a. b" divides 0.5 by 0.', "It does so twice. Really.", "Add eps."), ("Only this.", "", "")]


def test_a_card_shows_the_end_of_a_long_name_and_keeps_the_advice_whole(show):
    session, name = models.diamond(), "/model/encoder/layer.10/attention/output/dense/MatMul"
    finding = Finding("fault", "nan", None, f'MatMul "{name}" overflows.', advice=f'Keep "{name}" in float32.')
    store(session, "diagnose", Diagnosis(None, [finding], session))
    (card,) = show(session, Findings).see("findings")["rows"]
    assert card["lead"] == 'MatMul "…/layer.10/attention/output/dense/MatMul" overflows.'
    assert (card["message"], card["advice"]) == (finding.message, finding.advice)


def test_showing_more_findings_skips_none(show):
    session = models.diamond()
    store(session, "diagnose", Diagnosis(None, [Finding("note", "inf", None, f"{i}") for i in range(40)], session))
    user = show(session, Findings)
    for shown in (16, 32, 40):
        data = user.see("findings")
        assert ([row["lead"] for row in data["rows"]], data["more"]) == (list(map(str, range(shown))), 40 - shown)
        user.do("findings", "more")


def test_an_endless_diagnosis_shows_progress_and_can_be_stopped(show):
    session = models.endless()
    user = show(session, Findings)
    user.send("findings", "diagnose")
    wait_until(lambda: user.see("findings")["summary"] != "Diagnosing, step 0…")
    assert user.see("findings")["busy"]
    assert "was stopped" in user.attempt("findings", "stop")
    assert not user.see("findings")["busy"]
    assert session.position == 0


def test_a_finding_in_a_sequence_shows_its_item(show):
    model = models.parse("g (seq(float[2]) q) => (float[6] y) { y = ConcatFromSequence<axis = 0>(q) }")
    user = show(opstep.debug(model, {"q": list(np.float32([[1, 2], [3, 4], [5, np.nan]]))}))
    user.do("findings", "diagnose")
    user.do("findings", "show", number=0)
    tensor = user.see("tensor")
    assert (tensor["heading"]["item"], tensor["slice"]["cursor"], user.values()) == (2, [1], [["5", "NaN"]])
    user.do("tensor", "item", item=0)
    assert user.values() == [["1", "2"]]
