/* Choosing a format: for an input by its content, for an output by name or ending. */
#ifndef FSDP_CHECKPOINT_DETECT_H
#define FSDP_CHECKPOINT_DETECT_H

#include "copy/format.h"

/* The format of the checkpoint that owns the directory at `path`, or NULL. */
const fsdp_format *fsdp_directory_owner(const char *path);

/* Recognises the input and reads its index, or says what it seems to be instead. */
fsdp_status fsdp_read_index(const fsdp_format **format, fsdp_buf *index, const char *path,
                            fsdp_error *err);

const fsdp_format *fsdp_format_named(const char *name);

/* The format that an output gets if none is named: for one file, by its ending, or NULL. */
const fsdp_format *fsdp_default_writer(const char *path, bool shards);

/* Refuses the options that this writer has no use for. */
fsdp_status fsdp_check_format_options(const fsdp_format *format, const fsdp_write_options *options,
                                      fsdp_error *err);

/* The writer called `name` or, if that is NULL, the default one for this output. */
fsdp_status fsdp_choose_writer(const fsdp_format **out, const char *name, const char *path,
                               bool shards, fsdp_compression compression, fsdp_error *err);

#endif
