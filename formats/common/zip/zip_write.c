#include "formats/common/zip/zip_write.h"

#include <string.h>

#define ALIGNMENT 64
#define HEADER_SIZE 30
#define EXTRA_HEADER_SIZE 4
#define EXTRA_ZIP64 0x0001
#define EXTRA_PADDING 0x4246 /* "FB", as torch has it */
#define VERSION_ZIP64 45
#define JANUARY_1980 0x21 /* the first date there is: equal input gives equal bytes */
#define END64_REST 44

/* A number that reaches its field's largest value is in the ZIP64 fields instead. */
static bool is_wide(uint64_t number)
{
    return number >= UINT32_MAX;
}

static void put_narrow(fsdp_buf *out, uint64_t number)
{
    fsdp_buf_uint(out, fsdp_min(number, UINT32_MAX), 4);
}

/* The fields that a header and a listing share. */
static void put_description(fsdp_buf *out, const fsdp_zip_record *record, size_t extra_size)
{
    fsdp_buf_uint(out, VERSION_ZIP64, 2);
    fsdp_buf_uint(out, 0, 6); /* flags, compression and time of day */
    fsdp_buf_uint(out, JANUARY_1980, 2);
    fsdp_buf_uint(out, record->crc, 4);
    put_narrow(out, record->size);
    put_narrow(out, record->size);
    fsdp_buf_uint(out, strlen(record->name), 2);
    fsdp_buf_uint(out, extra_size, 2);
}

static size_t zip64_size(const fsdp_zip_record *record, bool with_start)
{
    size_t count = (is_wide(record->size) ? 2U : 0U) + (with_start && is_wide(record->start));

    return count > 0 ? EXTRA_HEADER_SIZE + count * sizeof(uint64_t) : 0;
}

static void put_zip64(fsdp_buf *out, const fsdp_zip_record *record, bool with_start)
{
    if (zip64_size(record, with_start) == 0)
        return;
    fsdp_buf_uint(out, EXTRA_ZIP64, 2);
    fsdp_buf_uint(out, zip64_size(record, with_start) - EXTRA_HEADER_SIZE, 2);
    if (is_wide(record->size)) {
        fsdp_buf_u64(out, record->size);
        fsdp_buf_u64(out, record->size);
    }
    if (with_start && is_wide(record->start))
        fsdp_buf_u64(out, record->start);
}

void fsdp_zip_put_header(fsdp_buf *out, const fsdp_zip_record *record)
{
    static const char zeros[ALIGNMENT];
    size_t extra_size = zip64_size(record, false) + EXTRA_HEADER_SIZE;
    size_t padding = -(record->start + HEADER_SIZE + strlen(record->name) + extra_size) % ALIGNMENT;

    fsdp_buf_text(out, "PK\3\4");
    put_description(out, record, extra_size + padding);
    fsdp_buf_text(out, record->name);
    put_zip64(out, record, false);
    fsdp_buf_uint(out, EXTRA_PADDING, 2);
    fsdp_buf_uint(out, padding, 2);
    fsdp_buf_add(out, zeros, padding);
}

void fsdp_zip_put_listing(fsdp_buf *out, const fsdp_zip_record *record)
{
    fsdp_buf_text(out, "PK\1\2");
    fsdp_buf_uint(out, VERSION_ZIP64, 2);
    put_description(out, record, zip64_size(record, true));
    fsdp_buf_uint(out, 0, 4); /* the comment's size, and the disk */
    fsdp_buf_uint(out, 0, 6); /* attributes */
    put_narrow(out, record->start);
    fsdp_buf_text(out, record->name);
    put_zip64(out, record, true);
}

void fsdp_zip_put_end(fsdp_buf *out, uint64_t count, uint64_t start, uint64_t size)
{
    fsdp_buf_text(out, "PK\6\6");
    fsdp_buf_u64(out, END64_REST);
    fsdp_buf_uint(out, VERSION_ZIP64, 2);
    fsdp_buf_uint(out, VERSION_ZIP64, 2);
    fsdp_buf_u64(out, 0); /* this disk, and the directory's */
    fsdp_buf_u64(out, count);
    fsdp_buf_u64(out, count);
    fsdp_buf_u64(out, size);
    fsdp_buf_u64(out, start);

    fsdp_buf_text(out, "PK\6\7");
    fsdp_buf_uint(out, 0, 4); /* the disk of the record above, and its offset */
    fsdp_buf_u64(out, start + size);
    fsdp_buf_uint(out, 1, 4); /* how many disks */

    fsdp_buf_text(out, "PK\5\6");
    fsdp_buf_uint(out, 0, 4); /* disks again */
    fsdp_buf_uint(out, fsdp_min(count, UINT16_MAX), 2);
    fsdp_buf_uint(out, fsdp_min(count, UINT16_MAX), 2);
    put_narrow(out, size);
    put_narrow(out, start);
    fsdp_buf_uint(out, 0, 2); /* the comment's size */
}
