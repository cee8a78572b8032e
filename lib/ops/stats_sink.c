#include "ops/stats_sink.h"

#include "tensor/dtype.h"
#include "util/vector.h"

#include <math.h>
#include <string.h>

#define BATCH 1024

static const fsdp_running_stats nothing = {
    .min = INFINITY, .max = -INFINITY, .first_bad = UINT64_MAX};

static size_t window_count(const fsdp_tensor *tensor)
{
    return fsdp_ceil_div(tensor->info.bytes, FSDP_WINDOW_SIZE);
}

static void combine(fsdp_running_stats *total, const fsdp_running_stats *part)
{
    total->min = fmin(total->min, part->min);
    total->max = fmax(total->max, part->max);
    total->sum += part->sum;
    total->squares += part->squares;
    total->finite += part->finite;
    total->nan += part->nan;
    total->inf += part->inf;
    total->first_bad = fsdp_min(total->first_bad, part->first_bad);
}

/* As if all were finite. If one is not, neither are the squares. */
FSDP_FOR_EACH_CPU
static fsdp_running_stats tally_lanes(const double *values, size_t count)
{
    double min[FSDP_LANES], max[FSDP_LANES], sum[FSDP_LANES] = {0}, squares[FSDP_LANES] = {0};
    fsdp_running_stats tally = nothing;

    memcpy(min, values, sizeof min);
    memcpy(max, values, sizeof max);
    for (const double *x = values; x < values + count; x += FSDP_LANES) {
        FSDP_EACH_LANE (i) {
            min[i] = x[i] < min[i] ? x[i] : min[i];
            max[i] = x[i] > max[i] ? x[i] : max[i];
            sum[i] += x[i];
            squares[i] += x[i] * x[i];
        }
    }
    for (size_t i = 0; i < FSDP_LANES; i++) {
        tally.min = min[i] < tally.min ? min[i] : tally.min;
        tally.max = max[i] > tally.max ? max[i] : tally.max;
        tally.sum += sum[i];
        tally.squares += squares[i];
    }
    tally.finite = count;
    return tally;
}

static fsdp_running_stats tally_batch(const double *values, size_t count, uint64_t position)
{
    fsdp_running_stats tally = count % FSDP_LANES == 0 ? tally_lanes(values, count) : nothing;

    if (tally.finite > 0 && isfinite(tally.squares))
        return tally;
    tally = nothing;
    for (size_t i = 0; i < count; i++) {
        double x = values[i];

        if (isfinite(x)) {
            tally.min = x < tally.min ? x : tally.min;
            tally.max = x > tally.max ? x : tally.max;
            tally.sum += x;
            tally.squares += x * x;
        } else {
            tally.first_bad = fsdp_min(tally.first_bad, position + i);
            ++*(isnan(x) ? &tally.nan : &tally.inf);
        }
    }
    tally.finite = count - tally.nan - tally.inf;
    return tally;
}

/* Each window has a tally of its own, so that sums are always taken in the same order. */
static fsdp_status tally_window(fsdp_sink *sink, const fsdp_window *window, fsdp_error *err)
{
    fsdp_dtype dtype = window->item->tensor->info.dtype;
    size_t element_size = fsdp_dtype_size(dtype);
    fsdp_running_stats *tallies = window->item->target;
    double values[2 * BATCH];

    for (size_t at = 0; tallies && at < window->count; at += BATCH) {
        size_t count = fsdp_min(BATCH, window->count - at);
        fsdp_running_stats batch;

        fsdp_dtype_widen(values, dtype, (const char *)window->data + at * element_size, count);
        if (fsdp_dtype_is_complex(dtype))
            for (size_t i = 0; i < count; i++)
                values[i] = hypot(values[2 * i], values[2 * i + 1]);
        batch = tally_batch(values, count, window->first + at);
        combine(&tallies[window->first * element_size / FSDP_WINDOW_SIZE], &batch);
    }
    return FSDP_OK;
}

static void describe(fsdp_run *run, const fsdp_sink *sink, const fsdp_item *item, size_t index)
{
    run->unit = FSDP_WINDOW_SIZE;
}

fsdp_status fsdp_stats_sink_init(fsdp_stats_sink *survey, const fsdp_catalog *catalog,
                                 fsdp_error *err)
{
    static const fsdp_sink_ops ops = {.describe = describe, .write = tally_window};

    survey->sink.ops = &ops;
    survey->sink.items = fsdp_arena_alloc(&survey->arena, catalog->tensor_count, sizeof(fsdp_item));
    return survey->sink.items ? FSDP_OK : fsdp_fail_memory(err);
}

fsdp_status fsdp_stats_sink_add(fsdp_stats_sink *survey, const fsdp_tensor *tensor, bool tally,
                                fsdp_error *err)
{
    fsdp_running_stats *tallies = NULL;

    if (tally) {
        tallies = fsdp_arena_alloc(&survey->arena, window_count(tensor), sizeof *tallies);
        if (!tallies)
            return fsdp_fail_memory(err);
        for (size_t i = 0; i < window_count(tensor); i++)
            tallies[i] = nothing;
    }
    survey->sink.items[survey->sink.item_count++] =
        (fsdp_item){.tensor = tensor, .run_count = 1, .target = tallies};
    return FSDP_OK;
}

void fsdp_stats_sink_free(fsdp_stats_sink *survey)
{
    fsdp_arena_free(&survey->arena);
}

fsdp_running_stats fsdp_stats_sink_total(const fsdp_item *item)
{
    const fsdp_running_stats *tallies = item->target;
    fsdp_running_stats total = nothing;

    for (size_t i = 0; i < window_count(item->tensor); i++)
        combine(&total, &tallies[i]);
    return total;
}
