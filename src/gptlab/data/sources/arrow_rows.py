"""Streams the records of a Parquet or Arrow file."""

from collections.abc import Iterator
from typing import Any

from gptlab.data.sources.records import format_names, split_column_path
from gptlab.data.sources.unpacking import File
from gptlab.errors import GptlabError

BATCH_BYTES, BATCH_ROWS = 2**20, 1024
ARROW_FILE_START = b"ARROW1"  # the random-access format; `save_to_disk` writes the stream format


def read_arrow_records(file: File, column: str | None) -> Iterator[dict[str, Any]]:
    """Yield each row, with only the top-level field that `column` starts with."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise GptlabError(f"{file.path} needs an extra: pip install 'gptlab[parquet]'.") from None

    def select_field(names: list[str]) -> list[str]:
        if not (step := split_column_path(names, column or "")):
            problem = f"has no data.column={column}" if column else "is a table"
            raise GptlabError(
                f"{file.path} {problem}: set data.column to one of {format_names(names)}."
            )
        return [step[0]]

    skipped_bytes = 8 * file.read_head().startswith(ARROW_FILE_START)  # a stream follows the magic
    with file.open() as stream:
        try:
            if file.suffix == ".arrow":
                stream.read(skipped_bytes)
                for batch in pyarrow.ipc.open_stream(stream):
                    yield from batch.select(select_field(batch.schema.names)).to_pylist()
                return
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=BATCH_BYTES, pre_buffer=False)
            field = select_field(table.schema_arrow.names)
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                row_count = BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                row_count = max(1, min(row_count, BATCH_ROWS))
                for batch in table.iter_batches(row_count, [index], field, use_threads=False):
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise OSError(str(error).strip()) from None  # `File.open` reports it as corruption
