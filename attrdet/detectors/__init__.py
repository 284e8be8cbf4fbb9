"""Detector designs, and trained detectors on disk."""
