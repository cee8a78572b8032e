/* A native shard's table and blocks. The first byte picks a real shard, and the rest is laid over
 * it from its table on. The HDF5 metadata stays as it is: libhdf5's parser is not under test. */
#include "formats/hdf5/table.h"
#include "bundle.h"
#include "exercise.h"
#include "util/crc.h"

#include <stdio.h>
#include <string.h>

#define SHARD_COUNT 3
#define HEAD_SIZE 40
#define PIECE_COUNT_AT 24

/* A block's CRC of 0 stands for the right one. */
static void supply_block_crcs(fsdp_buf *shard, const fsdp_h5_record *record)
{
    char *table = shard->data + record->table_offset;
    fsdp_h5_block block;
    uint64_t pieces;

    memcpy(&pieces, table + PIECE_COUNT_AT, sizeof pieces);
    for (uint64_t at = HEAD_SIZE + pieces * sizeof(fsdp_h5_piece);
         fsdp_within(at, sizeof block, record->table_size); at += sizeof block) {
        memcpy(&block, table + at, sizeof block);
        if (block.crc == 0 && fsdp_within(block.offset, block.size, shard->size))
            block.crc = fsdp_crc64(0, shard->data + block.offset, block.size);
        memcpy(table + at, &block, sizeof block);
    }
}

/* Also corrects the table's CRC in the text of the manifest, into which `entry` points. */
static void forge_shard(const fsdp_json *entry, const char *from, const uint8_t *data, size_t size)
{
    fsdp_buf word = {0}, shard = {0};
    const char *name = fsdp_json_string(&word, fsdp_json_member(entry, "name"));
    char crc[17];
    fsdp_h5_record record;

    require(fsdp_h5_record_from_json(&record, entry), "the manifest is malformed");
    require(fsdp_storage_read(&shard, fsdp_path_in(from, "%s", name).text, FSDP_MIB, NULL) ==
                FSDP_OK,
            name);
    memcpy(shard.data + record.table_offset, data,
           fsdp_min(size, record.values_offset - record.table_offset));
    supply_block_crcs(&shard, &record);
    snprintf(crc, sizeof crc, "%016" PRIx64,
             fsdp_crc64(0, shard.data + record.table_offset, record.table_size));
    memcpy((char *)fsdp_json_member(entry, "table_crc64")->text, crc, sizeof crc - 1);
    put_file(name, &shard);
    fsdp_buf_free(&word);
    fsdp_buf_free(&shard);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fsdp_buf text = {0};
    fsdp_path from, path;
    fsdp_json_document manifest = {0};
    const char *name;

    if (size == 0)
        return 0;
    name = data[0] % 2 ? "native-v1/zstd" : "native-v1/none";
    from = fsdp_path_in(TEST_DATA, "%s", name);
    path = fsdp_path_in(from.text, FSDP_H5_MANIFEST);
    require(fsdp_storage_read(&text, path.text, FSDP_MIB, NULL) == FSDP_OK &&
                fsdp_json_parse(&manifest, text.data, text.size, NULL) == FSDP_OK,
            path.text);
    begin_directory();
    forge_shard(
        fsdp_json_item(fsdp_json_member(manifest.root, "shards"), data[0] / 2U % SHARD_COUNT),
        from.text, data + 1, size - 1);
    fsdp_json_free(&manifest);
    text.size -= strlen("}\n");
    require(fsdp_envelope_end(&text, 0, NULL) == FSDP_OK, "cannot close the envelope");
    put_file(FSDP_H5_MANIFEST, &text);
    link_case(name);
    run_directory(fsdp_crc64(0, data, size));
    fsdp_buf_free(&text);
    return 0;
}
