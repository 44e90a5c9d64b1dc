"""The memory of a sweep's processes as its episodes pass.

python benchmarks/sweep_memory.py GRID_FILE OUT [MODEL]
"""

import json
import sys

import psutil

import vlatune

file, out, *model = sys.argv[1:]
peaks = {}  # megabytes, for each tenth of the episodes


def sample(progress):
    driver = psutil.Process()
    resident = sum(process.memory_info().rss for process in [driver, *driver.children(True)])
    tenth = min(10 * progress.done // progress.total, 9)
    peaks[tenth] = max(peaks.get(tenth, 0), resident // 10**6)


result = vlatune.grid(file, out=out, model=model[0] if model else None, progress=sample)
print("Peak MB in each tenth of the episodes:", *peaks.values(), file=sys.stderr)
print(json.dumps(result.to_dict()))
