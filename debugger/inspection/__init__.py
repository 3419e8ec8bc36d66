"""A read-only view of a session, for panels. None of this is public."""

from opstep.inspection.ops import OpInspector
from opstep.inspection.values import ValueInspector


class Inspector(OpInspector, ValueInspector):
    """Use it inside `with inspector.reading():`, so that a running Continue holds still between two ops."""
