"""Errors, terminal output, string and file helpers, plot styling, process settings and the predictions file."""
