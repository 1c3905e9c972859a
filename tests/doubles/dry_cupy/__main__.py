"""The child process of `dry_cupy.run`."""

import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path

from tests.doubles.dry_cupy import install

target, devices, result = sys.argv[1:]
status = 1
try:
    log = install(int(devices))
    Path(result).write_text(json.dumps(pkgutil.resolve_name(target)(log, *json.load(sys.stdin))))
    status = 0
except BaseException:
    traceback.print_exc()
finally:
    sys.stdout.flush()
    sys.stderr.flush()
    # CuPy's destructors would call the stubs while the interpreter takes them apart.
    os._exit(status)
