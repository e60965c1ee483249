"""Run and sweep directories on disk. No torch."""
