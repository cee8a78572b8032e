# The command has its own copy of these, since the library does not export them.
json_writer_sources = files('bytes.c', 'json_write.c', 'utf8.c')

library_sources += json_writer_sources + files(
  'abi.c',
  'arena.c',
  'clock.c',
  'crc.c',
  'error.c',
  'json_read.c',
  'thread.c',
)
