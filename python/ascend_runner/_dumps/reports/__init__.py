"""Findings as text, CSV and HTML. Names come from users' files, and stay text in each."""
