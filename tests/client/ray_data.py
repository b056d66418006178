"""A Ray Data driver. It is a process of its own, so that none of Ray's threads is left among the other tests.

Ray is costly to start, so this is run from the launcher's tests, which have one.
"""

import json
import os
import sys

import pyarrow as pa
import ray

from towline.client import Client

url, options, blocks = json.load(sys.stdin)
ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
predictor = Client(url).predictor(input_column="text", output_column="answer", **options)
tables = [pa.table({"block": [number] * len(texts), "text": texts}) for number, texts in enumerate(blocks)]
found = {}
for form in ("numpy", "pandas"):
    # With three of the four CPUs for a task, one worker does them all.
    mapped = ray.data.from_arrow(tables).map_batches(predictor, batch_format=form, batch_size=None, num_cpus=3)
    answered = pa.concat_tables(ray.get(mapped.to_arrow_refs()))  # which refuses schemas that differ
    found[form] = answered.sort_by("block").to_pydict()
print(json.dumps(found))
