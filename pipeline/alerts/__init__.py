"""Loads alert rules, runs them in a task, and delivers their alerts."""
