"""From scores to metrics and tables."""
