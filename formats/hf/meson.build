format_sources += files(
  'assets.c',
  'format.c',
  'output.c',
  'write.c',
)
