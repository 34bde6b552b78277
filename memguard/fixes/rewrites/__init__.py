"""One module a rewrite. Each takes the cell's script and yields what it proposes."""

from __future__ import annotations

from memguard.fixes.proposal import Rewrite
from memguard.fixes.rewrites import (
    allocate_once,
    before_training,
    boosters,
    categories,
    chunked,
    copied_slice,
    downcast,
    fewer_columns,
    float32,
    floored_time,
    free_first,
    lazy_polars,
    lean_reads,
    many_reads,
    map_batches,
    map_state,
    mistakes,
    neighbours,
    observed,
    on_dask,
    one_hot,
    pool_tasks,
    sampled,
    shrunk,
    stay_sparse,
    streamed_fit,
)

# Rewrites that can keep the result, in order of preference.
KEEPING: tuple[Rewrite, ...] = (
    many_reads.propose,
    lean_reads.propose,
    fewer_columns.propose,
    floored_time.propose,
    copied_slice.propose,
    allocate_once.propose,
    free_first.propose,
    map_state.memory_zone,
    map_state.fresh_workers,
    map_batches.smaller_batches,
    map_batches.output_to_disk,
    map_batches.apply_in_parts,
    pool_tasks.inherited_data,
    pool_tasks.threads,
    pool_tasks.fewer_workers,
    before_training.smaller_blocks,
    chunked.propose,
)
# Rewrites that always change it. The last is tried only if nothing else fits.
CHANGING: tuple[Rewrite, ...] = (
    mistakes.matching_shapes,
    mistakes.unique_keys,
    one_hot.without_ids,
    observed.propose,
    stay_sparse.propose,
    one_hot.sparse,
    float32.propose,
    neighbours.propose,
    streamed_fit.propose,
    boosters.histogram_pool,
    boosters.quantile_matrix,
    boosters.binning_sample,
    boosters.narrower_types,
    before_training.free_sources,
    boosters.fewer_bins,
    lazy_polars.propose,
    downcast.propose,
    shrunk.propose,
    categories.propose,
    on_dask.propose,
    sampled.propose,
)
# Those of them whose peak doesn't depend on the size of the files.
ON_DISK: tuple[Rewrite, ...] = (lazy_polars.propose, on_dask.propose)
