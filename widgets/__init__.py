"""Notebook panels. Each takes a session; `Debugger` has them all, and is what a session displays as."""

from opstep.widgets.panels import (
    Breakpoints,
    Channels,
    Debugger,
    FeedFetch,
    Findings,
    Graph,
    Inspector,
    Profile,
    Queue,
    Scope,
    Toolbar,
)

__all__ = [
    "Breakpoints",
    "Channels",
    "Debugger",
    "FeedFetch",
    "Findings",
    "Graph",
    "Inspector",
    "Profile",
    "Queue",
    "Scope",
    "Toolbar",
]
