"""Photos, shards and run folders, on any filesystem that pyarrow knows."""
