library_sources += files(
  'comm.c',
  'heartbeat.c',
  'nccl.c',
  'nccl_comm.c',
  'rounds.c',
)
