"""What a cell really allocates, which unlike resident memory is the same in every run."""

import tracemalloc

from forecasts import MB


def traced_peak(code, namespace):
    """In megabytes."""
    tracemalloc.start()
    try:
        exec(code, namespace)
        return tracemalloc.get_traced_memory()[1] / MB
    finally:
        tracemalloc.stop()
