#include "sample.h"

static void draw_shape(sample_tensor *t, uint64_t *seed, bool large)
{
    static const uint64_t large_shapes[][3] = {
        {1, 1, 700001}, {1, 997, 701}, {3, 2, 150001}, {41, 131, 129}};
    static const uint64_t sizes[] = {1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 9, 13, 0};
    const uint64_t *chosen = large_shapes[draw(seed, COUNT_OF(large_shapes))];

    t->ndim = large ? 3 : draw(seed, SAMPLE_MAX_DIMS + 1);
    t->elements = 1;
    for (size_t d = 0; d < t->ndim; d++) {
        t->shape[d] = large ? chosen[d] : sizes[draw(seed, COUNT_OF(sizes))];
        t->elements *= t->shape[d];
    }
}

sample sample_new(uint64_t seed, bool large)
{
    char lines[SAMPLE_TENSORS * 128], *at = lines;
    sample s;

    for (size_t i = 0; i < SAMPLE_TENSORS; i++) {
        sample_tensor *t = &s.tensors[i];

        snprintf(t->name, sizeof t->name, "t%zu", i);
        t->dtype = (fsdp_dtype)(FSDP_BOOL + draw(&seed, FSDP_FLOAT8_E8M0FNU));
        t->element_size = fsdp_dtype_size(t->dtype);
        draw_shape(t, &seed, large && i == 3);
        t->data = allocate(t->elements * t->element_size);
        for (size_t k = 0; k < t->elements * t->element_size; k++)
            t->data[k] = (unsigned char)draw(&seed, k % 2 ? 256 : 16);
        at += sprintf(at, "%s\t%s\t", t->name, fsdp_dtype_name(t->dtype));
        for (size_t d = 0; d < t->ndim; d++)
            at += sprintf(at, "%s%" PRIu64, d > 0 ? "," : "", t->shape[d]);
        at += sprintf(at, "\t%016" PRIx64 "\n",
                      reference_crc64(t->data, t->elements * t->element_size));
    }
    s.fingerprint = reference_crc64(lines, strlen(lines));
    return s;
}

void sample_free(sample *s)
{
    for (size_t i = 0; i < SAMPLE_TENSORS; i++)
        free(s->tensors[i].data);
}

/* Memory that a rank holds, and what belongs in it. */
typedef struct part {
    struct part *next;
    size_t size;
    unsigned char *expected, *memory;
} part;

typedef struct {
    fsdp_state *state;
    size_t rank, world_size;
    uint64_t seed;
    bool filled;
    part *parts;
} holder;

typedef struct {
    uint64_t offset[SAMPLE_MAX_DIMS], extent[SAMPLE_MAX_DIMS];
} region;

/* Takes over `expected`. */
static void *add_part(holder *h, unsigned char *expected, size_t size)
{
    part *p = allocate(sizeof *p);

    *p = (part){h->parts, size, expected, allocate(size)};
    h->parts = p;
    for (size_t i = 0; i < size; i++)
        p->memory[i] = h->filled ? expected[i] : (unsigned char)~expected[i];
    return p->memory;
}

static void *add_range(holder *h, const sample_tensor *t, size_t first, size_t count)
{
    size_t size = count * t->element_size;

    return add_part(h, memcpy(allocate(size), t->data + first * t->element_size, size), size);
}

static void *add_box(holder *h, const sample_tensor *t, const region *r)
{
    unsigned char *expected;
    size_t count = 1;

    for (size_t d = 0; d < t->ndim; d++)
        count *= r->extent[d];
    expected = allocate(count * t->element_size);
    for (size_t i = 0; i < count; i++) {
        size_t rest = i, position = 0, stride = 1;

        for (size_t d = t->ndim; d-- > 0;) {
            position += (r->offset[d] + rest % r->extent[d]) * stride;
            rest /= r->extent[d];
            stride *= t->shape[d];
        }
        memcpy(expected + i * t->element_size, t->data + position * t->element_size,
               t->element_size);
    }
    return add_part(h, expected, count * t->element_size);
}

/* Cuts at random, in any dimension. Each box goes to one rank, or to two as replicas. */
static void hold_tiles(holder *h, fsdp_node *node, const sample_tensor *t, region r, uint64_t cuts)
{
    size_t owner = draw(&h->seed, h->world_size), replica = draw(&h->seed, 3 * h->world_size);

    if (cuts > 0 && t->ndim > 0) {
        size_t d = draw(&h->seed, t->ndim);
        uint64_t extent = r.extent[d];

        r.extent[d] = draw(&h->seed, extent + 1);
        hold_tiles(h, node, t, r, cuts - 1);
        r.offset[d] += r.extent[d];
        r.extent[d] = extent - r.extent[d];
        hold_tiles(h, node, t, r, cuts - 1);
    } else if (h->rank == owner || h->rank == replica) {
        fsdp_hold_box(h->state, node, r.offset, r.extent, add_box(h, t, &r));
    }
}

/* Our chunk of `length`, by FSDP's rule. */
static void chunk(uint64_t *first, uint64_t *count, const holder *h, uint64_t length)
{
    uint64_t each = (length + h->world_size - 1) / h->world_size;

    *first = each * h->rank < length ? each * h->rank : length;
    *count = length - *first < each ? length - *first : each;
}

static fsdp_node *hold_tensor(holder *h, const sample_tensor *t)
{
    enum {
        WHOLE,
        FLAT,
        CHUNKS,
        TILES,
        STYLES
    } style = draw(&h->seed, STYLES);
    uint64_t first, count;
    fsdp_node *node;
    region r = {0};

    if (style == WHOLE)
        return fsdp_make_whole(h->state, t->dtype, t->ndim, t->shape,
                               add_range(h, t, 0, t->elements));
    node = fsdp_make_sharded(h->state, t->dtype, t->ndim, t->shape);
    memcpy(r.extent, t->shape, t->ndim * sizeof *t->shape);
    if (style == FLAT) {
        chunk(&first, &count, h, t->elements);
        fsdp_hold_range(h->state, node, first, count, add_range(h, t, first, count));
    } else if (style == CHUNKS && t->ndim > 0) {
        size_t d = draw(&h->seed, t->ndim);

        chunk(&r.offset[d], &r.extent[d], h, t->shape[d]);
        fsdp_hold_box(h->state, node, r.offset, r.extent, add_box(h, t, &r));
    } else {
        hold_tiles(h, node, t, r, draw(&h->seed, 5));
    }
    return node;
}

static holder hold(const sample *s, const fsdp_comm *comm, uint64_t seed, bool filled)
{
    holder h = {
        fsdp_state_new(), fsdp_comm_rank(comm), fsdp_comm_world_size(comm), seed, filled, NULL};

    for (size_t i = 0; i < SAMPLE_TENSORS; i++)
        fsdp_put(h.state, fsdp_state_root(h.state), s->tensors[i].name,
                 hold_tensor(&h, &s->tensors[i]));
    return h;
}

static void check_and_release(holder *h)
{
    for (part *p = h->parts, *next; p; p = next) {
        next = p->next;
        ck_assert(memcmp(p->memory, p->expected, p->size) == 0);
        free(p->memory);
        free(p->expected);
        free(p);
    }
    fsdp_state_free(h->state);
}

/* From the floor, where nothing can be cached, to several workers. */
static fsdp_resources draw_resources(uint64_t seed)
{
    return (fsdp_resources){sizeof(fsdp_resources), .memory = 1 + (draw(&seed, 3) << 25),
                            .threads = 4};
}

void sample_save(const sample *s, fsdp_comm *comm, const char *path, uint64_t layout_seed,
                 fsdp_compression compression)
{
    fsdp_resources resources = draw_resources(layout_seed);
    fsdp_save_options options = {sizeof options, FSDP_SAVE_OVERWRITE, &resources,
                                 .kind = strstr(path, ".h5") ? FSDP_KIND_FULL : FSDP_KIND_SHARDED,
                                 .compression = compression};
    holder h = hold(s, comm, layout_seed, true);
    fsdp_report *report;

    ASSERT_OK(fsdp_save(&report, comm, path, h.state, &options, &err));
    ck_assert_uint_eq(fsdp_report_summary(report)->fingerprint, s->fingerprint);
    fsdp_report_free(report);
    check_and_release(&h);
}

void sample_load(const sample *s, fsdp_comm *comm, const char *path, uint64_t layout_seed)
{
    fsdp_resources resources = draw_resources(layout_seed);
    fsdp_load_options options = {sizeof options, .resources = &resources};
    holder h = hold(s, comm, layout_seed, false);

    ASSERT_OK(fsdp_load(NULL, comm, path, h.state, &options, &err));
    check_and_release(&h);
}

void sample_exchange(const sample *s, fsdp_comm *comm, fsdp_kind kind, uint64_t layout_seed)
{
    fsdp_dict_options options = {sizeof options, kind == FSDP_KIND_FULL ? layout_seed % 4 : 0};
    holder from = hold(s, comm, layout_seed, true), to = hold(s, comm, ~layout_seed, false);
    fsdp_state *dict;

    ASSERT_OK(fsdp_state_dict(&dict, comm, from.state, kind, &options, &err));
    ASSERT_OK(fsdp_load_dict(NULL, comm, dict, to.state, NULL, &err));
    fsdp_state_free(dict);
    check_and_release(&from);
    check_and_release(&to);
}

void sample_check(const sample *s, const char *path)
{
    fsdp_verify_options options = {sizeof options, .expect = &s->fingerprint};
    fsdp_checkpoint *checkpoint;
    fsdp_report *report;

    ASSERT_OK(fsdp_open(&checkpoint, path, NULL, &err));
    ASSERT_OK(fsdp_verify(&report, checkpoint, &options, &err));
    ck_assert_msg(fsdp_report_summary(report)->problems == 0, "%s",
                  fsdp_report_finding(report, 0)->message);
    for (const sample_tensor *t = s->tensors; t < s->tensors + SAMPLE_TENSORS; t++) {
        void *data = allocate(t->elements * t->element_size);

        ASSERT_OK(fsdp_read(data, checkpoint, fsdp_checkpoint_find(checkpoint, t->name)->node, NULL,
                            NULL, NULL, &err));
        ck_assert(memcmp(data, t->data, t->elements * t->element_size) == 0);
        free(data);
    }
    fsdp_report_free(report);
    fsdp_close(checkpoint);
}
