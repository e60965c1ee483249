from faults.fixtures import disk, in_a_directory_with_text, short_samples, uninterrupted  # noqa: F401
