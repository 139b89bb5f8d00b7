"""Files, tokenizers, the cache of prepared arrays, and batches. Nothing here knows a task."""
