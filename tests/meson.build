# The C tests. Those in Python are found by pytest.
check = dependency('check', required: get_option('tests'), include_type: 'system')
if not check.found()
  subdir_done()
endif

data_argument = '-DTEST_DATA="@0@"'.format(meson.current_source_dir() / 'data')
support = declare_dependency(
  link_with: static_library(
    'support',
    files('support/ranks.c', 'support/sample.c', 'support/support.c'),
    c_args: data_argument,
    include_directories: public_includes,
    dependencies: check,
  ),
  include_directories: 'support',
  compile_args: data_argument,
  dependencies: [check, threads, m],
)

executable('showcase', 'support/showcase.c', dependencies: [support, fsdp_dep])

foreach name : [
  'core/test_box',
  'core/test_crc',
  'engine/test_commit',
  'engine/test_damage',
  'engine/test_property',
  'formats/test_pickle',
  'state/test_load',
  'state/test_save',
]
  program = executable(
    name.split('/')[1],
    [name + '.c', 'support/main.c'],
    dependencies: [support, internals_dep],
  )
  test(name, program, timeout: 600)
endforeach

foreach name, world_sizes : {'comm/test_mpi': [2, 5]}
  if not mpi.found()
    test(name, find_program('sh'), args: ['-c', 'echo "skipped: built without MPI"; exit 77'])
    continue
  endif
  program = executable(
    name.split('/')[1],
    [name + '.c', 'support/mpi_main.c'],
    dependencies: [support, fsdp_mpi_dep],
  )
  foreach size : world_sizes
    test(
      '@0@ on @1@ ranks'.format(name, size),
      find_program('support/mpirun'),
      args: ['-n', size.to_string(), program],
      timeout: 600,
      is_parallel: false,
    )
  endforeach
endforeach
