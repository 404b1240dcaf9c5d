"""Loaded by every process that a test starts. It spares the collector what imports create.

Those processes spend most of their time on importing torch and the trainers, and on leaving them.
"""

import gc
import sys

_modules = 0


def _freeze_after_imports(phase, _):
    global _modules
    if phase == "stop" and len(sys.modules) > _modules:
        _modules = len(sys.modules)
        gc.freeze()


gc.callbacks.append(_freeze_after_imports)
