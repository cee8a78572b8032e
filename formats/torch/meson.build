format_sources += files(
  'format.c',
  'write.c',
)
