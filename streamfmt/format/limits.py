"""The format's limits. Writers refuse what exceeds them, and readers check them before allocating."""

MAX_NESTING = 100
MAX_SAMPLE_BYTES = 1 << 30
MAX_COLUMNS = 4096
MAX_NAME_BYTES = 1024
MAX_CODEC_NAME = 200  # characters
MAX_DIMENSIONS = 32
MAX_EMPTY_IMAGE_SIDE = 1 << 16

MAX_BLOCK_ROWS = 1 << 16
MAX_BLOCK_CELLS = 1 << 20  # rows times columns
MAX_BLOCK_BYTES = 1 << 30  # uncompressed
MAX_HEADER_BYTES = 1 << 26  # uncompressed
MAX_DICTIONARY_BYTES = 1 << 20

MAX_ROOT_BYTES = 1 << 26
MAX_METADATA_BYTES = 1 << 24
MAX_TABLE_BYTES = 1 << 32

# The densest zstd block spends 4 bytes on 128 KiB.
MAX_EXPANSION = 1 << 15
