"""Runs the stages on Ray. Use `session.Session`: it sets Ray up before Ray is imported."""
