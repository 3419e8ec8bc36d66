"""Notebook panels. Each takes a session; `Debugger` has them all, and is what a session displays as."""

from opstep.widgets.panels import Breakpoints, Debugger, FeedFetch, Graph, Inspector, Profile, Queue, Scope, Toolbar

__all__ = ["Breakpoints", "Debugger", "FeedFetch", "Graph", "Inspector", "Profile", "Queue", "Scope", "Toolbar"]
