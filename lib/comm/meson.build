library_sources += files(
  'comm.c',
  'heartbeat.c',
  'nccl.c',
  'nccl_link.c',
  'rounds.c',
)
