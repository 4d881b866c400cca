"""One record for each public op. Any file here that defines `RECORDS` is found by itself.

The shared tests, the fault campaign, the benchmarks and the docs' feature table know the ops only
through these records. `_record.py` says what a record holds.
"""

import importlib
import pkgutil


def _discover():
    found = []
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            found += importlib.import_module(f"{__name__}.{module.name}").RECORDS
    return {record.name: record for record in sorted(found, key=lambda record: record.position)}


RECORDS = _discover()
