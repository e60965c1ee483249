"""One job's life: its plan, its checks, its directory and its processes. Start at lifecycle.py."""
