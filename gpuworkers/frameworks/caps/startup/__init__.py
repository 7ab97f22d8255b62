"""The folder that a job finds first on its PYTHONPATH."""
