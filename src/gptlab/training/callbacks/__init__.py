"""gptlab's own Lightning callbacks."""
