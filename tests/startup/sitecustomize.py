"""Python runs this in each process that the tests start: conftest.py puts it on the path."""

import atexit
import gc

# Tracing makes many objects that last, and by default Python keeps searching them for cycles.
gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)  # Or it would search them once more as it exits.
