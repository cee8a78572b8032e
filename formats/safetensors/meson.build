format_sources += files(
  'dtypes.c',
  'format.c',
  'header.c',
  'write.c',
)
