"""What panels know about a session, as plain data. The executor's frames, plans and refs stay in this folder."""

from opstep.inspection.inspector import Inspector

__all__ = ["Inspector"]
