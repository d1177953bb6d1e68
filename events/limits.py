"""Size limits on input files. Each is far above normal use; docs/log-format.md lists them."""

MAX_LINE_CHARACTERS = 1_000_000
MAX_FIELD_BYTES = 1_000  # in a mapped column; other columns are bounded only by the line length
MAX_COLUMNS = 1_000
MAX_FILE_BYTES = 100 << 30  # after decompression
MAX_COMPRESSION_RATIO = 200  # decompressed size / stored size, enforced above COMPRESSION_CHECK_MIN_BYTES
COMPRESSION_CHECK_MIN_BYTES = 128 << 20
MAX_WORKBOOK_BYTES = 1 << 30  # a workbook is loaded into memory in full
MAX_SHEET_CELLS = 2_000_000  # from A1 to the last cell, unless 1 in MAX_SHEET_SPARSITY is non-empty
MAX_SHEET_SPARSITY = 10
MAX_BATCH_BYTES = 1 << 30  # of text in one record batch of a Parquet file
MAX_TABLE_ROWS = 20_000_000  # in the items table, custom feature tables and user lists
MAX_DAYS_PER_FILE = 3_660  # distinct days in one file
MAX_HEADER_LINE = 50  # the last line that is searched for the header
