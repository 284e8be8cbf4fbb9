"""One process's work. Nothing here knows of Ray."""
