#include "support.h"
#include "tensor/layout.h"

START_TEST(a_range_becomes_few_boxes_that_hold_just_its_elements)
{
    fsdp_box box = fsdp_box_make(3, DIMS(1, 2, 3), DIMS(3, 4, 5)), parts[FSDP_MAX_RANGE_BOXES];

    for (uint64_t first = 0; first < 60; first++) {
        for (uint64_t count = 0; first + count <= 60; count++) {
            size_t made = fsdp_box_split_range(parts, &box, first, count);
            uint64_t next = first;

            ck_assert_uint_le(made, 5);
            for (const fsdp_box *p = parts; p < parts + made; p++)
                for (uint64_t i = 0; i < p->extent[0]; i++)
                    for (uint64_t j = 0; j < p->extent[1]; j++)
                        for (uint64_t k = 0; k < p->extent[2]; k++)
                            if ((p->offset[0] + i - 1) * 20 + (p->offset[1] + j - 2) * 5 +
                                    p->offset[2] + k - 3 !=
                                next++)
                                ck_abort_msg("%" PRIu64 " from %" PRIu64, count, first);
            ck_assert_uint_eq(next, first + count);
        }
    }
}
END_TEST

/* Each of the boxes is {row, column, rows, columns} in a 6 x 6 tensor. */
static fsdp_status check_tiling(size_t count, const uint64_t *boxes, fsdp_error *err)
{
    const fsdp_layout *layout;
    fsdp_arena arena = {0};
    fsdp_buf records = {0};
    fsdp_status st;

    for (size_t i = 0; i < count; i++) {
        fsdp_box box = fsdp_box_make(2, boxes + 4 * i, boxes + 4 * i + 2);

        fsdp_layout_add(&records, i, &box);
    }
    st = fsdp_layout_new(&layout, &arena, 2, DIMS(6, 6), &records, err);
    if (st == FSDP_OK)
        st = fsdp_layout_check_tiling(layout, err);
    fsdp_buf_free(&records);
    fsdp_arena_free(&arena);
    return st;
}

START_TEST(a_gap_or_an_overlap_is_named)
{
    /* A pinwheel, which no straight cut divides. */
    ASSERT_OK(
        check_tiling(5, DIMS(0, 0, 2, 4, 0, 4, 4, 2, 4, 2, 2, 4, 2, 0, 4, 2, 2, 2, 2, 2), &err));
    ASSERT_FAILS(check_tiling(4, DIMS(0, 0, 2, 4, 0, 4, 4, 2, 4, 2, 2, 4, 2, 0, 4, 2), &err),
                 FSDP_ERR_DAMAGED, "no piece holds [2:4, 2:4]");
    /* The volumes add up, but not the places. */
    ASSERT_FAILS(check_tiling(2, DIMS(0, 0, 3, 6, 2, 0, 3, 6), &err), FSDP_ERR_DAMAGED,
                 "overlap in [2:3, 0:6]");
    ASSERT_FAILS(check_tiling(1, DIMS(UINT64_MAX, 0, 7, 6), &err), FSDP_ERR_DAMAGED,
                 "outside the shape [6, 6]");
}
END_TEST

START_TEST(tiling_agrees_with_counting_cells)
{
    uint64_t seed = 1, tilings = 0;

    for (int round = 0; round < 20000; round++) {
        size_t count = 1 + draw(&seed, 4);
        uint64_t boxes[16];
        int cells[36] = {0};
        bool tiles = true;

        for (uint64_t *b = boxes; b < boxes + 4 * count; b += 4) {
            for (int d = 0; d < 2; d++) {
                b[d] = 3 * draw(&seed, 2);
                b[2 + d] = 3 * draw(&seed, 3 - b[d] / 3);
            }
            for (uint64_t cell = 0; cell < 36; cell++)
                cells[cell] += cell / 6 - b[0] < b[2] && cell % 6 - b[1] < b[3];
        }
        for (int cell = 0; cell < 36; cell++)
            tiles &= cells[cell] == 1;
        tilings += tiles;
        ck_assert((check_tiling(count, boxes, NULL) == FSDP_OK) == tiles);
    }
    ck_assert_uint_gt(tilings, 100);
}
END_TEST

const test_entry tests[] = {{&a_range_becomes_few_boxes_that_hold_just_its_elements, 1},
                            {&a_gap_or_an_overlap_is_named, 1},
                            {&tiling_agrees_with_counting_cells, 1},
                            {0}};
