"""Measures this checkout beside the last release, to show whether a change has cost any speed."""
