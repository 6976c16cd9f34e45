"""The chaos run: faults under load, and a checker with its own history. docs/testing.md describes it."""
