"""Analyses: functions of sessions that say which op broke a result."""
