format_sources += files(
  'describe.c',
  'format.c',
  'metadata.c',
  'nesting.c',
  'sharded_safetensors.c',
  'storage.c',
  'write.c',
)
