library_sources += files(
  'files.c',
  'os.c',
)
