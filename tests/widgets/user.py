"""Clicking and looking at a widget with no browser, through the messages and traits that the browser uses."""

import json
import threading
import time


class User:
    def __init__(self, widget):
        self.widget = widget

    def send(self, view, action, /, **args):
        self.widget._presenter().draw()  # People click only on what has been drawn.
        self.widget._receive(None, {"view": view, "action": action, "args": args}, [])

    def attempt(self, view, action, /, **args):
        """Click, wait for any move that this starts, and return why the click was refused, if it was."""
        self.send(view, action, **args)
        wait_until(lambda: not any(thread.name == "opstep-run" for thread in threading.enumerate()))
        return self.see("status")["refusal"]

    def do(self, view, action, /, **args):
        assert self.attempt(view, action, **args) == ""

    def press(self, command):
        self.do("toolbar", "command", command=command)

    def see(self, view):
        self.widget._presenter().draw()
        data = getattr(self.widget, f"_{view}")
        assert "failure" not in data, data
        json.dumps(data, allow_nan=False)
        return data

    def open(self, view):
        self.do("tabs", "open", view=view)
        return self.see(view)

    def drawing(self):
        wait_until(lambda: "Laying out" not in self.see("graph")["remark"])
        return self.widget._graph_stable

    def node(self, name):
        return next(node for node in self.drawing()["nodes"] if node["name"] == name)

    def click_node(self, action, name):
        self.do("graph", action, id=self.node(name)["id"], drawing=self.drawing()["serial"])

    def states(self):
        names = [node["name"] for node in self.drawing()["nodes"]]
        return dict(zip(names, self.see("graph")["states"], strict=False))

    def labels(self):
        names = [edge["name"] for edge in self.drawing()["edges"]]
        return dict(zip(names, self.see("graph")["labels"], strict=True))

    def values(self):
        return [[cell["text"] for cell in row] for row in self.see("tensor")["slice"]["page"]["cells"]]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
