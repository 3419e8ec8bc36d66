"""Recording a call. `recorder.py` is the place to start."""
