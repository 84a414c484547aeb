"""Writes a release's folder, by running that release out of git history."""
