"""A sliding window (Beltagy and others, 2020): a token sees only the last few.

python -m gptlab.compare model.attention=builtin,examples.sliding_window.SlidingWindow
"""

from gptlab.models import Attention


class SlidingWindow(Attention):
    def __init__(self, config, layer, window=8):
        super().__init__(config, layer)
        self.window = window

    def mask(self, distance):
        return distance < self.window
