"""Speed and memory, as ratios measured side by side. docs/performance.md has the figures."""
