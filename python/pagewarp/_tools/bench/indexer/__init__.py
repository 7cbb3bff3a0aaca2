"""The indexer of sparse attention: a score for every key of an FP8 cache, and a top-k."""
