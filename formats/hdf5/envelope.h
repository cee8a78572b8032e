/* The envelope of the manifest and of a file's header: a JSON object that starts with the CRC of
 * the rest of its own text, and then says which format, version and save it belongs to. */
#ifndef FSDP_HDF5_ENVELOPE_H
#define FSDP_HDF5_ENVELOPE_H

#include "core/json.h"
#include "core/os.h"

#define FSDP_H5_VERSION 1

/* The members that every envelope starts with; NULL if memory runs out. */
json_t *fsdp_envelope_new(const fsdp_save_id *id, bool uses_zstd);

/* Appends the text of `json`, padded with spaces to `size` unless that is 0. Takes over `json`. */
fsdp_status fsdp_envelope_print(fsdp_buf *out, json_t *json, size_t size, fsdp_error *err);

/* Whether the text begins like an envelope, even with a damaged byte. */
bool fsdp_envelope_resembles(const char *text, size_t size);

/* Checks the CRC and finds the save id, without parsing the rest. */
fsdp_status fsdp_envelope_id(fsdp_save_id *id, const char *text, size_t size, fsdp_error *err);

/* The same, and then parses it, and refuses a version or feature that we do not know. */
fsdp_status fsdp_envelope_parse(json_t **out, fsdp_save_id *id, const char *text, size_t size,
                                fsdp_error *err);

/* A 64-bit pattern as 16 lowercase hex digits. */
json_t *fsdp_json_new_hex64(uint64_t value);
bool fsdp_json_hex64(uint64_t *out, const json_t *json);

#endif
