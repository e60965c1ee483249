"""W&B and TensorBoard, as views of run directories that a separate process keeps up to date."""
