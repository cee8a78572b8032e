/* The native manifest, over real shards, and the header and manifest of a single file. */
#include "bundle.h"
#include "formats/hdf5/header.h"
#include "util/crc.h"

#include <stdio.h>
#include <string.h>

#define CRC_MEMBER_SIZE 28
#define MANIFEST_ROOM 4096

/* Appends an envelope with the right CRC, cut or padded to `room`. */
static void put_envelope(fsdp_buf *out, const char *text, size_t size, size_t room)
{
    char *envelope = fsdp_buf_extend(out, room), member[CRC_MEMBER_SIZE + 1];

    memset(envelope, ' ', room);
    memcpy(envelope, text, fsdp_min(size, room));
    snprintf(member, sizeof member, "{\"crc64\":\"%016" PRIx64 "\",",
             fsdp_crc64(0, envelope + CRC_MEMBER_SIZE, room - CRC_MEMBER_SIZE));
    memcpy(envelope, member, CRC_MEMBER_SIZE);
}

/* A .h5 file is given as two lines, its header and its manifest. It gets no HDF5 metadata. */
static void supply_crcs(fsdp_buf *contents, const char *name)
{
    const char *text = fsdp_buf_string(contents);
    size_t line = strcspn(text, "\n");
    fsdp_buf file = {0};

    if (fsdp_ends_with(name, ".h5")) {
        put_envelope(&file, text, line, FSDP_H5_HEADER_SIZE);
        put_envelope(&file, text + line + (line < contents->size),
                     contents->size - line - (line < contents->size), MANIFEST_ROOM);
    } else {
        put_envelope(&file, text, contents->size, fsdp_max(contents->size, CRC_MEMBER_SIZE));
    }
    fsdp_buf_free(contents);
    *contents = file;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run_bundle(data, size, supply_crcs);
    return 0;
}
