"""From runs to a verdict. No files and no torch. Start at verdict.py."""
