import pytest

import opstep
from opstep.widgets import Channels
from tests.widgets import models, programs


def test_only_a_program_with_channels_has_the_tab(show):
    assert "channels" in show(models.diamond()).see("tabs")["absent"]
    assert "channels" not in show(programs.stuck()).see("tabs")["absent"]


def test_a_deadlock_shows_who_waits_on_what(show):
    user = show(programs.stuck())
    user.press("continue")
    assert user.see("tabs")["open"] == "channels"
    data = user.see("channels")
    main, producer, jobs, results = data["rows"]
    assert data["deadlock"]
    assert (main["state"], main["op"], main["doing"]) == ("failed", "take", 'waits to receive from "results"')
    assert (producer["task"], producer["op"], producer["doing"]) == ("producer #1", "send2", 'waits to send on "jobs"')
    assert (jobs["fill"], jobs["held"]) == ("2/2", ["(0, [1.5, 2])", "(1, [1.5, 2])"])
    assert (jobs["waiters"], results["waiters"]) == ("producer #1 waits to send", "main waits to receive")
    op = user.see("op")
    assert (op["name"], op["state"], op["task"]) == ("take", "waiting", 'main waits to receive from "results"')
    assert "waits on a channel" in user.open("queue")["empty"]
    user.do("op", "select_op", name="send2")
    assert user.see("tensor")["text"] == "Open. It holds 2 of 2, oldest first:\n(0, [1.5, 2])\n(1, [1.5, 2])"
    pair = user.see("op")["inputs"][1]
    assert pair["type"] == "(int64[], float32[2])"
    user.do("op", "select_operand", op="send2", name=pair["name"])
    assert user.values() == [["2"]]


def test_going_back_empties_the_buffers(show):
    session = programs.stuck()
    user = show(session, Channels)
    session.cont()
    session.seek(0)
    session.run_to("send1")
    data = user.see("channels")
    assert (data["deadlock"], data["rows"][2]["fill"], data["rows"][2]["free"]) == ("", "1/2", 1)


@pytest.mark.parametrize("task", [1, 2])
def test_a_click_in_the_queue_picks_the_task_that_runs_a_shared_op(show, task):
    session = programs.racing()
    user = show(session)
    session.run_to("open")
    session.step()
    for each in (1, 2):
        user.do("queue", "run", name="wait", task=each)
    offers = [row for row in user.see("queue")["rows"] if row["name"] == "offer"]
    assert sorted(row["taskName"] for row in offers) == ["runner #1", "runner #2"]
    user.do("queue", "run", name="offer", task=task)
    assert "no longer ready" in user.attempt("queue", "run", name="offer", task=task)
    session.cont()
    assert session.outputs["y"] == task - 1


def test_each_task_in_a_shared_block_shows_its_own_state_and_values(show):
    session = programs.racing()
    user = show(session)
    session.run_to("open")
    session.step()
    user.do("queue", "run", name="wait", task=1)
    assert (user.see("op")["task"], user.see("op")["standing"]) == ("runner #1", "just ran")
    for task, state in [(1, "next"), (2, "waiting")]:
        user.do("channels", "select_op", name="offer", task=task)
        op = user.see("op")
        user.do("op", "select_operand", op="offer", name=op["inputs"][1]["name"])
        assert (op["task"], op["state"], user.values()) == (f"runner #{task}", state, [[str(task - 1)]])


@pytest.mark.parametrize("make", [programs.stuck, programs.racing])
def test_every_step_and_every_variable_draws(show, make):
    session = make()
    user = show(session)
    while session.step().reason == "step":
        assert all(user.open(view)["rows"] for view in ("channels", "queue"))
        assert user.see("queue")["total"] == len(session.ready)
        for row in user.open("scope")["rows"]:
            if "name" in row:
                user.do("scope", "select_variable", name=row["name"], depth=row["depth"])
                assert ("slice" in user.see("tensor") or "text" in user.see("tensor")) == row["written"]


def test_a_full_buffer_says_how_many_more_it_holds(show):
    b = opstep.Builder()
    jobs = b.channel("int64", capacity=9, name="jobs")
    for i in range(9):
        b.send(jobs, i)
    b.fetch(b.recv(jobs, name="take")[0], "y")
    session = opstep.debug(b.build(), {})
    session.run_to("take")
    row = show(session, Channels).see("channels")["rows"][-1]
    assert (row["held"], row["more"], row["fill"]) == (list("012345"), 3, "9/9")


def test_a_task_whose_send_failed_is_listed_as_failed(show):
    b = opstep.Builder()
    jobs, never = b.channel("int64", name="jobs"), b.channel("int64", name="never")
    with b.go(name="producer"):
        b.send(jobs, 1, name="offer")
    b.close(jobs)
    b.fetch(b.recv(never)[0], "y")
    user = show(opstep.debug(b.build(), {}))
    user.press("continue")
    assert "was closed while" in user.see("status")["message"]
    (producer,) = [row for row in user.open("channels")["rows"] if row.get("op") == "offer"]
    assert (producer["state"], producer["doing"]) == ("failed", "failed")
    assert [(row["state"], row["remark"]) for row in user.open("queue")["rows"]] == [("failed", "failed")]
