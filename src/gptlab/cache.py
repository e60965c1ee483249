"""Show what the cache holds, or clear it."""

import argparse

from gptlab.errors import handle_command_errors
from gptlab.store import disk_cache
from gptlab.store.files import get_cache_directory
from gptlab.terminal import print_line


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="gptlab cache", description=__doc__)
    parser.add_argument("--clear", action="store_true", help="remove all that no run is using")
    options = parser.parse_args(argv)
    with handle_command_errors():
        limit = disk_cache.get_size_limit()
        print_line(f"{'directory':<18}{get_cache_directory()}")
        if options.clear:
            print_line(f"{'removed':<18}{_format_size(disk_cache.trim_cache(0))}")
        entries = disk_cache.list_entries()
        for kind in disk_cache.KINDS:
            group = [entry for entry in entries if entry.kind == kind]
            size = _format_size(sum(entry.bytes for entry in group))
            count = f"{len(group):,} {'entry' if len(group) == 1 else 'entries'}"
            used = sum(map(disk_cache.is_in_use, group))
            print_line(f"{kind:<18}{size} in {count}{f', {used:,} in use' * bool(used)}")
        total = sum(entry.bytes for entry in entries)
        print_line(f"{'total':<18}{_format_size(total)}, of {limit / 10**9:g} GB (GPTLAB_CACHE_GB)")


def _format_size(count: int) -> str:
    return f"{count / 10**9:,.1f} GB" if count >= 10**9 else f"{count / 10**6:.1f} MB"


if __name__ == "__main__":
    main()
