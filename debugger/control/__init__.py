"""Commands that move or edit a run, and the breakpoints and watches that stop one."""
