"""Trains one run, resumes it, and writes its directory. The entry point is `runner.run_job`."""
