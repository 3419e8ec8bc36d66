"""The strip of calls, and the plot across them."""

import numpy as np
import pytest
from playwright.sync_api import expect

import opstep
from opstep.widgets import Debugger
from tests.debugger.analysis.calls import faults
from tests.debugger.analysis.calls.test_diagnose_calls import GROWING, rows, streamed
from tests.debugger.generation.decoders import decoder
from tests.widgets import lab, models
from tests.widgets.user import wait_until


class Tokenizer:
    def decode(self, ids):
        return f"<b>{ids[0]}\n"


def strip(user):
    user.see("toolbar")
    return user.widget._toolbar_stable


def test_one_call_has_neither(show):
    user = show(models.diamond())
    user.press("step")
    assert strip(user) == {} and user.see("calls_plot")["offered"] is None


def test_tokens_show_as_ids_or_as_text_and_a_click_goes_to_the_end_of_their_call(show):
    session = faults.generate(decoder(), 5)
    user = show(session)
    assert [token["label"] for token in strip(user)["tokens"]] == [f"#{token}" for token in session.tokens]
    show(session, lambda session: Debugger(session, tokenizer=Tokenizer()))
    assert strip(user)["tokens"][1]["label"] == f"<b>{session.tokens[1]}↵"
    user.do("toolbar", "seek_call", call=2)
    assert (session.call, session.done, user.see("toolbar")["call"]) == (2, True, 2)
    assert "no call 9" in user.attempt("toolbar", "seek_call", call=9)
    with pytest.raises(opstep.Error, match="decode"):
        Debugger(session, tokenizer="gpt2")


@pytest.mark.parametrize("analyse", [opstep.check_cache, lambda s: opstep.compare(s, faults.generate(decoder(), 7))])
def test_an_analysis_colours_the_calls_and_its_finding_leads_to_the_wrong_one(show, analyse):
    session = faults.stuck_positions(8).session(after=2)
    analyse(session)
    user = show(session)
    assert [token["level"] for token in strip(user)["tokens"]] == [*["fine"] * 4, "fault", "", ""]
    user.do("findings", "show", number=0)
    assert session.call == 5 and user.see("tensor")["heading"]["name"] == "position_ids"
    session.set("position_ids", [[8]])
    assert {token["level"] for token in strip(user)["tokens"]} == {""}


def test_the_diagnose_button_finds_an_earlier_call(show):
    session = streamed(GROWING, rows(6, call3=-1), np.float32([0]))
    user = show(session)
    user.do("findings", "diagnose")
    wait_until(lambda: not user.open("findings")["busy"])
    assert [token["level"] for token in strip(user)["tokens"]][:3] == ["fine", "fine", "fault"] and session.call == 6


def test_what_is_sent_does_not_grow_with_the_calls(show):
    session = streamed(GROWING, rows(700, call613=-1), np.float32([0]))
    opstep.diagnose(session)
    drawn = strip(show(session))
    assert len(drawn["tokens"]) <= 120 and len(drawn["stretches"]) <= 240
    assert [each["call"] for each in drawn["stretches"] if each["level"] == "fault"] == [613]


@pytest.mark.parametrize(("name", "values"), [("root", [1, 2, 1, 3]), ("x", [1, 4, 1, 9]), ("y", [1, 3, 4, 7])])
def test_a_variable_is_plotted_across_calls(show, name, values):
    session = streamed(GROWING, rows(4, call2=4, call4=9), np.float32([0]), backend="onnxruntime")
    session.seek_writer(name)
    user, position = show(session), session.position
    user.do("calls_plot", "plot")
    wait_until(lambda: not user.widget._presenter().catch_up())
    plot = user.see("calls_plot")["plot"]
    assert (plot["name"], plot["calls"], list(map(float, plot["lines"][-1]))) == (name, [1, 2, 3, 4], values)
    user.do("calls_plot", "same_step", call=2)
    assert (session.call, session.position) == (2, position) and user.see("calls_plot")["plot"] == plot
    session.restart()
    assert user.see("calls_plot")["plot"] is None


@pytest.mark.slow
def test_in_a_browser():
    lab.need_chromium()
    with lab.notebook() as notebook:
        notebook.start("import opstep.widgets; from tests.widgets.test_calls import Tokenizer, faults")
        widget = notebook.show(
            "s = faults.stuck_positions(60).session(40); opstep.check_cache(s); "
            "opstep.widgets.Debugger(s, tokenizer=Tokenizer())"
        )
        wrong = widget.locator('.os-token[data-level="fault"]')
        expect(wrong).to_contain_text("<b>")
        wrong.click()
        expect(widget.get_by_role("status")).to_contain_text("Call 57.")
        expect(wrong).to_have_attribute("aria-current", "true")
        widget.get_by_role("button", name="Plot across calls").click()
        expect(widget.locator(".os-calls-plot .os-ends")).to_contain_text("mean, least and greatest")
        widget.locator(".os-calls-plot .os-plot").click(position={"x": 1, "y": 50})
        expect(widget.get_by_label("Call", exact=True)).to_have_value("1")
        assert notebook.errors == []
