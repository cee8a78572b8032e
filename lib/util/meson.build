library_sources += files(
  'abi.c',
  'arena.c',
  'bytes.c',
  'clock.c',
  'crc.c',
  'error.c',
  'thread.c',
)
