/* What holds torch.save's pickle and storages: a zip, or the legacy stream. */
#include "bundle.h"
#include "util/crc.h"

#include <string.h>

enum {
    LISTING_SIZE = 46,
    CRC_AT = 16,
    SIZE_AT = 24,
    HEADER_AT = 42,
    HEADER_SIZE = 30,
    NAME_SIZE_AT = 26,
    EXTRA_SIZE_AT = 28
};

static uint64_t field(const fsdp_buf *zip, uint64_t offset, size_t width)
{
    fsdp_cursor in = fsdp_cursor_over(zip->data, zip->size);

    fsdp_take(&in, offset);
    return fsdp_take_uint(&in, width);
}

/* A CRC of all ones in the central directory stands for the right one. */
static void supply_crcs(fsdp_buf *zip, const char *name)
{
    for (size_t at = 0; at + LISTING_SIZE <= zip->size; at++) {
        uint64_t start, size;
        uint32_t crc;

        if (zip->data[at] != 'P' || field(zip, at + CRC_AT, 4) != UINT32_MAX)
            continue;
        start = field(zip, at + HEADER_AT, 4);
        start += HEADER_SIZE + field(zip, start + NAME_SIZE_AT, 2) +
                 field(zip, start + EXTRA_SIZE_AT, 2);
        size = field(zip, at + SIZE_AT, 4);
        crc = fsdp_within(start, size, zip->size) ? fsdp_crc32(0, zip->data + start, size) : 1;
        memcpy(zip->data + at + CRC_AT, &crc, sizeof crc);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    run_bundle(data, size, supply_crcs);
    return 0;
}
