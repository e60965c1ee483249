"""Interchangeable ways to execute `train_step`. They differ by rounding and dropout's draws only.

To add one, subclass `EagerBackend`, add its rule to eligibility.py and create it in selection.py.
"""
