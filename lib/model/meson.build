library_sources += files(
  'clip.c',
  'listing.c',
  'model.c',
  'parts.c',
  'summon.c',
  'views.c',
)
