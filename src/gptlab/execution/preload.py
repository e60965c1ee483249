"""Imported by the fork server alone: every job then starts with torch and Lightning loaded.

It must only import. A process that has started CUDA or OpenMP cannot safely fork.
"""

import os
import signal
import threading

from tqdm import tqdm

from gptlab.runtime import prepare_torch_import

# A signal to the whole process group must leave the server alive, to report how its jobs end.
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)

# torch's compiler uses tqdm, whose default lock is a semaphore that a killed job would leak.
tqdm.set_lock(threading.RLock())

# Some imports ask whether there is a GPU. NVML answers without starting CUDA, but it also counts
# GPUs that CUDA cannot start, so the jobs must not rely on it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
with prepare_torch_import():
    import torch._dynamo  # noqa: F401 (the first optimizer would)

    import gptlab.execution.checks
    import gptlab.execution.group_worker
    import gptlab.execution.ranks
    import gptlab.execution.worker  # noqa: F401
del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
