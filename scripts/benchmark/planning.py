"""The driver's part of `generate`, alone: python -m scripts.benchmark.planning PHOTOS OUT

Marks every shard as finished, for `status` to read, and prints its peak memory in GB.
"""

import re
import sys
from pathlib import Path

from attrdet.recipe import Recipe
from attrdet.stages.planning import VictimFacts, plan_work
from attrdet.store.folder import Folder
from attrdet.store.plan import shards_of
from attrdet.store.receipt import Receipt
from attrdet.store.run import Run

photos, out = sys.argv[1:]
work = plan_work(Folder.at(photos), Run(Folder.at(out)), Recipe())
work.commit(VictimFacts("", 224, {label: i for i, label in enumerate(work.labels)}, ""))
for shard in shards_of(work.plan, work.pending):
    work.run.publish(shard.index, None, Receipt(photos=len(shard.sources)))
print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e6)
