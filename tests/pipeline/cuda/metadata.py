from towline.comm.frames import BLOCK_SIZE
from towline.pipeline.backends.cuda.attention_metadata import MetadataWriter
from towline.pipeline.backends.cuda.block_tables import max_table_length


def build_metadata(spans, cache):
    """For a step on its own."""
    return MetadataWriter(cache, max_table_length(spans) * BLOCK_SIZE, len(spans)).build(spans)
