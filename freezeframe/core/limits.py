"""How large any one input may be. Each limit is well above real use; docs/limits.md states them."""

FRAME_SIDE = 8192  # A frame may have as many pixels as a square of this side.
JPEG_SIDE = 16384  # Phones take photos of 200 million pixels, and JPEG shrinks as it is decoded.
ASPECT = 64  # The short side is scaled up to the model's size, and the long one grows with it.
FRAMES = 4096
SEGMENT_SECONDS = 2_000_000  # The latest start or end of a segment. In milliseconds, it must fit in an int32.
MINED_VIDEOS = 500_000
SHARDS = 1_000_000  # In a range, or by their names.
SAMPLE_TEXT_BYTES = 16 << 20  # A sample's .txt or .json in a shard.

SUBTITLE_BYTES = 64 << 20
CAPTION_CHARACTERS = 20_000
QUERY_CHARACTERS = 2_000
HITS = 1_000
TIMELINE_CLIPS = 999  # An EDL numbers its events with three digits.
HITS_SERVED = 200
CLIP_SECONDS = 600  # The length of a search hit that is saved or previewed.
REPORT_QUERIES = 5_000  # In one section of a report.
REPORT_CLIPS = 500  # That play in a report.

CONFIG_BYTES = 1 << 20
CONFIG_VALUES = 100_000
CONFIG_DEPTH = 32  # Levels of nesting, and the length of a chain of `extends`.

WORKBOOK_BYTES = 1 << 30  # Unpacked.
WORKBOOK_COLUMNS = 1024
BENCH_BATCH = 4096  # `bench --largest-batch` looks no further.
BENCH_TRIALS = 64  # In one sweep.
