if mpi.found()
  trainer = executable('trainer', 'trainer.c', 'network.c', dependencies: [fsdp_mpi_dep, m])
endif
